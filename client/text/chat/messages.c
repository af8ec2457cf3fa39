/* Messages as clients send them, made into messages as templates take them. */
#include <stdio.h>

#include "client/text/chat/turn.h"

struct conversion {
    const struct chat_turn *turn;
    const struct chat_template *template;
    bool parses;
    struct json_object *messages;
    struct json_object *new_ids; /* by the ids that they replace */
    size_t calls;
    struct chat_failure *failure;
};

static bool set_text(struct json_object *object, const char *key, struct span text, struct chat_failure *failure) {
    struct json_object *string = json_object_new_string_len(text.bytes, (int)text.length);
    return (string && !json_object_object_add(object, key, string)) || lack_memory(failure);
}

bool message_extend(struct json_object *message, const char *separator, struct span more,
                    struct chat_failure *failure) {
    struct span old = json_text(json_object_object_get(message, "content"));
    struct array text = {0};
    bool ok = text_append(&text, old, &failure->error) &&
              text_append(&text, span_of(old.length ? separator : ""), &failure->error) &&
              text_append(&text, more, &failure->error);
    ok = ok ? set_text(message, "content", text_span(&text), failure) : lack_memory(failure);
    array_free(&text);
    return ok;
}

static bool names_role(const struct chat_template *template, const char *role) {
    char single[48], twice[48];
    snprintf(single, sizeof single, "'%s'", role);
    snprintf(twice, sizeof twice, "\"%s\"", role);
    return strstr(template->source, single) || strstr(template->source, twice);
}

/* Some templates make a control token of the role, so it is trusted, and so it must be a known one. */
static bool convert_role(const struct conversion *conversion, struct json_object *message, const char *place) {
    struct json_object *given;
    if (!field_need(message, place, "role", json_type_string, &given, conversion->failure)) return false;
    struct span role = json_text(given);
    if (span_is(role, "developer") && !names_role(conversion->template, "developer")) role = span_of("system");
    bool usual =
        span_is(role, "system") || span_is(role, "user") || span_is(role, "assistant") || span_is(role, "tool");
    bool word = role.length && role.length < 32 && strspn(role.bytes, "abcdefghijklmnopqrstuvwxyz_") == role.length;
    if (!usual && !(word && names_role(conversion->template, role.bytes)))
        return refuse(conversion->failure, place_of_member(place, "role").text,
                      "%s.role is \"%.40s\", and must be system, developer, user, assistant or tool", place,
                      role.bytes);
    return !json_object_object_add(message, "role", jinja_trusted_string(role.bytes)) ||
           lack_memory(conversion->failure);
}

static bool append_part(struct array *text, struct json_object *part, const char *place, struct chat_failure *failure) {
    struct json_object *type, *string = part;
    if (!json_object_is_type(part, json_type_string)) {
        if (!check_type(part, place, json_type_object, failure) ||
            !field_need(part, place, "type", json_type_string, &type, failure))
            return false;
        if (!span_is(json_text(type), "text") && !span_is(json_text(type), "refusal"))
            return refuse(failure, place, "%s has the type \"%.40s\"; kmoe takes text alone", place,
                          json_text(type).bytes);
        if (!field_need(part, place, json_text(type).bytes, json_type_string, &string, failure)) return false;
    }
    return text_append(text, json_text(string), &failure->error) || lack_memory(failure);
}

static bool convert_content(struct json_object *message, const char *parent, struct chat_failure *failure) {
    struct json_object *content = json_object_object_get(message, "content");
    if (json_object_is_type(content, json_type_string)) return true;
    struct place place = place_of_member(parent, "content");
    if (content && !json_object_is_type(content, json_type_array))
        return refuse(failure, place.text, "%s must be a string, or a list of parts", place.text);
    struct array text = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_count(content); i++)
        ok = append_part(&text, json_object_array_get_idx(content, i), place_of_item(place.text, i).text, failure);
    ok = ok && set_text(message, "content", text_span(&text), failure);
    array_free(&text);
    return ok;
}

