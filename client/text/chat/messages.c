/* Checks the messages that a client sent, and makes their contents text. */
#include "client/text/chat/history.h"

enum { MAX_CAPTION_BYTES = 120 };

struct message_reader {
    const struct chat_turn *turn;
    struct chat_history *history;
    struct json_object *other_roles; /* those that the template has been found to show, as keys */
    bool refuses_media, had_media;   /* of the message in hand */
    struct chat_failure *failure;
};

static bool knows_role(struct message_reader *reader, struct span role) {
    const struct chat_turn *turn = reader->turn;
    if (json_object_object_get_ex(reader->other_roles, role.bytes, NULL)) return true;
    bool word = role.length && role.length < 32 && strspn(role.bytes, "abcdefghijklmnopqrstuvwxyz_") == role.length;
    return word && template_names(turn->template, role.bytes) &&
           (turn->input == CHAT_TEMPLATE || template_shows_role(turn->model, turn->template, role.bytes)) &&
           !json_object_object_add(reader->other_roles, role.bytes, NULL);
}

/* Some templates make a control token of the role, so it is trusted, and so it must be a known one. */
static bool read_role(struct message_reader *reader, struct json_object *message, const char *place) {
    struct json_object *given;
    if (!member_need(message, place, "role", json_type_string, &given, reader->failure)) return false;
    struct span role = json_text(given);
    bool served = reader->turn->input != CHAT_TEMPLATE;
    if (span_is(role, "developer") && (served || !knows_role(reader, role))) role = span_of("system");
    if (span_is(role, "function") && served) role = span_of("tool");
    bool usual =
        span_is(role, "system") || span_is(role, "user") || span_is(role, "assistant") || span_is(role, "tool");
    if (!usual && (strlen(role.bytes) < role.length || !knows_role(reader, role)))
        return refuse(reader->failure, json_path_member(place, "role").text,
                      "%s.role is \"%.40s\", and must be system, developer, user, assistant or tool", place,
                      role.bytes);
    history_set(reader->history, message, "role", history_made(reader->history, OWN(role.bytes)));
    return true;
}

static const char *line_for_media(const char *type) {
    if (strstr(type, "image")) return "[An image was left out here: this model cannot see images.]\n";
    if (strstr(type, "audio")) return "[Audio was left out here: this model cannot hear it.]\n";
    return "[An attachment was left out here: this model reads only text.]\n";
}

static bool read_part(struct message_reader *reader, struct json_object *message, struct json_object *part,
                      const char *place) {
    struct chat_failure *failure = reader->failure;
    struct json_object *type = json_member(part, "type"), *text = part;
    bool data = has_role(message, "tool") && !json_object_is_type(type, json_type_string);
    if (!data && !json_object_is_type(part, json_type_string)) {
        if (!check_type(part, place, json_type_object, failure) ||
            !member_need(part, place, "type", json_type_string, &type, failure))
            return false;
        if (!json_says(type, "text") && !json_says(type, "refusal")) {
            /* At "Could not process image" or "PDF", Claude Code takes it out. Otherwise it joins it to each later
             * message. */
            if (reader->refuses_media)
                return refuse(failure, place, "Could not process %.40s at %s: kmoe takes text alone, so remove it",
                              json_says(type, "image_url") ? "image"
                              : json_says(type, "file")    ? "PDF or other file"
                                                           : json_text(type).bytes,
                              place);
            reader->had_media = true;
            history_extend(reader->history, message, "content", "\n",
                           history_made(reader->history, OWN(line_for_media(json_text(type).bytes))));
            return true;
        }
        if (!member_need(part, place, json_text(type).bytes, json_type_string, &text, failure)) return false;
    }
    if (text) history_extend(reader->history, message, "content", text == part && data ? "\n" : "", SHARED(text));
    return true;
}

/* A tool's result may be any JSON. */
static bool read_content(struct message_reader *reader, struct json_object *message, struct json_object *content,
                         const char *parent) {
    struct chat_history *history = reader->history;
    history_set(history, message, "content", history_made(history, jinja_text()));
    if (json_object_is_type(content, json_type_array)) {
        struct json_path place = json_path_member(parent, "content");
        for (size_t i = 0; i < json_count(content); i++)
            if (!read_part(reader, message, item_at(content, i), json_path_item(place.text, i).text)) return false;
    } else if (json_object_is_type(content, json_type_string) || (content && has_role(message, "tool"))) {
        history_extend(history, message, "content", "", SHARED(content));
    } else if (content) {
        struct json_path place = json_path_member(parent, "content");
        return refuse(reader->failure, place.text, "%s must be a string, or a list of parts", place.text);
    }
    return true;
}

static bool check_call(struct json_object *call, const char *place, struct chat_failure *failure) {
    struct json_object *function, *member;
    return check_type(call, place, json_type_object, failure) &&
           member_get(call, place, "id", json_type_string, &member, failure) &&
           member_need(call, place, "function", json_type_object, &function, failure) &&
           member_need(function, json_path_member(place, "function").text, "name", json_type_string, &member, failure);
}

