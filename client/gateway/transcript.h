/* Builds the chat form's messages and tools from the blocks and items of the other APIs. */
#pragma once

#include "client/gateway/order.h"
#include "client/gateway/place.h"

enum role { ROLE_NONE, ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL };

/* What follows on in one role joins one message, as templates want the roles to alternate. */
struct transcript {
    struct order *order;
    struct fault *fault;
    struct json_object *messages; /* the order's */

    /* The message under way. */
    enum role role;
    struct array content, reasoning; /* bytes */
    struct json_object *calls, *call_id;
};

bool transcript_open(struct transcript *transcript, struct order *order, struct fault *fault);
/* Ends the last message. Call it after a failure too. */
void transcript_close(struct transcript *transcript);

/* Reads the member "role". System text after the conversation's start becomes the user's: most templates refuse it, or
 * move it to the top, where it would spoil the cached prefix on every turn. */
bool transcript_role(struct transcript *transcript, const struct place *message, enum role *role);

/* `from` is where the caller has it. */
bool transcript_text(struct transcript *transcript, enum role role, struct span text, const struct place *from);
bool transcript_reasoning(struct transcript *transcript, struct span text, const struct place *from);
/* Shares `id`, `name` and `arguments`. */
void transcript_call(struct transcript *transcript, struct json_object *id, struct json_object *name,
                     struct json_object *arguments, const struct place *from);
/* Starts a tool's result, whose text follows with ROLE_TOOL. */
void transcript_result(struct transcript *transcript, struct json_object *id, const struct place *from);

/* Adds a function to the request. `tool` has its description, and its schema under the name `schema`. */
bool transcript_tool(struct transcript *transcript, const struct place *tool, struct json_object *name,
                     const char *schema);
