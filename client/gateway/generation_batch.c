/* Runs an order's prompts and choices in batches, and hands what comes to the writer of its API. */
#include <stdio.h>
#include <sys/param.h>

#include "client/gateway/generation.h"
#include "proto/support/clock.h"

/* Under the second at which chat_run's events come, so that each of those brings a keep-alive. */
#define KEEP_ALIVE_SECONDS 0.8

enum {
    PACKED_ID_BYTES = 5, /* of a token in the request to the daemon */
    /* A batch takes no more replies once it counts this share of the memory that one request may have. */
    BATCH_MEMORY_SHARES = 16,
    MAX_BATCH_TOKENS = 1 << 23, /* half of what the daemon takes on a connection */
    REPLY_BYTES = 64 * 1024,    /* about, for a parser, a grammar's matcher and its mask */
};

struct reply_batch {
    struct chat_job *jobs;       /* [MAX_BATCH_JOBS at most] */
    struct reply_state *replies; /* beside them */
    size_t count, tokens, longest_prompt;
};

static struct generation *open_reply(struct reply_state *reply) {
    struct generation *generation = reply->generation;
    generation->reply = reply;
    if (reply->opened) return generation;
    reply->opened = generation->opened = true;
    generation_keep(generation, ITEM_BYTES);
    generation->writer->open(generation);
    return generation;
}

static bool on_event(void *context, const struct chat_event *event) {
    struct generation *generation = ((struct reply_state *)context)->generation;
    struct daemon_exchange *exchange = generation->exchange;
    if (event->restarting && !generation->opened) return generation_keep_waiting(generation);
    open_reply(context);
    if (event->kind != CHAT_WAITING && !(event->kind == CHAT_REASONING && generation->order.hides_reasoning)) {
        if (!exchange->first_token) exchange->first_token = clock_seconds();
        if (event->kind == CHAT_TOOL_CALL) generation_keep(generation, ITEM_BYTES);
        generation_keep_text(generation, event->text);
        generation->writer->take(generation, event);
    }
    if (generation->order.stream && clock_seconds() - exchange->last_sent > KEEP_ALIVE_SECONDS)
        generation->writer->keep_alive(generation);
    return !exchange->reader_left && !exchange->fault.status;
}

/* Agents know these two wordings, and shorten their history when they meet them. */
static void explain_length(struct generation *generation, size_t tokens) {
    struct daemon_exchange *exchange = generation->exchange;
    const struct kmoe_status *status;
    if (kmoe_status(exchange->client, &status) || !status->context) return;
    generation->overflow_tokens = tokens;
    if (exchange->admission.form == FORM_ANTHROPIC)
        error_prefix(&exchange->fault.error, "prompt is too long: %zu tokens > %u maximum", tokens, status->context);
    else
        error_prefix(&exchange->fault.error, "this model's maximum context length is %u tokens", status->context);
}

/* `tokens` is the length of the longest prompt, or 0 if that is not known. */
static bool explain(struct generation *generation, struct chat_failure *failure, size_t tokens) {
    struct fault *fault = &generation->exchange->fault;
    if (fault->status) return false; /* the writer's own, or a refusal of memory */
    bool too_long = failure->result == KMOE_CONTEXT_EXCEEDED;
    if (too_long)
        snprintf(failure->parameter, sizeof failure->parameter, generation->order.prompts ? "prompt" : "messages");
    order_explain(&generation->order, failure, fault);
    if (too_long && tokens) explain_length(generation, tokens);
    if (too_long && !tokens) error_prefix(&fault->error, "prompt is too long");
    return false;
}

/* A prompt counts once, however many replies it gets. The replies of a batch run side by side, so their times overlap.
 */
static void add_up(struct reply_state *state, const struct chat_reply *reply) {
    struct generation *generation = state->generation;
    struct token_usage *tally = &generation->exchange->tally;
    if (state->counted) return;
    state->counted = true;
    if (!(state->index % generation->order.choices)) {
        tally->prompt_tokens += reply->prompt_tokens;
        tally->cached_tokens += reply->cached_tokens;
    }
    tally->completion_tokens += reply->completion_tokens;
    tally->reasoning_tokens += reply->reasoning_tokens;
    tally->prefill_seconds =
        MAX(tally->prefill_seconds, generation->before_batch.prefill_seconds + reply->prefill_seconds);
    tally->decode_seconds = MAX(tally->decode_seconds, generation->before_batch.decode_seconds + reply->decode_seconds);
}

static bool on_end(void *context, const struct chat_reply *reply) {
    add_up(context, reply);
    struct generation *generation = open_reply(context);
    generation->unfinished--;
    struct chat_reply shown = *reply;
    if (generation->order.hides_reasoning) shown.reasoning = span_of("");
    generation->writer->close(generation, &shown);
    exchange_settle(generation->exchange);
    return !generation->exchange->fault.status;
}

