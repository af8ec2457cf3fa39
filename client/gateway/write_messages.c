/* Writes the replies of Anthropic's /v1/messages, whole or as events. */
#include "client/gateway/generation.h"
#include "client/gateway/transcript.h"

/* Clients hand a signature back, and some drop thinking that has none. Nothing checks it. */
#define SIGNATURE "unsigned"

enum { DEEPEST = 128 };

/* `members` becomes the event. */
static void send_event(struct generation *generation, const char *type, struct json_object *members) {
    if (generation->order.stream)
        exchange_send_event(generation->exchange, type, EXTEND(members, "type", json_string(type)));
    else
        json_object_put(members);
}

/* The object whose JSON starts with `text`, if closing its brackets is all that it needs; otherwise NULL. `*mark`
 * becomes the length up to its last comma, or through its last opening bracket. */
static struct json_object *parse_start(struct span text, size_t *mark) {
    char *whole = malloc(text.length + DEEPEST), closers[DEEPEST];
    if (!whole) return NULL;
    size_t depth = 0, length = text.length;
    bool quoted = false;
    for (size_t i = 0; i < text.length && depth < DEEPEST; i++) {
        char byte = text.bytes[i];
        if (quoted && byte == '\\') i++;
        if (byte == '"') quoted = !quoted;
        if (quoted) continue;
        if (byte == '{' || byte == '[') closers[depth++] = byte == '{' ? '}' : ']', *mark = i + 1;
        if ((byte == '}' || byte == ']') && depth) depth--;
        if (byte == ',') *mark = i;
    }
    memcpy(whole, text.bytes, length);
    while (depth) whole[length++] = closers[--depth];
    struct json_object *object = chat_parse((struct span){whole, length}, &(struct chat_failure){0});
    free(whole);
    return object;
}

/* The input must be an object. Arguments that were cut short give their complete values, which is what Anthropic's
 * packages make of the same call in a stream. */
static struct json_object *input_json(struct span arguments) {
    size_t mark = 0;
    struct json_object *input = parse_start(arguments, &mark);
    if (!input) input = parse_start(span_slice(arguments, 0, mark), &mark);
    return input ? input : json_object_new_object();
}

static bool omits_thinking(const struct generation *generation) {
    return json_says(json_member(json_member(generation->order.body, "thinking"), "display"), "omitted");
}

/* Thinking that is omitted travels in its signature, so that the next prompt has it. */
static struct json_object *signature_json(const struct generation *generation, const struct reply_block *block) {
    return omits_thinking(generation) ? reasoning_wrap(span_of_array(&block->text)) : json_string(SIGNATURE);
}

static struct json_object *block_json(const struct generation *generation, size_t index, bool done) {
    const struct reply_block *block = block_at(generation, index);
    struct span text = span_of_array(&block->text);
    if (block->kind == BLOCK_TEXT) return OBJECT("type", json_string("text"), "text", json_span(text));
    if (block->kind == BLOCK_REASONING)
        return OBJECT("type", json_string("thinking"), "thinking",
                      json_span(omits_thinking(generation) ? span_of("") : text), "signature",
                      done ? signature_json(generation, block) : json_string(""));
    return OBJECT("type", json_string("tool_use"), "id", SHARED(block->call_id), "name", SHARED(block->name), "input",
                  input_json(text));
}

static void start_block(struct generation *generation, size_t index) {
    send_event(generation, "content_block_start",
               OBJECT("index", WHOLE(index), "content_block", block_json(generation, index, false)));
}

static void send_delta(struct generation *generation, size_t index, const char *type, const char *name,
                       struct json_object *text) {
    send_event(generation, "content_block_delta",
               OBJECT("index", WHOLE(index), "delta", OBJECT("type", json_string(type), name, text)));
}

static void grow_block(struct generation *generation, size_t index, struct span text) {
    static const char *const deltas[][2] = {[BLOCK_REASONING] = {"thinking_delta", "thinking"},
                                            [BLOCK_TEXT] = {"text_delta", "text"},
                                            [BLOCK_CALL] = {"input_json_delta", "partial_json"}};
    enum block_kind kind = block_at(generation, index)->kind;
    if (kind == BLOCK_REASONING && omits_thinking(generation)) text = span_of("");
    send_delta(generation, index, deltas[kind][0], deltas[kind][1], json_span(text));
}

