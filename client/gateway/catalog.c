/* The tools of a request to Messages or Responses, which may change in the course of its conversation. */
#include "client/gateway/catalog.h"

#include <stdio.h>

#include "client/text/memory.h"

enum { DESCRIPTION_COPIES = 3 }; /* one tool can be described any number of times, so the body's size is no bound */

struct json_object *catalog_function(const struct json_field *tool, const char *schema, struct fault *fault) {
    struct json_field description = field_member(tool, "description"), parameters = field_member(tool, schema);
    struct json_object *name;
    if (!field_string(tool, "name", &name, fault) || !field_allow(&description, json_type_string, fault) ||
        !field_allow(&parameters, json_type_object, fault))
        return NULL;
    struct json_object *function = OBJECT("name", SHARED(name));
    if (description.value) EXTEND(function, "description", SHARED(description.value));
    if (parameters.value) EXTEND(function, "parameters", SHARED(parameters.value));
    if (!function) (void)refuse_memory(fault);
    return function;
}

void function_extend_description(struct json_object *function, const char *label, struct span text) {
    struct span old = json_text(json_member(function, "description"));
    char *whole;
    if (!text.length || asprintf(&whole, "%s%s%s: %s", old.bytes, old.length ? "\n" : "", label, text.bytes) < 0)
        return;
    EXTEND(function, "description", json_string(whole));
    free(whole);
}

bool tool_is_direct(const struct json_field *tool) {
    struct json_object *callers = json_member(tool->value, "allowed_callers");
    for (size_t i = 0; i < json_count(callers); i++)
        if (json_says(json_object_array_get_idx(callers, i), "direct")) return true;
    return !json_count(callers);
}

static struct json_object *as_tool(struct json_object *function) {
    return OBJECT("type", json_string("function"), "function", function);
}

bool catalog_add(struct transcript *transcript, struct json_object *function, const struct json_field *tool,
                 const char *schema, enum tool_listing listing) {
    struct order *order = transcript->order;
    struct json_object *examples = json_member(tool->value, "input_examples"),
                       *output = json_member(tool->value, "output_schema");
    if (json_count(examples)) function_extend_description(function, "Example inputs", json_written(examples));
    if (output) function_extend_description(function, "Schema of its output", json_written(output));
    EXTEND(transcript->functions, json_text(json_member(function, "name")).bytes, SHARED(function));

    const char *list_name = listing == TOOL_LISTED ? "tools" : "deferred_tools";
    if (!json_member(order->request, list_name)) EXTEND(order->request, list_name, EMPTY_LIST);
    struct json_object *list = json_member(order->request, list_name);
    char ours[64];
    snprintf(ours, sizeof ours, "%s[%zu].function", list_name, json_count(list));
    order_name(order, ours, tool->path);
    snprintf(ours, sizeof ours, "%s[%zu].function.parameters", list_name, json_count(list));
    order_name(order, ours, field_member(tool, schema).path);

    bool strict = false, ok = field_flag(tool, "strict", &strict, transcript->fault);
    if (strict) EXTEND(function, "strict", TRUTH(true));
    json_push(list, as_tool(function));
    return ok;
}

bool catalog_describe(struct transcript *transcript, enum message_role role, struct json_object *name,
                      const struct json_field *from) {
    struct json_object *function = json_member(transcript->functions, json_text(name).bytes);
    if (!function)
        return transcript_print(transcript, role, from, "The tool %s is not available.", json_text(name).bytes);
    json_object_object_del(transcript->withdrawn, json_text(name).bytes);
    struct span text = json_written(function);
    if (!memory_take(DESCRIPTION_COPIES * text.length)) return refuse_memory(transcript->fault);
    return transcript_print(transcript, role, from, "You can now call this tool like the others: %s", text.bytes);
}

bool catalog_withdraw(struct transcript *transcript, struct json_object *name, const struct json_field *from) {
    EXTEND(transcript->withdrawn, json_text(name).bytes, TRUTH(true));
    return transcript_print(transcript, ROLE_SYSTEM, from, "The tool %s is no longer available.",
                            json_text(name).bytes);
}

void catalog_finish(struct transcript *transcript) {
    struct order *order = transcript->order;
    struct json_object *choice = json_member(order->request, "tool_choice");
    /* A template says how to write a tool call only if it has tools to list. */
    if (!json_member(order->request, "tools") && json_object_object_length(transcript->functions)) {
        struct json_object *tools = EMPTY_LIST;
        json_object_object_foreach(transcript->functions, name, function) {
            (void)name;
            json_push(tools, as_tool(SHARED(function)));
        }
        EXTEND(order->request, "tools", tools);
    }
    if (!json_object_object_length(transcript->withdrawn) ||
        (choice && !json_says(choice, "auto") && !json_says(choice, "required")))
        return;
    struct json_object *allowed = EMPTY_LIST;
    json_object_object_foreach(transcript->functions, name, function) {
        if (!json_member(transcript->withdrawn, name)) json_push(allowed, as_tool(SHARED(function)));
    }
    struct json_object *mode = choice ? SHARED(choice) : json_string("auto");
    EXTEND(order->request, "tool_choice",
           OBJECT("type", json_string("allowed_tools"), "allowed_tools", OBJECT("mode", mode, "tools", allowed)));
}
