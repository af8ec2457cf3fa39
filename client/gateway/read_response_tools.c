/* Reads the tools of OpenAI's /v1/responses, and the choice among them. */
#include <stdio.h>

#include "client/gateway/builtin_tools.h"
#include "client/gateway/custom_tool.h"
#include "client/gateway/read_items.h"

enum { MAX_NAME_BYTES = 128, MAX_TOOL_COMPARISONS = 1 << 23 };

/* Where a tool stands. */
struct tool_scope {
    enum message_role role;    /* of the message that describes it, or ROLE_NONE */
    bool searchable;           /* the client can find deferred tools */
    struct json_object *space; /* its namespace, or NULL */
    struct span about;         /* the namespace's description, until one of its tools has taken it */
};

static bool has_type(struct json_object *tool, const char *type) {
    return json_says(json_member(tool, "type"), type);
}

/* Templates know no namespaces. "functions" is the one of the tools that have none. */
bool read_qualified_name(const struct json_field *field, struct json_object *space, struct json_object **full,
                         struct fault *fault) {
    struct json_object *name;
    if (!field_string(field, "name", &name, fault)) return false;
    struct span outer = json_says(space, "functions") ? span_of("") : json_text(space), inner = json_text(name);
    if (outer.length > MAX_NAME_BYTES || (outer.length && inner.length > MAX_NAME_BYTES))
        return refuse_invalid(field, fault, "has a name or a namespace of over %d bytes; shorten it", MAX_NAME_BYTES);
    char text[2 * MAX_NAME_BYTES + 3];
    snprintf(text, sizeof text, "%s__%s", outer.bytes, inner.bytes);
    *full = outer.length ? json_string(text) : SHARED(name);
    return *full || refuse_memory(fault);
}

/* Two of the tools that a client can run also have a hosted form. */
static bool client_runs(struct json_object *tool) {
    struct json_object *environment = json_member(tool, "environment");
    if (has_type(tool, "tool_search")) return json_says(json_member(tool, "execution"), "client");
    return !environment || has_type(environment, "local");
}

/* Takes over `function`. `item` is the type of the items that call it. */
static bool add_function(struct transcript *transcript, const struct json_field *tool, struct tool_scope *scope,
                         struct json_object *function, const char *item) {
    struct json_object *own = json_member(function, "name"), *name;
    struct json_field named = *tool;
    named.value = function;
    if (!read_qualified_name(&named, scope->space, &name, transcript->fault)) return json_object_put(function), false;
    EXTEND(transcript->order->tool_origins, json_text(name).bytes,
           OBJECT("type", json_string(item), "name", SHARED(own), "namespace", SHARED(scope->space)));
    EXTEND(function, "name", SHARED(name));

    bool deferred = scope->searchable && json_object_get_boolean(json_member(tool->value, "defer_loading"));
    if (!deferred) {
        function_extend_description(function, "About its group of tools", scope->about);
        scope->about = span_of("");
    }
    bool ok =
        catalog_add(transcript, function, tool, "parameters", deferred || scope->role ? TOOL_DEFERRED : TOOL_LISTED) &&
        (!scope->role || catalog_describe(transcript, scope->role, name, tool));
    json_object_put(name);
    return ok;
}

static bool read_builtin(struct transcript *transcript, const struct json_field *tool, struct tool_scope *scope) {
    const struct builtin_tool *builtin = builtin_tool_find(API_RESPONSES, json_member(tool->value, "type"));
    if (!builtin) return scope->role || builtin_tool_refuse(tool, transcript->fault);
    if (!builtin->name || !client_runs(tool->value)) return true;
    struct json_object *function = builtin_tool_function(builtin, tool->value),
                       *skills = json_member(json_member(tool->value, "environment"), "skills");
    if (json_count(skills)) function_extend_description(function, "Skills that you can read", json_written(skills));
    /* The arguments become members of an item, which clients read by its type. */
    if (!has_type(tool->value, "tool_search")) EXTEND(function, "strict", TRUTH(true));
    return add_function(transcript, tool, scope, function, builtin->item);
}