/* Clients get ids in OpenAI's form, and some models were trained on another. */
static bool convert_id(struct conversion *conversion, struct json_object *call, const char *name) {
    struct span id = json_text(json_object_object_get(call, "id"));
    enum call_ids form = conversion->template->dialect->ids;
    size_t number = conversion->calls++;
    char text[LONGEST_NAME + 40];
    if (form == IDS_SHORT && id.length != 9)
        snprintf(text, sizeof text, "call%05zu", number % 100000);
    else if (form == IDS_NUMBERED && !strncmp(id.bytes, CALL_ID_PREFIX, strlen(CALL_ID_PREFIX)) &&
             id.length == strlen(CALL_ID_PREFIX) + CALL_ID_LETTERS && strlen(name) <= LONGEST_NAME)
        snprintf(text, sizeof text, "functions.%s:%zu", name, number);
    else
        return true;
    return set_text(conversion->new_ids, id.bytes, span_of(text), conversion->failure) &&
           set_text(call, "id", span_of(text), conversion->failure);
}

/* Arguments that are not JSON, as those of a reply that was cut short, stay a string. */
static void parse_arguments(struct json_object *function) {
    struct json_object *given = json_object_object_get(function, "arguments"), *parsed;
    if (given && !json_object_is_type(given, json_type_string)) return;
    struct span text = span_trim_start(json_text(given));
    if (json_read(text.length ? text : span_of("{}"), &parsed, NULL))
        json_object_object_add(function, "arguments", parsed);
}

static bool convert_call(struct conversion *conversion, struct json_object *given, const char *place,
                         struct json_object *calls) {
    struct chat_failure *failure = conversion->failure;
    struct json_object *function, *name, *id;
    if (!check_type(given, place, json_type_object, failure) ||
        !field_get(given, place, "id", json_type_string, &id, failure) ||
        !field_need(given, place, "function", json_type_object, &function, failure) ||
        !field_need(function, place_of_member(place, "function").text, "name", json_type_string, &name, failure))
        return false;
    struct json_object *call = json_shallow_copy(given);
    if (!call || json_object_array_add(calls, call) || !(function = json_shallow_copy(function)))
        return lack_memory(failure);
    json_object_object_add(call, "function", function);
    if (conversion->parses) parse_arguments(function);
    return convert_id(conversion, call, json_text(name).bytes) &&
           (json_object_object_get(call, "type") || set_text(call, "type", span_of("function"), failure));
}

static bool convert_calls(struct conversion *conversion, struct json_object *message, const char *parent) {
    struct json_object *given, *renamed;
    if (json_object_object_get_ex(conversion->new_ids, json_text(json_object_object_get(message, "tool_call_id")).bytes,
                                  &renamed) &&
        json_object_object_get(message, "tool_call_id"))
        json_object_object_add(message, "tool_call_id", json_object_get(renamed));
    if (!field_get(message, parent, "tool_calls", json_type_array, &given, conversion->failure)) return false;
    if (!json_count(given)) return json_object_object_del(message, "tool_calls"), true;
    struct json_object *calls = json_object_new_array();
    struct place place = place_of_member(parent, "tool_calls");
    bool ok = calls || lack_memory(conversion->failure);
    for (size_t i = 0; ok && i < json_count(given); i++)
        ok = convert_call(conversion, json_object_array_get_idx(given, i), place_of_item(place.text, i).text, calls);
    json_object_object_add(message, "tool_calls", calls);
    return ok;
}

