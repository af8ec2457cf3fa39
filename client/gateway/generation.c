/* Runs an order's prompts and choices, and hands what comes to the writer of its API. */
#include "client/gateway/generation.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <sys/random.h>

#include "client/lib/connection.h"
#include "client/lib/message_json.h"
#include "proto/support/clock.h"

/* Under the second at which chat_run's events come, so that each of those brings a keep-alive. */
#define KEEP_ALIVE_SECONDS 0.8

enum {
    ANSWER_COPIES = 4,  /* in the tree, in json-c's buffer, which grows by doubling, and in the answer or the event */
    TOKEN_BYTES = 128,  /* those around a token's log-probabilities */
    ESCAPE_BYTES = 6,   /* of a control character in JSON */
    PACKED_ID_BYTES = 5 /* of a token in the request to the daemon */
};

void generation_keep(struct generation *generation, size_t bytes) {
    if (memory_take(ANSWER_COPIES * bytes)) generation->unsent_bytes += ANSWER_COPIES * bytes;
}

void generation_keep_text(struct generation *generation, struct span text) {
    size_t bytes = 0;
    for (size_t i = 0; i < text.length; i++)
        bytes += (uint8_t)text.bytes[i] < ' ' ? ESCAPE_BYTES : 1 + (text.bytes[i] == '"' || text.bytes[i] == '\\');
    generation_keep(generation, bytes);
}

struct json_object *generation_freeze(struct generation *generation, struct json_object *value) {
    size_t bytes;
    value = json_frozen(value, &bytes);
    generation_keep(generation, TOKEN_BYTES + bytes);
    return value;
}

void generation_sent(struct generation *generation) {
    memory_give(generation->unsent_bytes);
    generation->unsent_bytes = 0;
}

struct json_object *generation_id(const struct generation *generation, const char *prefix, int number) {
    char id[64];
    snprintf(id, sizeof id, number < 0 ? "%s%s" : "%s%s%04x", prefix, generation->id, number);
    return json_string(id);
}

void generation_send_comment(struct generation *generation) {
    exchange_send(generation->exchange, span_of(": keep-alive\n\n"));
}

/* JSON has no infinity, and OpenAI writes this number in its place. */
struct json_object *logprob_json(float logprob) {
    return real_json(fmaxf(logprob, -9999));
}

static struct json_object *token_json(const struct chat_token *token) {
    struct json_object *bytes = EMPTY_LIST;
    for (size_t i = 0; i < token->bytes.length; i++) json_push(bytes, WHOLE((uint8_t)token->bytes.bytes[i]));
    return OBJECT("token", json_string(token->text), "logprob", logprob_json(token->logprob), "bytes", bytes);
}

struct json_object *token_logprobs_json(struct generation *generation, const struct chat_event *event) {
    struct json_object *top = EMPTY_LIST;
    for (size_t i = 0; i < event->top_count; i++) json_push(top, token_json(&event->top[i]));
    return generation_freeze(generation, EXTEND(token_json(&event->token), "top_logprobs", top));
}

static void open_reply(struct generation *generation) {
    if (generation->opened) return;
    generation->opened = true;
    generation_keep(generation, ITEM_BYTES);
    generation->writer->open(generation);
}

static bool on_event(void *context, const struct chat_event *event) {
    struct generation *generation = context;
    struct exchange *exchange = generation->exchange;
    open_reply(generation);
    if (event->kind != CHAT_WAITING) {
        if (!exchange->first_token) exchange->first_token = clock_seconds();
        if (event->kind == CHAT_CALL) generation_keep(generation, ITEM_BYTES);
        generation_keep_text(generation, event->text);
        generation->writer->take(generation, event);
    }
    if (generation->order.stream && clock_seconds() - exchange->last_sent > KEEP_ALIVE_SECONDS)
        generation->writer->keep_alive(generation);
    return !exchange->reader_left && !exchange->fault.status;
}

/* Agents know these two wordings, and shorten their history when they meet them. */
static void explain_length(struct generation *generation) {
    struct exchange *exchange = generation->exchange;
    const struct kmoe_status *status;
    size_t tokens = chat_prompt_tokens(generation->turn);
    if (kmoe_status(exchange->client, &status) || !status->context) return;
    if (exchange->admission.form == FORM_ANTHROPIC)
        error_prefix(&exchange->fault.error, "prompt is too long: %zu tokens > %u maximum", tokens, status->context);
    else
        error_prefix(&exchange->fault.error, "this model's maximum context length is %u tokens", status->context);
}

static bool explain(struct generation *generation, struct chat_failure *failure) {
    struct fault *fault = &generation->exchange->fault;
    if (fault->status) return false; /* the writer's own, or a refusal of memory */
    bool too_long = failure->result == KMOE_CONTEXT_EXCEEDED;
    if (too_long)
        snprintf(failure->parameter, sizeof failure->parameter, generation->order.prompts ? "prompt" : "messages");
    order_explain(&generation->order, failure, fault);
    if (too_long && generation->turn) explain_length(generation);
    return false;
}

/* A prompt counts once, however many replies it gets. */
static void add_up(struct tally *tally, const struct chat_reply *reply, int choice) {
    if (!choice) {
        tally->prompt_tokens += reply->prompt_tokens;
        tally->cached_tokens += reply->cached_tokens;
        tally->prefill_seconds += reply->prefill_seconds;
    }
    tally->completion_tokens += reply->completion_tokens;
    tally->reasoning_tokens += reply->reasoning_tokens;
    tally->decode_seconds += reply->decode_seconds;
}