static bool read_tool(struct transcript *transcript, const struct json_field *tool, struct tool_scope *scope);

static bool read_list(struct transcript *transcript, const struct json_field *tools, struct tool_scope *scope) {
    for (size_t i = 0; i < json_count(tools->value); i++) {
        struct json_field tool = field_item(tools, i);
        if (!read_tool(transcript, &tool, scope)) return false;
    }
    return true;
}

static bool read_tool(struct transcript *transcript, const struct json_field *tool, struct tool_scope *scope) {
    struct fault *fault = transcript->fault;
    struct json_object *type, *function;
    if (!field_require(tool, json_type_object, fault) || !field_string(tool, "type", &type, fault)) return false;
    if (!tool_is_direct(tool)) return true;
    if (json_says(type, "namespace") && !scope->space) {
        struct json_field tools = field_member(tool, "tools");
        struct tool_scope inner = {scope->role, scope->searchable, NULL,
                                   json_text(json_member(tool->value, "description"))};
        return field_string(tool, "name", &inner.space, fault) && field_require(&tools, json_type_array, fault) &&
               read_list(transcript, &tools, &inner);
    }
    if (json_says(type, "custom")) {
        struct json_field description = field_member(tool, "description");
        return field_allow(&description, json_type_string, fault) &&
               add_function(transcript, tool, scope, custom_tool_function(tool->value), "custom_tool_call");
    }
    if (!json_says(type, "function")) return read_builtin(transcript, tool, scope);
    return (function = catalog_function(tool, "parameters", fault)) &&
           add_function(transcript, tool, scope, function, "function_call");
}

bool read_response_tools(struct transcript *transcript, const struct json_field *holder, enum message_role role) {
    struct json_field tools = field_member(holder, "tools");
    struct tool_scope scope = {.role = role};
    if (!field_allow(&tools, json_type_array, transcript->fault)) return false;
    for (size_t i = 0; !role && i < json_count(tools.value); i++) {
        struct json_object *tool = json_object_array_get_idx(tools.value, i);
        scope.searchable = scope.searchable || (has_type(tool, "tool_search") && client_runs(tool));
    }
    return read_list(transcript, &tools, &scope);
}

/* Whether `reference` stands for the tool that `origin` is of, by name, by namespace or by type. */
static bool refers_to(struct json_object *reference, struct json_object *origin) {
    struct json_object *name = json_member(reference, "name"), *space = json_member(origin, "namespace");
    const struct builtin_tool *builtin = builtin_tool_of_item(json_member(origin, "type"));
    if (has_type(reference, "namespace")) return name && json_object_equal(name, space);
    if (builtin) return has_type(reference, builtin->type);
    return !has_type(reference, "mcp") && json_object_equal(name, json_member(origin, "name")) &&
           (!json_member(reference, "namespace") || json_object_equal(json_member(reference, "namespace"), space));
}

/* The model's names for the tools that `reference` stands for; with NULL, for all. NULL sets the fault. */
static struct json_object *find_names(struct transcript *transcript, struct json_object *reference,
                                      const struct json_field *from) {
    const struct order *order = transcript->order;
    transcript->comparisons += (size_t)json_object_object_length(order->tool_origins);
    if (transcript->comparisons > MAX_TOOL_COMPARISONS) {
        (void)refuse_invalid(from, transcript->fault,
                             "is one reference too many: references times tools may be %d at most; send fewer",
                             MAX_TOOL_COMPARISONS);
        return NULL;
    }
    struct json_object *names = EMPTY_LIST;
    if (!names) (void)refuse_memory(transcript->fault);
    json_object_object_foreach(order->tool_origins, name, origin) {
        if (!reference || refers_to(reference, origin)) json_push(names, json_string(name));
    }
    return names;
}

