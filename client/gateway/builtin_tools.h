/* The types of tool that Anthropic and OpenAI define. Their models know them by heart, and others need a schema. */
#pragma once

#include "client/gateway/field.h"
#include "client/gateway/order.h"

struct builtin_tool {
    enum api api;
    const char *type; /* or the start of it, before a version */
    /* For one that the client runs. A hosted tool has none of these. */
    const char *name, *description, *parameters;
    /* API_RESPONSES: the item that calls it, and that item's member for the arguments. */
    const char *item, *member;
};

/* NULL if the type is unknown, or needs a model that can see. Only a request's own list is refused for such a tool. */
const struct builtin_tool *builtin_tool_find(enum api api, struct json_object *type);
bool builtin_tool_refuse(const struct json_field *tool, struct fault *fault);
/* NULL unless `type` is that of such an item. */
const struct builtin_tool *builtin_tool_of_item(struct json_object *type);

/* The chat form's function, under the tool's own name if it has one. */
struct json_object *builtin_tool_function(const struct builtin_tool *builtin, struct json_object *tool);