static void stop_block(struct generation *generation, size_t index) {
    if (block_at(generation, index)->kind == BLOCK_REASONING)
        send_delta(generation, index, "signature_delta", "signature",
                   signature_json(generation, block_at(generation, index)));
    send_event(generation, "content_block_stop", OBJECT("index", WHOLE(index)));
}

static const struct block_hooks hooks = {start_block, grow_block, stop_block};

/* In this API, input_tokens leaves out those that were cached. */
static struct json_object *usage_json(const struct chat_reply *reply) {
    return OBJECT("input_tokens", WHOLE(reply->prompt_tokens - reply->cached_tokens), "cache_creation_input_tokens",
                  WHOLE(0), "cache_read_input_tokens", WHOLE(reply->cached_tokens), "output_tokens",
                  WHOLE(reply->completion_tokens), "output_tokens_details",
                  OBJECT("thinking_tokens", WHOLE(reply->reasoning_tokens)));
}

static struct json_object *envelope(const struct generation *generation, const struct chat_reply *reply) {
    struct json_object *content = EMPTY_LIST;
    for (size_t i = 0; i < generation->blocks.count; i++) json_push(content, block_json(generation, i, true));
    return OBJECT("id", generation_id(generation, "msg_", -1), "type", json_string("message"), "role",
                  json_string("assistant"), "model", SHARED(generation->model), "content", content, "stop_reason",
                  NOTHING, "stop_sequence", NOTHING, "usage", usage_json(reply));
}

/* What was cached is known only at the end, and message_delta's usage then replaces this one. */
static void open_message(struct generation *generation) {
    const struct chat_reply start = {.prompt_tokens = (uint32_t)chat_prompt_tokens(generation->reply->turn)};
    send_event(generation, "message_start", OBJECT("message", envelope(generation, &start)));
}

static void take(struct generation *generation, const struct chat_event *event) {
    blocks_take(generation, event, &hooks);
}

static bool fills_context(const struct generation *generation, const struct chat_reply *reply) {
    const struct kmoe_status *status;
    return reply->finish == CHAT_FINISH_LENGTH &&
           reply->completion_tokens < json_object_get_int64(json_member(generation->order.body, "max_tokens")) &&
           !kmoe_status(generation->exchange->client, &status) &&
           reply->prompt_tokens + reply->completion_tokens >= status->context;
}

static struct json_object *with_stop(struct json_object *object, const struct chat_reply *reply, bool full) {
    static const char *const reasons[] = {[CHAT_FINISH_STOP] = "end_turn",
                                          [CHAT_FINISH_STOP_STRING] = "stop_sequence",
                                          [CHAT_FINISH_LENGTH] = "max_tokens",
                                          [CHAT_FINISH_TOOL_CALLS] = "tool_use"};
    return EXTEND(object, "stop_reason", json_string(full ? "model_context_window_exceeded" : reasons[reply->finish]),
                  "stop_sequence", reply->finish == CHAT_FINISH_STOP_STRING ? json_span(reply->stop_string) : NOTHING);
}

static void close_message(struct generation *generation, const struct chat_reply *reply) {
    bool full = fills_context(generation, reply);
    if (generation->blocks.count || json_object_get_int64(json_member(generation->order.body, "max_tokens")))
        blocks_end(generation, &hooks);
    send_event(generation, "message_delta",
               OBJECT("delta", with_stop(json_object_new_object(), reply, full), "usage", usage_json(reply)));
    send_event(generation, "message_stop", json_object_new_object());
    if (!generation->order.stream)
        exchange_answer(generation->exchange, 200, with_stop(envelope(generation, reply), reply, full));
}

static void ping(struct generation *generation) {
    send_event(generation, "ping", json_object_new_object());
}

static void fail_stream(struct generation *generation) {
    send_event(generation, "error", fault_json(&generation->exchange->fault, FORM_ANTHROPIC));
}

const struct reply_writer messages_writer = {open_message, take, close_message, NULL, ping, fail_stream};
