/* The tools of a request to Messages or Responses, which may change in the course of its conversation. */
#pragma once

#include "client/gateway/transcript.h"

/* Only the listed tools are at the prompt's start. Any other is described at the place where the conversation finds it,
 * so that the prompt before that place stays cached. */
enum tool_listing { TOOL_LISTED, TOOL_DEFERRED };

/* `function` is the chat form's, and is taken over. `tool` may add input_examples, output_schema and strict to it.
 * `schema` is the caller's name for the parameters. */
bool catalog_add(struct transcript *transcript, struct json_object *function, const struct json_field *tool,
                 const char *schema, enum tool_listing listing);

/* The function for a tool that has its description, and its parameters under the name `schema`. NULL sets the fault. */
struct json_object *catalog_function(const struct json_field *tool, const char *schema, struct fault *fault);
void function_extend_description(struct json_object *function, const char *label, struct span text);

/* Whether the model may call it itself, and not only through a hosted tool that runs code. */
bool tool_is_direct(const struct json_field *tool);

/* These write a line for the model. `name` may be one that the request does not define. */
bool catalog_describe(struct transcript *transcript, enum message_role role, struct json_object *name,
                      const struct json_field *from);
bool catalog_withdraw(struct transcript *transcript, struct json_object *name, const struct json_field *from);

/* Once tool_choice has been read: narrows it to the tools that have not been withdrawn. */
void catalog_finish(struct transcript *transcript);
