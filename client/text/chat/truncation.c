/* Drops a history's oldest turns until its prompt fits. The places where it may cut are a quarter of the context apart
 * and depend only on the messages before them, so later turns cut at the same place and find their prefix cached. */
#include "client/text/chat/history.h"

enum { STEPS_IN_CONTEXT = 4, MESSAGE_TOKENS = 4 /* about what a template writes around each */ };

struct truncation {
    struct chat_turn *turn;
    struct json_object *messages;
    history_renderer *render;
    void *context;
    struct chat_failure *failure;
};

static bool tokenize_strings(struct chat_turn *turn, struct json_object *value, struct array *ids,
                             struct error *error) {
    if (json_object_is_type(value, json_type_object)) {
        json_object_object_foreach(value, key, member) {
            if (strcmp(key, "role") != 0 && !tokenize_strings(turn, member, ids, error)) return false;
        }
    }
    for (size_t i = 0; i < json_count(value); i++)
        if (!tokenize_strings(turn, item_at(value, i), ids, error)) return false;
    return token_cache_encode(&turn->model->cache, &turn->salt, json_text(value), TEXT_LATER_PART, ids, error);
}

/* Where the history may be truncated. The first cut drops nothing, and the last all that can go. None is at a tool
 * result, so each stays with its tool call. */
static bool find_cuts(const struct truncation *truncation, size_t start, struct array *cuts) {
    struct error *error = &truncation->failure->error;
    struct array ids = {0};
    size_t step = truncation->turn->context / STEPS_IN_CONTEXT, tokens = 0, last = start;
    bool ok = array_append(cuts, &start, 1, sizeof start, error);
    for (size_t i = start; ok && i < json_count(truncation->messages); i++) {
        struct json_object *message = item_at(truncation->messages, i);
        if (has_role(message, "user") || has_role(message, "assistant")) last = i;
        if (last == i && tokens > step) {
            ok = array_append(cuts, &i, 1, sizeof i, error);
            tokens = 0;
        }
        ids.count = 0;
        ok = ok && tokenize_strings(truncation->turn, message, &ids, error);
        tokens += ids.count + MESSAGE_TOKENS;
    }
    array_free(&ids);
    return (ok && array_append(cuts, &last, 1, sizeof last, error)) || lack_memory(truncation->failure);
}

/* The system message stays, and so does the user's message that the first of the kept turns works on, with the system
 * messages straight before and after it. */
static bool render_from(const struct truncation *truncation, size_t start, size_t cut) {
    struct json_object *messages = truncation->messages;
    struct chat_history kept = {.messages = json_object_new_array()};
    size_t question = cut;
    while (question > start && !has_role(item_at(messages, question), "user")) question--;
    size_t first = question, end = question + has_role(item_at(messages, question), "user");
    while (first > start && has_role(item_at(messages, first - 1), "system")) first--;
    while (has_role(item_at(messages, end), "system")) end++;
    for (size_t i = 0; i < json_count(messages); i++)
        if (i < start || i >= cut || (i >= first && i < end))
            history_push(&kept, kept.messages, SHARED(item_at(messages, i)));
    bool ok = kept.failed ? lack_memory(truncation->failure) : truncation->render(truncation->context, kept.messages);
    json_object_put(kept.messages);
    return ok;
}

/* The prompt leaves room for the reply. */
static bool fits(const struct chat_turn *turn) {
    uint32_t room = turn->options.max_tokens ? turn->options.max_tokens : turn->context / 8;
    return turn->ids.count + (room < turn->context / 4 ? room : turn->context / 4) <= turn->context;
}

bool history_truncate(struct chat_turn *turn, struct json_object *messages, history_renderer *render, void *context,
                      struct chat_failure *failure) {
    const struct truncation truncation = {turn, messages, render, context, failure};
    bool ok = render(context, messages);
    if (ok ? fits(turn) : failure->result != KMOE_CONTEXT_EXCEEDED) return ok;
    struct array cuts = {0};
    size_t start = has_role(item_at(messages, 0), "system");
    ok = find_cuts(&truncation, start, &cuts);
    const size_t *places = cuts.items;
    size_t too_long = 0, enough = cuts.count - 1;
    while (ok && too_long + 1 < enough) {
        size_t middle = (too_long + enough) / 2;
        bool rendered = render_from(&truncation, start, places[middle]);
        ok = rendered || failure->result == KMOE_CONTEXT_EXCEEDED;
        *(rendered && fits(turn) ? &enough : &too_long) = middle;
    }
    ok = ok && render_from(&truncation, start, places[enough]);
    array_free(&cuts);
    return ok;
}