struct chat_turn *generation_prepare(struct generation *generation, size_t prompt) {
    struct order *order = &generation->order;
    if (order->prompts) EXTEND(order->request, "prompt", SHARED(json_object_array_get_idx(order->prompts, prompt)));
    struct chat_failure failure = {0};
    enum chat_input input = order->prompts ? CHAT_PROMPT : order->counting ? CHAT_DRY_RUN : CHAT_MESSAGES;
    struct chat_turn *turn = chat_prepare(generation->exchange->gateway->chat, generation->exchange->client,
                                          order->request, input, &failure);
    if (!turn || generation->exchange->fault.status) {
        explain(generation, &failure, 0);
        chat_turn_free(turn);
        return NULL;
    }
    if (!generation->model) generation->model = json_string(chat_model_name(turn));
    return turn;
}

/* Takes the replies from `first` on, as many as memory allows and at least one. Those of one prompt share a turn. */
static bool fill_batch(struct generation *generation, struct reply_batch *batch, int first, size_t room) {
    struct daemon_exchange *exchange = generation->exchange;
    int choices = generation->order.choices;
    size_t allowance = (size_t)claim_ceiling(&exchange->claim, RESOURCE_WORK_BYTES) / BATCH_MEMORY_SHARES;
    size_t limit = SIZE_MAX;
    struct chat_turn *turn = NULL;
    for (int index = first; batch->count < room && batch->tokens < MAX_BATCH_TOKENS &&
                            exchange->memory.used + batch->count * REPLY_BYTES < limit;
         index++) {
        if (!turn || !(index % choices)) turn = generation_prepare(generation, (size_t)(index / choices));
        if (!turn) return false;
        if (!index && !api_is_converted(exchange->admission.route->api)) memory_give(exchange->copy_bytes);
        if (index == first) limit = exchange->memory.used + allowance;
        struct reply_state *reply = &batch->replies[batch->count];
        *reply = (struct reply_state){.generation = generation, .turn = turn, .index = index};
        batch->jobs[batch->count++] = (struct chat_job){.turn = turn, .choice = index % choices, .context = reply};
        size_t tokens = chat_prompt_tokens(turn);
        batch->tokens += tokens;
        batch->longest_prompt = MAX(batch->longest_prompt, tokens);
        if (!memory_take(PACKED_ID_BYTES * tokens)) return false;
    }
    exchange_settle(exchange);
    return true;
}

/* The replies to one prompt, which all start with its scores. */
struct siblings {
    struct reply_state *first, *end;
};

static bool on_scored(void *context, const struct chat_event *event) {
    const struct siblings *siblings = context;
    for (struct reply_state *reply = siblings->first; reply < siblings->end; reply++)
        if (!on_event(reply, event)) return false;
    return true;
}

/* With echo_only, that ends the replies. */
static bool echo_prompts(struct generation *generation, struct reply_batch *batch, struct chat_failure *failure) {
    struct reply_state *end = batch->replies + batch->count;
    for (struct siblings each = {batch->replies, batch->replies}; each.first < end; each.first = each.end) {
        struct chat_turn *turn = each.first->turn;
        while (each.end < end && each.end->turn == turn) each.end++;
        if (generation->order.logprobs &&
            !chat_score_prompt(turn, generation->exchange->client, on_scored, &each, failure))
            return false;
        const struct chat_reply bare = {
            .content = span_of(""), .finish = CHAT_FINISH_LENGTH, .prompt_tokens = (uint32_t)chat_prompt_tokens(turn)};
        for (struct reply_state *reply = each.first; generation->order.echo_only && reply < each.end; reply++)
            if (!on_end(reply, &bare)) return false;
    }
    return true;
}

static bool run_batch(struct generation *generation, struct reply_batch *batch) {
    const struct order *order = &generation->order;
    struct chat_failure failure = {0};
    generation->before_batch = generation->exchange->tally;
    bool ok = (!order->echo || echo_prompts(generation, batch, &failure)) &&
              (order->echo_only ||
               chat_run_batch(batch->jobs, batch->count, generation->exchange->client, on_event, on_end, &failure));
    return ok || explain(generation, &failure, batch->longest_prompt);
}

static void clear_batch(struct reply_batch *batch) {
    for (size_t i = 0; i < batch->count; i++) {
        struct reply_state *reply = &batch->replies[i];
        add_up(reply, &batch->jobs[i].reply);
        chat_job_free(&batch->jobs[i]);
        json_object_put(reply->logprobs);
        if (i + 1 == batch->count || reply[1].turn != reply->turn) chat_turn_free(reply->turn);
    }
    memory_give(PACKED_ID_BYTES * batch->tokens);
    batch->count = batch->tokens = batch->longest_prompt = 0;
}

bool generation_run(struct generation *generation) {
    int total = generation->unfinished = order_reply_count(&generation->order);
    size_t room = MIN((size_t)total, MAX_BATCH_JOBS);
    struct reply_state *no_reply = generation->reply;
    struct reply_batch batch = {.jobs = calloc(room, sizeof *batch.jobs),
                                .replies = calloc(room, sizeof *batch.replies)};
    bool ok = (batch.jobs && batch.replies) || refuse_memory(&generation->exchange->fault);
    while (ok && generation->unfinished) {
        ok =
            fill_batch(generation, &batch, total - generation->unfinished, MIN(room, (size_t)generation->unfinished)) &&
            run_batch(generation, &batch);
        clear_batch(&batch);
        generation->reply = no_reply;
    }
    free(batch.jobs);
    free(batch.replies);
    if (ok && generation->writer->finish) generation->writer->finish(generation);
    return ok;
}
