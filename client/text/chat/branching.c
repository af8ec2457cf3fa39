/* Where later prompts will leave this one. A daemon that keeps recurrent states or sliding windows wants to know, and
 * only the template does: so it renders such prompts, and their tokens are compared with the request's. */
#include "client/text/chat/history.h"

struct branch_probe {
    const struct chat_turn *turn;
    struct json_object *messages;
    history_tokenizer *tokenize;
    void *context;
};

static void add_message(struct chat_history *history, const char *role) {
    history_extend(history, history_add_empty(history, role), "content", "", history_made(history, OWN("~")));
}

/* With a prompt that has the first `count` messages, perhaps an answer, and a new question. 0 if the template fails. */
static uint32_t tokens_in_common(const struct branch_probe *probe, size_t count, bool answered) {
    struct chat_history later = {.messages = json_object_new_array()};
    for (size_t i = 0; i < count; i++) history_push(&later, later.messages, SHARED(item_at(probe->messages, i)));
    if (answered) add_message(&later, "assistant");
    add_message(&later, "user");
    struct array ids = {0};
    uint32_t common = 0;
    if (!later.failed && probe->tokenize(probe->context, later.messages, &ids)) {
        const int32_t *own = probe->turn->ids.items, *other = ids.items;
        while (common < ids.count && common < probe->turn->ids.count && own[common] == other[common]) common++;
    }
    array_free(&ids);
    json_object_put(later.messages);
    return common;
}

void history_find_branch_points(struct chat_turn *turn, struct json_object *messages, history_tokenizer *tokenize,
                                void *context) {
    const struct branch_probe probe = {turn, messages, tokenize, context};
    turn->branch_points.system_tokens = tokens_in_common(&probe, has_role(item_at(messages, 0), "system"), false);
    turn->branch_points.lasting_tokens =
        tokens_in_common(&probe, json_count(messages) - has_role(last_item(messages), "assistant"), true);
}
