/* Answers a request for the model: reads its order, and gives the writers of the APIs what they share. */
#include "client/gateway/generation.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <sys/random.h>

#include "client/lib/connection.h"
#include "client/lib/message_json.h"
#include "proto/support/clock.h"

/* A stream waits so long for a daemon without headers, so that after a short restart a refusal has its own status. */
#define HEADER_PATIENCE_SECONDS 3.0

enum {
    ANSWER_COPIES = 4, /* in the tree, in json-c's buffer, which grows by doubling, and in the answer or the event */
    TOKEN_BYTES = 128, /* those around a token's log-probabilities */
    ESCAPE_BYTES = 6,  /* of a control character in JSON */
};

void generation_keep(struct generation *generation, size_t bytes) {
    if (memory_take(ANSWER_COPIES * bytes)) generation->reply->unsent_bytes += ANSWER_COPIES * bytes;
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
    memory_give(generation->reply->unsent_bytes);
    generation->reply->unsent_bytes = 0;
}

struct json_object *generation_id(const struct generation *generation, const char *prefix, int number) {
    char id[64];
    snprintf(id, sizeof id, number < 0 ? "%s%s" : "%s%s%04x", prefix, generation->id, number);
    return json_string(id);
}

void generation_send_comment(struct generation *generation) {
    exchange_send(generation->exchange, span_of(": keep-alive\n\n"));
}

bool generation_keep_waiting(void *context) {
    struct generation *generation = context;
    bool due = generation->exchange->streamed || clock_seconds() - generation->began >= HEADER_PATIENCE_SECONDS;
    if (generation->order.stream && due) generation_send_comment(generation);
    return !generation->exchange->reader_left;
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

static bool describe_prompt(struct generation *generation) {
    struct chat_turn *turn = generation_prepare(generation, 0);
    if (!turn) return false;
    bool as_text = generation->exchange->admission.action == ACTION_TEMPLATE;
    if (as_text) generation_keep_text(generation, chat_prompt_text(turn));
    if (generation->exchange->fault.status) return chat_turn_free(turn), false;
    struct json_object *answer = as_text ? OBJECT("prompt", json_span(chat_prompt_text(turn)))
                                         : OBJECT("input_tokens", WHOLE(chat_prompt_tokens(turn)));
    chat_turn_free(turn);
    if (generation->writer == &responses_writer) EXTEND(answer, "object", json_string("response.input_tokens"));
    exchange_answer(generation->exchange, 200, answer);
    return true;
}

/* A salt is the digest of the gateway's own, the key and the request's, so no choice of the last reaches another key's
 * prefixes. With neither key nor salt, the request shares prefixes with the daemon's other clients. */
static void set_tenant(struct daemon_exchange *exchange, struct span cache_salt) {
    struct request_settings *settings = &exchange->client->settings;
    const struct client_identity *identity = &exchange->admission.identity;
    const struct span parts[] = {{(const char *)identity->digest.bytes, DIGEST_BYTES},
                                 {(const char *)settings->salt, settings->salt_size},
                                 cache_salt};
    if (identity->key) memcpy(settings->tenant, digest_of(parts, 1).bytes, settings->tenant_size = DIGEST_BYTES);
    if (identity->key || cache_salt.length) kmoe_set_salt(exchange->client, digest_of(parts, 3).bytes, DIGEST_BYTES);
}

static bool read_order(struct generation *generation, enum api api, bool counting) {
    struct daemon_exchange *exchange = generation->exchange;
    struct fault fault = {0};
    bool ok = memory_take(exchange->copy_bytes) &&
              order_read(&generation->order, api, counting, span_of_array(&exchange->body), &fault) &&
              order_apply_defaults(&generation->order, api, exchange->gateway->defaults, &fault);
    exchange_drop_body(exchange);
    if (!exchange->fault.status) exchange->fault = fault; /* a refusal of memory is the cause of any other */
    /* No other request has the generation's id for a salt. */
    if (ok) set_tenant(exchange, generation->order.uncached ? span_of(generation->id) : generation->order.cache_salt);
    return ok;
}

void generation_answer(struct daemon_exchange *exchange) {
    static const struct reply_writer *const writers[] = {[API_CHAT] = &chat_writer,
                                                         [API_COMPLETIONS] = &completions_writer,
                                                         [API_RESPONSES] = &responses_writer,
                                                         [API_MESSAGES] = &messages_writer,
                                                         [API_INFILL] = &infill_writer};
    enum api api = exchange->admission.route->api;
    bool counting = exchange->admission.action != ACTION_GENERATE;
    struct reply_state no_reply = {0};
    struct generation generation = {exchange,
                                    writers[api],
                                    .reply = &no_reply,
                                    .created = time(NULL),
                                    .began = clock_seconds(),
                                    .choices = EMPTY_LIST};
    uint32_t noise[3] = {0};
    (void)!getrandom(noise, sizeof noise, 0);
    snprintf(generation.id, sizeof generation.id, "%08" PRIx32 "%08" PRIx32 "%08" PRIx32, noise[0], noise[1], noise[2]);
    struct restart_state *restart = &exchange->client->restart;
    if (!counting) restart->on_wait = generation_keep_waiting, restart->wait_context = &generation;

    bool ok = read_order(&generation, api, counting) &&
              (counting ? describe_prompt(&generation) : generation_run(&generation));
    if (!ok && !generation.opened && api == API_RESPONSES) ok = responses_ask_to_compact(&generation);
    if (!ok && exchange->streamed) generation.writer->break_off(&generation);

    restart->on_wait = NULL, restart->wait_context = NULL;
    blocks_free(&generation);
    json_object_put(generation.model);
    json_object_put(generation.choices);
    order_free(&generation.order);
}
