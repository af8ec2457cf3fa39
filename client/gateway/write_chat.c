/* Writes the replies of /v1/chat/completions and /v1/completions, whole or as chunks. */
#include <math.h>

#include "client/gateway/custom_tool.h"
#include "client/gateway/generation.h"
#include "client/lib/message_json.h"

static struct json_object *usage_json(const struct token_usage *tally) {
    return OBJECT("prompt_tokens", WHOLE(tally->prompt_tokens), "completion_tokens", WHOLE(tally->completion_tokens),
                  "total_tokens", WHOLE(tally->prompt_tokens + tally->completion_tokens), "prompt_tokens_details",
                  OBJECT("cached_tokens", WHOLE(tally->cached_tokens)), "completion_tokens_details",
                  OBJECT("reasoning_tokens", WHOLE(tally->reasoning_tokens)));
}

static struct json_object *rate_json(double tokens, double seconds) {
    return real_json(seconds > 0 && tokens > 0 ? tokens / seconds : 0);
}

/* llama.cpp's. The first token of a reply comes out of prefill, so the rate of decoding leaves it out. */
struct json_object *timings_json(const struct generation *generation) {
    const struct token_usage *tally = &generation->exchange->tally;
    uint64_t computed = tally->prompt_tokens - tally->cached_tokens;
    double decoded = (double)tally->completion_tokens - order_reply_count(&generation->order);
    return OBJECT("cache_n", WHOLE(tally->cached_tokens), "prompt_n", WHOLE(computed), "prompt_ms",
                  real_json(tally->prefill_seconds * 1e3), "prompt_per_second",
                  rate_json((double)computed, tally->prefill_seconds), "predicted_n", WHOLE(tally->completion_tokens),
                  "predicted_ms", real_json(tally->decode_seconds * 1e3), "predicted_per_second",
                  rate_json(decoded, tally->decode_seconds));
}

static struct json_object *envelope(const struct generation *generation, struct json_object *choices) {
    const struct order *order = &generation->order;
    const char *object = order->prompts  ? "text_completion"
                         : order->stream ? "chat.completion.chunk"
                                         : "chat.completion";
    return OBJECT("id", generation_id(generation, order->prompts ? "cmpl-" : "chatcmpl-", -1), "object",
                  json_string(object), "created", WHOLE(generation->created), "model", SHARED(generation->model),
                  "choices", choices);
}

static const char *finish_reason(const struct chat_reply *reply) {
    return reply->finish == CHAT_FINISH_LENGTH       ? "length"
           : reply->finish == CHAT_FINISH_TOOL_CALLS ? "tool_calls"
                                                     : "stop";
}

/* Adds a choice that has `value` under `name`, and the log-probabilities that have gathered. `ended` is NULL until the
 * reply's last one. */
static void add_choice(struct generation *generation, const char *name, struct json_object *value,
                       const struct chat_reply *ended) {
    const struct order *order = &generation->order;
    struct json_object *choice =
        OBJECT("index", WHOLE(generation->reply->index), name, value, "logprobs", generation->reply->logprobs,
               "finish_reason", ended ? json_string(finish_reason(ended)) : NOTHING);
    generation->reply->logprobs = NULL;
    if (!order->stream) {
        json_object_array_put_idx(generation->choices, (size_t)generation->reply->index, choice);
        return;
    }
    struct json_object *chunk = envelope(generation, LIST_OF(choice));
    if (order->stream_usage)
        EXTEND(chunk, "usage", NOTHING);
    else if (ended && !generation->unfinished)
        EXTEND(chunk, "timings", timings_json(generation));
    exchange_send_event(generation->exchange, NULL, chunk);
    generation_sent(generation);
}

static void finish(struct generation *generation) {
    struct daemon_exchange *exchange = generation->exchange;
    struct json_object *last = EXTEND(envelope(generation, SHARED(generation->choices)), "usage",
                                      usage_json(&exchange->tally), "timings", timings_json(generation));
    if (!generation->order.stream) {
        exchange_answer(exchange, 200, last);
        return;
    }
    if (generation->order.stream_usage)
        exchange_send_event(exchange, NULL, last);
    else
        json_object_put(last);
    exchange_send(exchange, span_of("data: [DONE]\n\n"));
}

