/* Chat Completions' tools that are not functions, and the members of its messages that templates do not know. */
#include <stdio.h>

#include "client/gateway/custom_tool.h"
#include "client/gateway/field.h"
#include "client/gateway/order.h"
#include "client/text/memory.h"

enum { CUSTOM_TOOL_BYTES = 8192 }; /* about, for the objects that one becomes */

static bool is_custom(struct json_object *tool) {
    return json_says(json_member(tool, "type"), "custom");
}

/* The provider would run it, as with web_search. */
static bool is_hosted(struct json_object *tool) {
    struct json_object *type = json_member(tool, "type");
    return json_text(type).length && !json_says(type, "function") && !is_custom(tool) && !json_member(tool, "function");
}

/* Makes a custom tool, a choice of one or a call of one into a function's, in place. Takes over `function`. */
static void make_function(struct json_object *tool, struct json_object *function) {
    EXTEND(tool, "type", json_string("function"), "function", function);
    json_object_object_del(tool, "custom");
}

/* Notes the custom ones, and gives the list without the hosted ones. */
static bool convert_tools(struct order *order, const struct json_field *tools, struct json_object *kept,
                          struct fault *fault) {
    for (size_t i = 0; i < json_count(tools->value); i++) {
        struct json_field tool = field_item(tools, i), custom = field_member(&tool, "custom");
        if (is_hosted(tool.value)) continue;
        char ours[sizeof tool.path + 32];
        int length = snprintf(ours, sizeof ours, "%s[%zu]", tools->path, json_count(kept));
        if (i != json_count(kept)) order_name(order, ours, tool.path);
        json_push(kept, SHARED(tool.value));
        if (!is_custom(tool.value)) continue;
        struct json_object *name;
        if (!field_require(&custom, json_type_object, fault) || !field_string(&custom, "name", &name, fault))
            return false;
        if (!memory_take(CUSTOM_TOOL_BYTES)) return refuse_memory(fault);
        snprintf(ours + length, sizeof ours - (size_t)length, ".function");
        order_name(order, ours, custom.path);
        if (!order->custom_names) order->custom_names = json_object_new_object();
        EXTEND(order->custom_names, json_text(name).bytes, TRUTH(true));
        make_function(tool.value, custom_tool_function(custom.value));
    }
    return true;
}

static bool convert_list(struct order *order, const struct json_field *owner, struct fault *fault) {
    struct json_field tools = field_member(owner, "tools");
    if (!json_count(tools.value)) return true;
    struct json_object *kept = EMPTY_LIST;
    bool ok = convert_tools(order, &tools, kept, fault);
    EXTEND(owner->value, "tools", kept);
    return ok;
}

static bool convert_message(const struct json_field *message, struct fault *fault) {
    static const struct unsupported unsupported[] = {{"audio", "send its transcript as the content", 0}, {0}};
    if (!field_refuse_members(message, unsupported, fault)) return false;
    struct json_object *refusal = json_member(message->value, "refusal"),
                       *content = json_member(message->value, "content");
    if (json_text(refusal).length) {
        if (!json_object_is_type(content, json_type_array))
            EXTEND(message->value, "content", content = content ? LIST_OF(SHARED(content)) : EMPTY_LIST);
        json_push(content, SHARED(refusal));
    }
    struct json_object *calls = json_member(message->value, "tool_calls");
    struct json_object *single = json_member(message->value, "function_call"); /* the form from before tool_calls */
    if (single && !memory_take(CUSTOM_TOOL_BYTES)) return refuse_memory(fault);
    if (single && !calls) EXTEND(message->value, "tool_calls", LIST_OF(OBJECT("function", SHARED(single))));
    for (size_t i = 0; i < json_count(calls); i++) {
        struct json_object *call = json_object_array_get_idx(calls, i), *custom = json_member(call, "custom");
        if (!is_custom(call) || !custom) continue;
        if (!memory_take(CUSTOM_TOOL_BYTES)) return refuse_memory(fault);
        make_function(call, OBJECT("name", SHARED(json_member(custom, "name")), "arguments",
                                   custom_tool_arguments(json_member(custom, "input"))));
    }
    return true;
}

bool read_chat_tools(struct order *order, struct fault *fault) {
    const struct json_field body = {.value = order->body}, messages = field_member(&body, "messages"),
                            choice = field_member(&body, "tool_choice"),
                            allowed = field_member(&choice, "allowed_tools");
    if (is_custom(choice.value)) make_function(choice.value, SHARED(json_member(choice.value, "custom")));
    for (size_t i = 0; i < json_count(messages.value); i++) {
        struct json_field message = field_item(&messages, i);
        if (!convert_message(&message, fault)) return false;
    }
    return convert_list(order, &body, fault) && convert_list(order, &allowed, fault);
}
