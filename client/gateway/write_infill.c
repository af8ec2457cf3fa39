/* Writes the replies of /infill as llama-server does, whole or as events. */
#include "client/gateway/generation.h"

/* Keeps what response_fields names, where "timings/cache_n" is a member's member. Takes over `result`. */
static struct json_object *chosen_fields(const struct generation *generation, struct json_object *result) {
    struct json_object *fields = json_member(generation->order.body, "response_fields");
    if (!json_count(fields)) return result;
    struct json_object *chosen = json_object_new_object();
    for (size_t i = 0; i < json_count(fields); i++) {
        const char *path = json_text(json_object_array_get_idx(fields, i)).bytes;
        struct json_object *value;
        if (!json_pointer_getf(result, &value, "/%s", path)) EXTEND(chosen, path, SHARED(value));
    }
    json_object_put(result);
    return chosen;
}

static struct json_object *result_json(const struct generation *generation, struct span content, bool last) {
    return OBJECT("index", WHOLE(generation->reply->index), "content", json_span(content), "stop", TRUTH(last));
}

static void send_result(struct generation *generation, struct json_object *result) {
    exchange_send_event(generation->exchange, NULL, result);
    generation_sent(generation);
}

static void open_infill(struct generation *generation) {
    (void)generation;
}

static void take_infill(struct generation *generation, const struct chat_event *event) {
    if (event->kind == CHAT_CONTENT && generation->order.stream)
        send_result(generation, result_json(generation, event->text, false));
}

static void close_infill(struct generation *generation, const struct chat_reply *reply) {
    bool stream = generation->order.stream;
    const char *cause = reply->finish == CHAT_FINISH_LENGTH        ? "limit"
                        : reply->finish == CHAT_FINISH_STOP_STRING ? "word"
                                                                   : "eos";
    generation_keep(generation, 2 * (size_t)ITEM_BYTES);
    struct json_object *result = EXTEND(
        result_json(generation, stream ? span_of("") : reply->content, true), "model", SHARED(generation->model),
        "stop_type", json_string(cause), "stopping_word", json_span(reply->stop_string), "has_new_line",
        TRUTH(memchr(reply->content.bytes, '\n', reply->content.length) != NULL), "truncated", TRUTH(false),
        "tokens_predicted", WHOLE(reply->completion_tokens), "tokens_evaluated", WHOLE(reply->prompt_tokens),
        "tokens_cached", WHOLE(reply->prompt_tokens + reply->completion_tokens), "timings", timings_json(generation));
    result = chosen_fields(generation, result);
    if (stream)
        send_result(generation, result);
    else
        json_object_array_put_idx(generation->choices, (size_t)generation->reply->index, result);
}

/* Several replies make a list, and one stands alone. */
static void finish_infill(struct generation *generation) {
    struct json_object *all = generation->choices;
    if (!generation->order.stream)
        exchange_answer(generation->exchange, 200,
                        SHARED(json_count(all) == 1 ? json_object_array_get_idx(all, 0) : all));
}

const struct reply_writer infill_writer = {
    open_infill, take_infill, close_infill, finish_infill, generation_send_comment, generation_send_error};