static bool run_choice(struct generation *generation, int choice) {
    struct exchange *exchange = generation->exchange;
    const struct chat_reply bare = {.content = span_of(""),
                                    .finish = CHAT_FINISH_LENGTH,
                                    .prompt_tokens = (uint32_t)chat_prompt_tokens(generation->turn)};
    const struct chat_reply *reply = generation->order.echo_only ? &bare : NULL;
    struct chat_failure failure = {0};
    generation->opened = false;
    if (generation->order.echo && generation->order.logprobs &&
        !chat_score_prompt(generation->turn, exchange->client, on_event, generation, &failure))
        return explain(generation, &failure);
    bool ok = reply || chat_run(generation->turn, exchange->client, choice, on_event, generation, &reply, &failure);
    if (reply) add_up(&exchange->tally, reply, choice);
    if (!ok || !reply) return explain(generation, &failure);
    open_reply(generation);
    generation->writer->close(generation, reply);
    generation->index++;
    exchange_settle(exchange);
    return !exchange->fault.status;
}

static bool prepare(struct generation *generation, size_t prompt) {
    struct order *order = &generation->order;
    if (order->prompts) EXTEND(order->request, "prompt", SHARED(json_object_array_get_idx(order->prompts, prompt)));
    struct chat_failure failure = {0};
    chat_turn_free(generation->turn);
    generation->turn = chat_prepare(generation->exchange->gateway->chat, generation->exchange->client, order->request,
                                    order->prompts ? CHAT_PROMPT : CHAT_MESSAGES, &failure);
    if (!generation->turn || generation->exchange->fault.status) return explain(generation, &failure);
    if (!generation->model) generation->model = json_string(chat_model_name(generation->turn));
    return true;
}

static bool generate(struct generation *generation) {
    struct exchange *exchange = generation->exchange;
    size_t prompts = generation->order.prompts ? json_count(generation->order.prompts) : 1;
    for (size_t prompt = 0; prompt < prompts; prompt++) {
        if (!prepare(generation, prompt)) return false;
        if (!prompt && !api_is_converted(exchange->admission.route->api)) memory_give(exchange->copy_bytes);
        if (!memory_take(PACKED_ID_BYTES * chat_prompt_tokens(generation->turn))) return false;
        exchange_settle(exchange);
        for (int choice = 0; choice < generation->order.choices; choice++)
            if (!run_choice(generation, choice)) return false;
    }
    if (generation->writer->finish) generation->writer->finish(generation);
    return true;
}

static bool count(struct generation *generation) {
    if (!prepare(generation, 0)) return false;
    struct json_object *answer = OBJECT("input_tokens", WHOLE(chat_prompt_tokens(generation->turn)));
    if (generation->writer == &responses_writer) EXTEND(answer, "object", json_string("response.input_tokens"));
    exchange_answer(generation->exchange, 200, answer);
    return true;
}

/* A salt is the digest of the gateway's own, the key and the request's, so no choice of the last reaches another key's
 * prefixes. With neither key nor salt, the request shares prefixes with the daemon's other clients. */
static void set_tenant(struct exchange *exchange, struct span cache_salt) {
    struct request_settings *settings = &exchange->client->settings;
    const struct identity *identity = &exchange->admission.identity;
    const struct span parts[] = {{(const char *)identity->digest.bytes, DIGEST_BYTES},
                                 {(const char *)settings->salt, settings->salt_size},
                                 cache_salt};
    if (identity->key) memcpy(settings->tenant, digest_of(parts, 1).bytes, settings->tenant_size = DIGEST_BYTES);
    if (identity->key || cache_salt.length) kmoe_set_salt(exchange->client, digest_of(parts, 3).bytes, DIGEST_BYTES);
}

static bool read_order(struct generation *generation, enum api api, bool counting) {
    struct exchange *exchange = generation->exchange;
    struct fault fault = {0};
    bool ok = memory_take(exchange->copy_bytes) &&
              order_read(&generation->order, api, counting, span_of_array(&exchange->body), &fault) &&
              order_apply_defaults(&generation->order, api, exchange->gateway->defaults, &fault);
    exchange_drop_body(exchange);
    if (!exchange->fault.status) exchange->fault = fault; /* a refusal of memory is the cause of any other */
    if (ok) set_tenant(exchange, generation->order.cache_salt);
    return ok;
}

void generation_answer(struct exchange *exchange) {
    static const struct writer *const writers[] = {[API_CHAT] = &chat_writer,
                                                   [API_COMPLETIONS] = &completions_writer,
                                                   [API_RESPONSES] = &responses_writer,
                                                   [API_MESSAGES] = &messages_writer};
    enum api api = exchange->admission.route->api;
    bool counting = exchange->admission.action == ACTION_COUNT;
    struct generation generation = {exchange, writers[api], .created = time(NULL), .choices = EMPTY_LIST};
    uint32_t noise[3] = {0};
    (void)!getrandom(noise, sizeof noise, 0);
    snprintf(generation.id, sizeof generation.id, "%08" PRIx32 "%08" PRIx32 "%08" PRIx32, noise[0], noise[1], noise[2]);

    bool ok = read_order(&generation, api, counting) && (counting ? count(&generation) : generate(&generation));
    if (!ok && exchange->streamed) generation.writer->break_off(&generation);

    blocks_free(&generation);
    json_object_put(generation.model);
    json_object_put(generation.choices);
    json_object_put(generation.logprobs);
    chat_turn_free(generation.turn);
    order_free(&generation.order);
}
