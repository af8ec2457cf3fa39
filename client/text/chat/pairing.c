/* Puts each tool result after its call. Most templates show no ids, so the model pairs them by their order. */
#include "client/text/chat/history.h"

struct pairing {
    struct chat_history *history;
    struct json_object *given; /* a result that has found its call is NULL here */
    struct json_object *names; /* of the calls so far, by id */
};

static const char *id_in(struct json_object *object, const char *key) {
    return json_text(json_member(object, key)).bytes;
}

/* The places of the results in [start, end), by id, each list with its earliest last. */
static struct json_object *index_results(struct pairing *pairing, size_t start, size_t end) {
    struct chat_history *history = pairing->history;
    struct json_object *index = history_made(history, json_object_new_object());
    for (size_t i = end; i-- > start;) {
        if (!has_role(item_at(pairing->given, i), "tool")) continue;
        const char *id = id_in(item_at(pairing->given, i), "tool_call_id");
        if (!json_member(index, id)) history_set(history, index, id, history_made(history, EMPTY_LIST));
        history_push(history, json_member(index, id), history_made(history, WHOLE(i)));
    }
    return index;
}

/* The first result with this id that no call has taken, for the caller to release, or NULL. */
static struct json_object *take_result(struct pairing *pairing, struct json_object *index, const char *id) {
    struct json_object *places = json_member(index, id);
    if (!json_count(places)) return NULL;
    size_t place = (size_t)json_object_get_int64(last_item(places));
    json_object_array_del_idx(places, json_count(places) - 1, 1);
    struct json_object *result = SHARED(item_at(pairing->given, place));
    json_object_array_put_idx(pairing->given, place, NULL);
    return result;
}

static void mark_failure(struct chat_history *history, struct json_object *result) {
    if (!json_object_get_boolean(json_member(result, "is_error"))) return;
    struct json_object *output = SHARED(content_of(result));
    json_object_object_del(result, "content");
    history_extend(history, result, "content", "", history_made(history, OWN("[The tool call failed.]")));
    history_extend(history, result, "content", "\n", output);
}

/* A result with no id answers the first call that has no other. */
static void answer_calls(struct pairing *pairing, struct json_object *calls, size_t start, size_t end) {
    struct chat_history *history = pairing->history;
    struct json_object *index = index_results(pairing, start, end);
    for (size_t i = 0; i < json_count(calls); i++) {
        struct json_object *call = item_at(calls, i), *result = take_result(pairing, index, id_in(call, "id"));
        if (!result) result = take_result(pairing, index, "");
        if (result) {
            mark_failure(history, result);
            history_push(history, history->messages, result);
            continue;
        }
        history_extend(history, history_add_empty(history, "tool"), "content", "",
                       history_made(history, OWN("[This call has given no result.]")));
        history_set(history, pairing->names, id_in(call, "id"),
                    SHARED(json_member(json_member(call, "function"), "name")));
    }
    json_object_put(index);
}

/* Templates refuse or misplace a result that follows no call. One that comes turns late stays where it is, so that the
 * cached prefix does. */
static void add_orphan(struct pairing *pairing, struct json_object *result) {
    struct chat_history *history = pairing->history;
    struct json_object *message = history_add_empty(history, "user");
    struct json_object *name = json_member(pairing->names, id_in(result, "tool_call_id"));
    if (name) {
        history_extend(history, message, "content", "", history_made(history, OWN("The earlier call has now ended: ")));
        history_extend(history, message, "content", "", SHARED(name));
    }
    mark_failure(history, result);
    history_quote(history, message, "tool_response", content_of(result));
}

/* Some clients send a reply's text and each of its calls as a message of its own. Returns the place after them. */
static size_t add_reply(struct pairing *pairing, size_t at) {
    struct json_object *given = pairing->given, *reply = item_at(given, at++), *next;
    history_push(pairing->history, pairing->history->messages, SHARED(reply));
    for (; has_role(next = item_at(given, at), "assistant") && (calls_of(reply) || calls_of(next)); at++)
        history_merge(pairing->history, reply, next);
    if (!calls_of(reply) || at == json_count(given)) return at;
    size_t end = at;
    while (end < json_count(given) && !has_role(item_at(given, end), "assistant")) end++;
    answer_calls(pairing, calls_of(reply), at, end);
    return at;
}

void history_pair(struct chat_history *history) {
    struct pairing pairing = {history, history->messages, history_made(history, json_object_new_object())};
    history->messages = history_made(history, EMPTY_LIST);
    for (size_t at = 0; !history->failed && at < json_count(pairing.given);) {
        struct json_object *message = item_at(pairing.given, at), *last = last_item(history->messages);
        if (has_role(message, "assistant")) {
            at = add_reply(&pairing, at);
            continue;
        }
        at++;
        if (!message) continue;
        json_object_object_del(message, "tool_calls");
        if (has_role(message, "tool"))
            add_orphan(&pairing, message);
        else if (has_role(message, "system") && has_role(last, "system"))
            history_merge(history, last, message);
        else
            history_push(history, history->messages, SHARED(message));
    }
    json_object_put(pairing.given);
    json_object_put(pairing.names);
}