/* gpt-oss's template has another name for it, and beside a call takes either that or content. */
static bool convert_reasoning(const struct conversion *conversion, struct json_object *message, const char *place) {
    struct json_object *reasoning, *other = json_object_object_get(message, "reasoning");
    if (!field_get(message, place, "reasoning_content", json_type_string, &reasoning, conversion->failure))
        return false;
    if (!reasoning && json_object_is_type(other, json_type_string))
        json_object_object_add(message, "reasoning_content", json_object_get(reasoning = other));
    bool crowded =
        json_object_object_get(message, "tool_calls") && json_text(json_object_object_get(message, "content")).length;
    if (reasoning && conversion->template->dialect->form == CALL_CHANNEL && !crowded &&
        !json_object_object_get(message, "thinking"))
        json_object_object_add(message, "thinking", json_object_get(reasoning));
    return true;
}

/* For a template that would leave calls and their results out: they become text, in the form that the prompt describes.
 */
static bool spell_out_calls(struct json_object *message, struct chat_failure *failure) {
    struct json_object *calls = json_object_object_get(message, "tool_calls");
    bool result = span_is(json_text(json_object_object_get(message, "role")), "tool"), ok = true;
    struct array text = {0};
    struct error *error = &failure->error;
    if (result)
        ok = text_append(&text, span_of("<tool_response>\n"), error) &&
             text_append(&text, json_text(json_object_object_get(message, "content")), error) &&
             text_append(&text, span_of("\n</tool_response>"), error) &&
             !json_object_object_add(message, "role", jinja_trusted_string("user")) &&
             set_text(message, "content", span_of(""), failure);
    for (size_t i = 0; ok && i < json_count(calls); i++) {
        struct json_object *function = json_object_object_get(json_object_array_get_idx(calls, i), "function");
        const char *json = json_object_to_json_string_ext(function, JSON_C_TO_STRING_NOSLASHESCAPE);
        ok = json && text_append(&text, span_of(i ? "\n<tool_call>\n" : "<tool_call>\n"), error) &&
             text_append(&text, span_of(json), error) && text_append(&text, span_of("\n</tool_call>"), error);
    }
    ok = ok ? !text.count || message_extend(message, "\n", text_span(&text), failure) : lack_memory(failure);
    array_free(&text);
    return ok;
}

static bool has_role(struct json_object *message, const char *role) {
    return span_is(json_text(json_object_object_get(message, "role")), role);
}

/* Many templates take one system message, and lose or refuse a second. So those at the start become one. */
static bool add_message(struct conversion *conversion, struct json_object *given, const char *place) {
    struct chat_failure *failure = conversion->failure;
    if (!check_type(given, place, json_type_object, failure)) return false;
    struct json_object *message = json_shallow_copy(given), *first = json_object_array_get_idx(conversion->messages, 0);
    if (!message || json_object_array_add(conversion->messages, message)) return lack_memory(failure);
    if (!convert_role(conversion, message, place) || !convert_content(message, place, failure) ||
        !convert_calls(conversion, message, place) || !convert_reasoning(conversion, message, place))
        return false;
    if (conversion->turn->input == CHAT_TEMPLATE) return true;
    if (json_count(conversion->messages) == 2 && has_role(first, "system") && has_role(message, "system"))
        return message_extend(first, "\n\n", json_text(json_object_object_get(message, "content")), failure) &&
               !json_object_array_del_idx(conversion->messages, 1, 1);
    return conversion->template->shows_calls || spell_out_calls(message, failure);
}

struct json_object *messages_for_template(const struct chat_turn *turn, bool parses, struct chat_failure *failure) {
    struct conversion conversion = {turn, turn->template, parses, json_object_new_array(), json_object_new_object(),
                                    0,    failure};
    struct json_object *given;
    bool ok = ((conversion.messages && conversion.new_ids) || lack_memory(failure)) &&
              field_need(turn->request, "", "messages", json_type_array, &given, failure) &&
              (json_count(given) || refuse(failure, "messages", "messages is empty; it needs at least one"));
    for (size_t i = 0; ok && i < json_count(given); i++)
        ok = add_message(&conversion, json_object_array_get_idx(given, i), place_of_item("messages", i).text);
    json_object_put(conversion.new_ids);
    if (!ok) json_object_put(conversion.messages);
    return ok ? conversion.messages : NULL;
}