static bool read_calls(struct message_reader *reader, struct json_object *message, struct json_object *given,
                       const char *parent) {
    struct json_object *calls;
    if (!member_get(given, parent, "tool_calls", json_type_array, &calls, reader->failure)) return false;
    json_object_object_del(message, "tool_calls");
    if (!json_count(calls)) return true;
    struct json_path place = json_path_member(parent, "tool_calls");
    history_set(reader->history, message, "tool_calls", history_made(reader->history, EMPTY_LIST));
    for (size_t i = 0; i < json_count(calls); i++) {
        if (!check_call(item_at(calls, i), json_path_item(place.text, i).text, reader->failure)) return false;
        history_push(reader->history, calls_of(message), SHARED(item_at(calls, i)));
    }
    return true;
}

/* Clients have three names for it. */
static bool read_reasoning(struct message_reader *reader, struct json_object *message, struct json_object *given,
                           const char *place) {
    static const char *const other_names[] = {"reasoning", "thinking"};
    struct json_object *reasoning;
    if (!member_get(given, place, "reasoning_content", json_type_string, &reasoning, reader->failure)) return false;
    json_object_object_del(message, "reasoning_content");
    for (size_t i = 0; i < sizeof other_names / sizeof *other_names; i++) {
        struct json_object *other = json_member(given, other_names[i]);
        if (!json_text(reasoning).length && json_object_is_type(other, json_type_string)) reasoning = other;
        if (reader->turn->input != CHAT_TEMPLATE) json_object_object_del(message, other_names[i]);
    }
    if (reasoning) history_extend(reader->history, message, "reasoning_content", "", SHARED(reasoning));
    return true;
}

/* Chat Completions has no images in results, so clients send them in a user's message, with no text or with a caption
 * such as "Attached image(s) from tool result:". As a user's turn it would end the model's reasoning. */
static bool is_caption(struct json_object *parts) {
    size_t length = 0;
    bool names_tool = false;
    for (size_t i = 0; i < json_count(parts); i++) {
        struct json_object *part = item_at(parts, i);
        struct span text = json_text(json_object_is_type(part, json_type_string) ? part : json_member(part, "text"));
        length += text.length;
        names_tool = names_tool || strcasestr(text.bytes, "tool");
    }
    return !length || (names_tool && length <= MAX_CAPTION_BYTES);
}

static bool read_message(struct message_reader *reader, struct json_object *given, const char *place) {
    struct chat_history *history = reader->history;
    if (!check_type(given, place, json_type_object, reader->failure)) return false;
    struct json_object *before = last_item(history->messages), *message = json_shallow_copy(given);
    history_push(history, history->messages, message);
    if (history->failed) return lack_memory(reader->failure);
    reader->had_media = false;
    if (!read_role(reader, message, place) || !read_content(reader, message, content_of(given), place) ||
        !read_calls(reader, message, given, place) || !read_reasoning(reader, message, given, place))
        return false;
    if (reader->turn->input == CHAT_TEMPLATE) return true;
    if (reader->had_media && has_role(message, "user") && has_role(before, "tool") && is_caption(content_of(given))) {
        history_merge(history, before, message);
        json_object_array_del_idx(history->messages, json_count(history->messages) - 1, 1);
    }
    return true;
}

/* The place of the user's last message, if it has no answer yet and does not follow a tool's result. Only there can the
 * user take an image back. Otherwise SIZE_MAX. */
static size_t find_open_question(struct json_object *messages, bool continues) {
    size_t end = json_count(messages) - (continues && has_role(last_item(messages), "assistant"));
    for (size_t i = end; i-- > 0 && !has_role(item_at(messages, i), "assistant");)
        if (has_role(item_at(messages, i), "user")) return has_role(item_at(messages, i - 1), "tool") ? SIZE_MAX : i;
    return SIZE_MAX;
}

bool messages_read(const struct chat_turn *turn, bool continues, struct chat_history *history,
                   struct chat_failure *failure) {
    *history = (struct chat_history){.messages = json_object_new_array()};
    struct json_object *given;
    if (!member_need(turn->request, "", "messages", json_type_array, &given, failure)) return false;
    if (!json_count(given)) return refuse(failure, "messages", "messages is empty; it needs at least one");
    struct message_reader reader = {turn, history, json_object_new_object(), .failure = failure};
    size_t question = find_open_question(given, continues);
    bool ok = reader.other_roles || lack_memory(failure);
    for (size_t i = 0; ok && i < json_count(given); i++) {
        reader.refuses_media = i == question;
        ok = read_message(&reader, item_at(given, i), json_path_item("messages", i).text);
    }
    json_object_put(reader.other_roles);
    return ok && (!history->failed || lack_memory(failure));
}
