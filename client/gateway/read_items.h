/* What the readers of OpenAI's /v1/responses share. */
#pragma once

#include "client/gateway/catalog.h"

#define SEND_ALL "nothing is stored here, so send the earlier input and output items in input, and set store to false"

/* read_items.c: the member "input". */
bool read_items(struct transcript *transcript, const struct json_field *body);

/* read_responses.c: the settings that the body has, and that a configuration_update item may replace. */
bool read_response_settings(struct order *order, const struct json_field *holder, struct fault *fault);

/* Whether the member "include" has `extra`. */
bool response_includes(const struct order *order, const char *extra);

/* read_response_tools.c. The member "tools" of `holder`: with ROLE_NONE they are the request's own, and otherwise they
 * are described in a message of that role. */
bool read_response_tools(struct transcript *transcript, const struct json_field *holder, enum message_role role);
/* The member "tools" of a configuration_update item. */
bool read_tool_update(struct transcript *transcript, const struct json_field *update);
bool read_response_tool_choice(struct transcript *transcript, const struct json_field *body);

/* The name by which the model knows the function at `field`. The caller frees it. `space` may be NULL. */
bool read_qualified_name(const struct json_field *field, struct json_object *space, struct json_object **full,
                         struct fault *fault);
