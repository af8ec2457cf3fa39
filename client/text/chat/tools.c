/* A request's tools, and which of them the reply may or must call. */
#include "client/text/chat/turn.h"

enum { MAX_TOOLS = 2048 };

/* The function of a tool, or of a choice among them. */
static bool read_function(struct json_object *tool, const char *place, struct json_object **function, const char **name,
                          struct chat_failure *failure) {
    struct json_object *type, *text;
    struct json_path inner = json_path_member(place, "function");
    if (!check_type(tool, place, json_type_object, failure) ||
        !member_get(tool, place, "type", json_type_string, &type, failure))
        return false;
    if (type && !span_is(json_text(type), "function"))
        return refuse(failure, json_path_member(place, "type").text,
                      "%s has the type \"%.40s\"; only functions are supported", place, json_text(type).bytes);
    if (!member_need(tool, place, "function", json_type_object, function, failure) ||
        !member_need(*function, inner.text, "name", json_type_string, &text, failure))
        return false;
    *name = json_text(text).bytes;
    size_t length = 0;
    while (is_name_byte((*name)[length])) length++;
    return (length && length == json_text(text).length && length <= MAX_NAME_LENGTH) ||
           refuse(failure, json_path_member(inner.text, "name").text,
                  "%s.name is \"%.60s\"; use 1 to %d bytes, with no spaces, quotes or brackets", inner.text, *name,
                  MAX_NAME_LENGTH);
}

static bool add_tool(struct chat_turn *turn, struct json_object *tool, const char *place,
                     struct chat_failure *failure) {
    struct json_object *function, *parameters;
    struct json_path inner = json_path_member(place, "function");
    const char *name;
    bool strict = false;
    if (!read_function(tool, place, &function, &name, failure) ||
        !member_get(function, inner.text, "parameters", json_type_object, &parameters, failure) ||
        !member_flag(function, inner.text, "strict", &strict, failure))
        return false;
    if (json_object_object_get_ex(turn->tools, name, NULL))
        return refuse(failure, json_path_member(inner.text, "name").text, "two tools have the name \"%s\"", name);
    turn->strict_tools = turn->strict_tools || strict;
    return !json_object_object_add(turn->tools, name, json_object_get(parameters)) || lack_memory(failure);
}

static bool keep_tool(const struct chat_turn *turn, struct json_object *tool, const char *place,
                      struct json_object *kept, struct chat_failure *failure) {
    struct json_object *function, *parameters;
    const char *name;
    if (!read_function(tool, place, &function, &name, failure)) return false;
    if (!json_object_object_get_ex(turn->tools, name, &parameters))
        return refuse(failure, "tool_choice", "tool_choice names \"%s\", which is not among the tools", name);
    return !json_object_object_add(kept, name, json_object_get(parameters)) || lack_memory(failure);
}

static bool read_mode(struct chat_turn *turn, struct json_object *mode, struct chat_failure *failure) {
    struct span word = json_text(mode);
    turn->tool_choice = span_is(word, "none") ? TOOLS_NONE : span_is(word, "required") ? TOOLS_REQUIRED : TOOLS_AUTO;
    return !mode || turn->tool_choice || span_is(word, "auto") ||
           refuse(failure, "tool_choice",
                  "tool_choice must be \"auto\", \"none\", \"required\", or an object that names a function");
}

/* The prompt still shows them all, so that its prefix stays cached. */
static bool narrow_tools(struct chat_turn *turn, struct json_object *choice, struct chat_failure *failure) {
    struct json_object *kept = json_object_new_object(), *allowed = json_object_object_get(choice, "allowed_tools"),
                       *list;
    if (!kept) return lack_memory(failure);
    bool ok;
    if (allowed) {
        ok = read_mode(turn, json_object_object_get(allowed, "mode"), failure) &&
             member_need(allowed, "tool_choice.allowed_tools", "tools", json_type_array, &list, failure);
        for (size_t i = 0; ok && i < json_count(list); i++)
            ok = keep_tool(turn, json_object_array_get_idx(list, i),
                           json_path_item("tool_choice.allowed_tools.tools", i).text, kept, failure);
        turn->strict_tools = true;
    } else {
        ok = keep_tool(turn, choice, "tool_choice", kept, failure);
        turn->tool_choice = TOOLS_REQUIRED;
        turn->one_call = true;
    }
    json_object_put(turn->tools);
    turn->tools = kept;
    return ok;
}

/* These may be called, but are described in the messages and not with the rest. Each replaces any of its name. */
static bool add_deferred_tools(struct chat_turn *turn, struct chat_failure *failure) {
    struct json_object *list = json_object_object_get(turn->request, "deferred_tools");
    for (size_t i = 0; i < json_count(list); i++) {
        struct json_object *tool = json_object_array_get_idx(list, i), *function;
        struct json_path place = json_path_item("deferred_tools", i);
        const char *name;
        if (!read_function(tool, place.text, &function, &name, failure)) return false;
        json_object_object_del(turn->tools, name);
        if (!add_tool(turn, tool, place.text, failure)) return false;
    }
    return true;
}

bool tools_read(struct chat_turn *turn, struct chat_failure *failure) {
    struct json_object *list, *choice = json_object_object_get(turn->request, "tool_choice");
    bool parallel = true;
    if (!member_get(turn->request, "", "tools", json_type_array, &list, failure) ||
        !member_flag(turn->request, "", "parallel_tool_calls", &parallel, failure))
        return false;
    if (json_count(list) > MAX_TOOLS)
        return refuse(failure, "tools", "there are %zu tools, and the most is %d", json_count(list), MAX_TOOLS);
    turn->one_call = !parallel;
    if (!(turn->tools = json_object_new_object())) return lack_memory(failure);
    for (size_t i = 0; i < json_count(list); i++)
        if (!add_tool(turn, json_object_array_get_idx(list, i), json_path_item("tools", i).text, failure)) return false;
    if (!add_deferred_tools(turn, failure)) return false;
    if (!(json_object_is_type(choice, json_type_object) ? narrow_tools : read_mode)(turn, choice, failure))
        return false;

    bool callable = json_object_object_length(turn->tools) && turn->tool_choice != TOOLS_NONE;
    if (!callable && turn->tool_choice == TOOLS_REQUIRED)
        return refuse(failure, "tool_choice", "tool_choice requires a call, and there are no tools");
    turn->tool_list = callable || turn->input == CHAT_TEMPLATE ? list : NULL;
    turn->template = json_count(turn->tool_list) ? &turn->model->for_tools : &turn->model->usual;
    if (callable) return true;
    json_object_put(turn->tools);
    turn->tools = NULL;
    return true;
}
