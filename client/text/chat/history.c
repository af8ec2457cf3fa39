/* Building and joining the messages of a history. */
#include "client/text/chat/history.h"

#include <stdio.h>

enum { VALUE_BYTES = 160 }; /* that json-c and malloc spend on a short string, or on a list with one item */

static const char *const text_keys[] = {"content", "reasoning_content"};

struct json_object *history_made(struct chat_history *history, struct json_object *made) {
    size_t bytes = json_object_is_type(made, json_type_object) ? JSON_OBJECT_BYTES : VALUE_BYTES;
    if (made && memory_take(bytes + json_text(made).length)) return made;
    json_object_put(made);
    history->failed = true;
    return NULL;
}

void history_set(struct chat_history *history, struct json_object *object, const char *key, struct json_object *value) {
    if (object && value && !json_object_object_add(object, key, value)) return;
    json_object_put(value);
    history->failed = true;
}

void history_push(struct chat_history *history, struct json_object *list, struct json_object *value) {
    if (list && value && !json_object_array_add(list, value)) return;
    json_object_put(value);
    history->failed = true;
}

static struct json_object *add(struct chat_history *history, struct json_object *message) {
    history_push(history, history->messages, message);
    return history->failed ? NULL : message;
}

struct json_object *history_add_empty(struct chat_history *history, const char *role) {
    struct json_object *message = history_made(history, json_object_new_object());
    history_set(history, message, "role", history_made(history, OWN(role)));
    history_set(history, message, "content", history_made(history, jinja_text()));
    return add(history, message);
}

struct json_object *history_add_copy(struct chat_history *history, struct json_object *message) {
    struct json_object *copy = json_shallow_copy(message);
    for (size_t i = 0; i < sizeof text_keys / sizeof *text_keys; i++) {
        struct json_object *text = json_member(message, text_keys[i]);
        if (text || !i) history_set(history, copy, text_keys[i], history_made(history, jinja_text()));
        if (text) history_extend(history, copy, text_keys[i], "", SHARED(text));
    }
    return add(history, copy);
}

void history_extend(struct chat_history *history, struct json_object *message, const char *key, const char *separator,
                    struct json_object *more) {
    if (!json_member(message, key)) history_set(history, message, key, history_made(history, jinja_text()));
    /* After a failure the text may still be the request's own list, which the caller is going through. */
    struct json_object *text = history->failed ? NULL : json_member(message, key);
    bool pieced = jinja_is_text(more);
    size_t count = pieced ? json_count(more) : !json_object_is_type(more, json_type_string) || json_text(more).length;
    if (count && json_count(text) && *separator) history_push(history, text, history_made(history, OWN(separator)));
    for (size_t i = 0; i < count; i++) history_push(history, text, SHARED(pieced ? item_at(more, i) : more));
    json_object_put(more);
}

void history_quote(struct chat_history *history, struct json_object *message, const char *tag,
                   struct json_object *text) {
    char mark[48];
    snprintf(mark, sizeof mark, "<%s>\n", tag);
    history_extend(history, message, "content", "\n\n", history_made(history, OWN(mark)));
    history_extend(history, message, "content", "", SHARED(text));
    snprintf(mark, sizeof mark, "\n</%s>", tag);
    history_extend(history, message, "content", "", history_made(history, OWN(mark)));
}

void history_merge(struct chat_history *history, struct json_object *message, struct json_object *other) {
    for (size_t i = 0; i < sizeof text_keys / sizeof *text_keys; i++) {
        struct json_object *text = json_member(other, text_keys[i]);
        if (text) history_extend(history, message, text_keys[i], "\n\n", SHARED(text));
    }
    if (calls_of(other) && !calls_of(message))
        history_set(history, message, "tool_calls", history_made(history, EMPTY_LIST));
    for (size_t i = 0; i < json_count(calls_of(other)); i++)
        history_push(history, calls_of(message), SHARED(item_at(calls_of(other), i)));
}