/* No [DONE] follows, so that a reader that overlooks the error does not take the reply for complete. */
void generation_send_error(struct generation *generation) {
    exchange_send_event(generation->exchange, NULL, fault_json(&generation->exchange->fault, FORM_OPENAI));
}

/* Chat */

static struct json_object *chat_logprobs(struct generation *generation) {
    if (!generation->reply->logprobs) generation->reply->logprobs = OBJECT("content", EMPTY_LIST, "refusal", NOTHING);
    return json_member(generation->reply->logprobs, "content");
}

static bool is_custom(const struct generation *generation, const char *name) {
    return json_member(generation->order.custom_names, name);
}

static struct json_object *call_json(const struct generation *generation, const char *id, const char *name,
                                     struct span arguments) {
    if (is_custom(generation, name))
        return OBJECT("id", json_string(id), "type", json_string("custom"), "custom",
                      OBJECT("name", json_string(name), "input", custom_tool_input(arguments)));
    return OBJECT("id", json_string(id), "type", json_string("function"), "function",
                  OBJECT("name", json_string(name), "arguments", json_span(arguments)));
}

static void open_chat(struct generation *generation) {
    if (generation->order.stream)
        add_choice(generation, "delta", OBJECT("role", json_string("assistant"), "content", json_string("")), NULL);
    else if (generation->order.logprobs)
        chat_logprobs(generation);
}

static struct json_object *delta_json(const struct generation *generation, const struct chat_event *event) {
    if (event->kind == CHAT_REASONING) return OBJECT("reasoning_content", json_span(event->text));
    if (event->kind == CHAT_CONTENT) return OBJECT("content", json_span(event->text));
    struct json_object *call = event->kind == CHAT_TOOL_CALL
                                   ? call_json(generation, event->call_id, event->call_name, span_of(""))
                                   : OBJECT("function", OBJECT("arguments", json_span(event->text)));
    return OBJECT("tool_calls", LIST_OF(EXTEND(call, "index", WHOLE(event->call))));
}

static void take_chat(struct generation *generation, const struct chat_event *event) {
    if (event->kind == CHAT_TOOL_CALL) generation->reply->in_custom_call = is_custom(generation, event->call_name);
    if (event->kind == CHAT_ARGUMENTS && generation->reply->in_custom_call) return;
    if (event->kind == CHAT_LOGPROB)
        json_push(chat_logprobs(generation), token_logprobs_json(generation, event));
    else if (generation->order.stream)
        add_choice(generation, "delta", delta_json(generation, event), NULL);
}

static struct json_object *assistant_json(const struct generation *generation, const struct chat_reply *reply) {
    struct json_object *content = reply->call_count && !reply->content.length ? NULL : json_span(reply->content);
    struct json_object *message = OBJECT("role", json_string("assistant"), "content", content, "refusal", NOTHING);
    if (reply->reasoning.length) EXTEND(message, "reasoning_content", json_span(reply->reasoning));
    if (reply->call_count) EXTEND(message, "tool_calls", EMPTY_LIST);
    for (const struct chat_call *call = reply->calls; call != NULL && call < reply->calls + reply->call_count; call++)
        json_push(json_member(message, "tool_calls"), call_json(generation, call->id, call->name, call->arguments));
    return message;
}

/* A custom tool's input is known only once its arguments are whole. */
static void send_custom_inputs(struct generation *generation, const struct chat_reply *reply) {
    for (size_t i = 0; i < reply->call_count; i++) {
        if (!is_custom(generation, reply->calls[i].name)) continue;
        struct json_object *call =
            OBJECT("index", WHOLE(i), "custom", OBJECT("input", custom_tool_input(reply->calls[i].arguments)));
        add_choice(generation, "delta", OBJECT("tool_calls", LIST_OF(call)), NULL);
    }
}