static bool change_tools(struct transcript *transcript, struct json_object *reference, bool adding,
                         const struct json_field *from) {
    struct json_object *names = find_names(transcript, reference, from);
    bool ok = names != NULL;
    for (size_t i = 0; ok && i < json_count(names); i++) {
        struct json_object *name = json_object_array_get_idx(names, i);
        ok = adding ? catalog_describe(transcript, ROLE_SYSTEM, name, from) : catalog_withdraw(transcript, name, from);
    }
    json_object_put(names);
    return ok;
}

bool read_tool_update(struct transcript *transcript, const struct json_field *update) {
    struct json_field removed = field_member(update, "remove"), added = field_member(update, "replace");
    bool ok = !added.value || change_tools(transcript, NULL, false, &added);
    if (!added.value) added = field_member(update, "add");
    for (size_t i = 0; ok && i < json_count(removed.value); i++) {
        struct json_field each = field_item(&removed, i);
        ok = field_require(&each, json_type_object, transcript->fault) &&
             change_tools(transcript, each.value, false, &each);
    }
    for (size_t i = 0; ok && i < json_count(added.value); i++) {
        struct json_field each = field_item(&added, i), reference = field_member(&each, "reference"),
                          definition = field_member(&each, "definition");
        ok = reference.value ? change_tools(transcript, reference.value, true, &each)
                             : read_tool(transcript, &definition, &(struct tool_scope){.role = ROLE_SYSTEM});
    }
    return ok;
}

/* Adds the chat form's choice of each tool that `reference` stands for. A hosted one may be allowed, but not forced. */
static bool add_choices(struct transcript *transcript, const struct json_field *reference, bool forced,
                        struct json_object *choices) {
    if (!field_require(reference, json_type_object, transcript->fault)) return false;
    struct json_object *names = find_names(transcript, reference->value, reference);
    bool named = has_type(reference->value, "function") || has_type(reference->value, "custom");
    bool ok =
        names && (json_count(names) || !(named || forced) ||
                  refuse_invalid(reference, transcript->fault,
                                 "is %.80s, which is hosted or not among the tools; choose one that the client runs",
                                 json_written(reference->value).bytes));
    for (size_t i = 0; i < json_count(names); i++)
        json_push(choices, OBJECT("type", json_string("function"), "function",
                                  OBJECT("name", SHARED(json_object_array_get_idx(names, i)))));
    json_object_put(names);
    return ok;
}

bool read_response_tool_choice(struct transcript *transcript, const struct json_field *body) {
    struct order *order = transcript->order;
    struct json_field choice = field_member(body, "tool_choice"), list = field_member(&choice, "tools");
    order_carry(order, "parallel_tool_calls", "parallel_tool_calls");
    order_carry(order, "tool_choice", "tool_choice");
    if (!json_object_is_type(choice.value, json_type_object)) return true;
    bool several = has_type(choice.value, "allowed_tools");
    if (several && !field_require(&list, json_type_array, transcript->fault)) return false;
    struct json_object *choices = EMPTY_LIST;
    for (size_t i = 0; i < (several ? json_count(list.value) : 1); i++) {
        struct json_field each = several ? field_item(&list, i) : choice;
        if (!add_choices(transcript, &each, !several, choices)) return json_object_put(choices), false;
    }
    if (several) {
        EXTEND(order->request, "tool_choice",
               OBJECT("type", json_string("allowed_tools"), "allowed_tools",
                      OBJECT("mode", SHARED(json_member(choice.value, "mode")), "tools", choices)));
        return true;
    }
    /* Of several that share the name, the one with no namespace is meant. */
    size_t chosen = 0;
    for (size_t i = 0; i < json_count(choices); i++)
        if (json_object_equal(json_member(json_member(json_object_array_get_idx(choices, i), "function"), "name"),
                              json_member(choice.value, "name")))
            chosen = i;
    EXTEND(order->request, "tool_choice", SHARED(json_object_array_get_idx(choices, chosen)));
    json_object_put(choices);
    return true;
}
