/* OpenAI's custom tools take free text. Chat templates know only functions, so each is a function of one string. */
#pragma once

#include "client/text/json/build.h"

/* The chat form's "function" for `custom`, which has a name, and may have a description and a format. A grammar, as
 * either API spells it, is shown in the parameter's description. The caller owns each result in this file. */
struct json_object *custom_tool_function(struct json_object *custom);

/* The arguments, as an object, for a call in the history. Shares `input`. */
struct json_object *custom_tool_arguments(struct json_object *input);

/* The input, as a string, from a finished call's arguments. */
struct json_object *custom_tool_input(struct span arguments);