static void close_chat(struct generation *generation, const struct chat_reply *reply) {
    if (generation->order.stream) send_custom_inputs(generation, reply);
    if (generation->order.stream)
        add_choice(generation, "delta", json_object_new_object(), reply);
    else
        add_choice(generation, "message", assistant_json(generation, reply), reply);
}

const struct reply_writer chat_writer = {
    open_chat, take_chat, close_chat, finish, generation_send_comment, generation_send_error};

/* Completions */

static struct json_object *completion_logprobs(struct generation *generation, const char *list) {
    if (!generation->reply->logprobs)
        generation->reply->logprobs = OBJECT("tokens", EMPTY_LIST, "token_logprobs", EMPTY_LIST, "top_logprobs",
                                             EMPTY_LIST, "text_offset", EMPTY_LIST);
    return json_member(generation->reply->logprobs, list);
}

static size_t characters_in(struct span text) {
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++) count += ((uint8_t)text.bytes[i] & 0xc0) != 0x80;
    return count;
}

static struct span prompt_text(const struct generation *generation) {
    struct json_object *prompt = json_object_array_get_idx(
        generation->order.prompts, (size_t)(generation->reply->index / generation->order.choices));
    return json_object_is_type(prompt, json_type_string) ? json_text(prompt)
                                                         : chat_prompt_text(generation->reply->turn);
}

static void open_completion(struct generation *generation) {
    const struct order *order = &generation->order;
    generation->reply->characters = order->echo ? 0 : characters_in(prompt_text(generation));
    if (order->echo) generation_keep_text(generation, prompt_text(generation));
    if (generation->exchange->fault.status) return;
    if (order->stream && order->echo)
        add_choice(generation, "text", json_span(prompt_text(generation)), NULL);
    else if (!order->stream && order->logprobs)
        completion_logprobs(generation, "tokens");
}

/* The alternatives by their text, and the token itself among them. Of two with one text, the likelier stays. */
static struct json_object *alternatives_json(struct generation *generation, const struct chat_event *event) {
    struct json_object *top = json_object_new_object();
    for (size_t i = 0; i <= event->top_count; i++) {
        const struct chat_token *token = i < event->top_count ? &event->top[i] : &event->token;
        if (!json_member(top, token->text)) EXTEND(top, token->text, logprob_json(token->logprob));
    }
    return generation_freeze(generation, top);
}

static void take_completion(struct generation *generation, const struct chat_event *event) {
    if (event->kind == CHAT_CONTENT && generation->order.stream)
        add_choice(generation, "text", json_span(event->text), NULL);
    if (event->kind != CHAT_LOGPROB) return;
    bool known = !isnan(event->token.logprob); /* nothing predicts a prompt's first token */
    json_push(completion_logprobs(generation, "tokens"), json_string(event->token.text));
    json_push(completion_logprobs(generation, "token_logprobs"), known ? logprob_json(event->token.logprob) : NULL);
    json_push(completion_logprobs(generation, "top_logprobs"), known ? alternatives_json(generation, event) : NULL);
    json_push(completion_logprobs(generation, "text_offset"), WHOLE(generation->reply->characters));
    generation->reply->characters += characters_in(event->token.bytes);
}

static void close_completion(struct generation *generation, const struct chat_reply *reply) {
    const struct order *order = &generation->order;
    struct fault *fault = &generation->exchange->fault;
    struct error error;
    struct span start = order->echo ? prompt_text(generation) : span_of("");
    struct array text = {0};
    if (fault->status) return;
    if (order->stream || (array_append(&text, start.bytes, start.length, 1, &error) &&
                          array_append(&text, reply->content.bytes, reply->content.length, 1, &error)))
        add_choice(generation, "text", json_span(span_of_array(&text)), reply);
    else if (!fault->status)
        (void)refuse_memory(fault);
    array_free(&text);
}

const struct reply_writer completions_writer = {open_completion, take_completion,         close_completion,
                                                finish,          generation_send_comment, generation_send_error};
