/* The daemon's requests for one or more replies, all in flight on one connection so that they share its passes. */
#include "client/text/chat/run.h"
#include "proto/support/clock.h"

#define SEED_STEP 0x9e3779b97f4a7c15U

struct chat_batch {
    struct kmoe *client;
    struct chat_run_state *runs;
    size_t count;
    chat_end_listener *on_end;
    struct chat_run_state *current; /* the one that a failure is of */
};

static size_t in_flight(const struct chat_batch *batch) {
    size_t count = 0;
    for (size_t i = 0; i < batch->count; i++) count += batch->runs[i].stream.id != 0;
    return count;
}

static struct chat_run_state *first_suspended(const struct chat_batch *batch) {
    for (size_t i = 0; i < batch->count; i++)
        if (batch->runs[i].suspended) return &batch->runs[i];
    return NULL;
}

static bool is_under_way(const struct chat_batch *batch) {
    return in_flight(batch) || first_suspended(batch);
}

/* If `result` is the loss of the daemon, the run keeps its parser, its grammar and its stream for the next one. */
static bool suspend(struct chat_batch *batch, struct chat_run_state *run, enum kmoe_result result) {
    run->suspended = restart_is_due(batch->client, result);
    if (run->suspended) run->stream.id = 0;
    return run->suspended;
}

/* The daemon's own times come only with the last reply to a request, and hold only if there was no other request. */
static void note_usage(struct chat_run_state *run) {
    struct chat_reply *reply = &run->job->reply;
    const struct kmoe_outcome *outcome = &run->stream.outcome;
    bool first_request = run->requests == 1, timed = first_request && outcome->finish;
    double now = clock_seconds(), first = reply->completion_tokens ? run->first_token : now;
    if (first_request) reply->cached_tokens = outcome->cached_tokens;
    reply->prefill_seconds = timed ? outcome->prefill_seconds : first - run->began;
    reply->decode_seconds = timed ? outcome->decode_seconds : now - first;
}

static enum kmoe_result end_run(struct chat_batch *batch, struct chat_run_state *run, bool cut) {
    if (!run_finish(run, cut)) return KMOE_CANCELLED;
    run_gather(run);
    if (!structured_output_check(run->turn, &run->job->reply, run->error)) return KMOE_FAILED;
    run->cancelled = batch->on_end && !batch->on_end(run->context, &run->job->reply);
    return run->cancelled ? KMOE_CANCELLED : KMOE_OK;
}

/* Making the mask for a request may show that the reply is complete. */
static enum kmoe_result after_sending(struct chat_batch *batch, struct chat_run_state *run, enum kmoe_result result) {
    if (suspend(batch, run, result)) return KMOE_OK;
    if (run->complete && run->stream.resumed) note_usage(run);
    return run->complete ? end_run(batch, run, false) : result;
}

/* Asks for the rest of the reply. After a closed reasoning, the prefix cache has all but its last page. */
static enum kmoe_result ask(struct chat_batch *batch, struct chat_run_state *run) {
    const struct chat_turn *turn = run->turn;
    uint32_t done = run->job->reply.completion_tokens;
    if (turn->options.max_tokens && done >= turn->options.max_tokens) return end_run(batch, run, true);
    if (budget_is_spent(run) && !budget_close_reasoning(run)) return KMOE_FAILED;
    if (done && turn->context && turn->ids.count + run->tokens.count >= turn->context) return end_run(batch, run, true);

    struct kmoe_generate_options *options = &run->options;
    *options = turn->options;
    options->max_tokens -= options->max_tokens ? done : 0;
    options->seed += (uint64_t)run->job->choice * SEED_STEP + done;
    options->ignore_eos = options->ignore_eos && !run->matcher;
    options->stop_count = options->ignore_eos ? 0 : turn->end_ids.count;
    options->stop_ids = turn->end_ids.items;
    options->on_progress = run_on_progress;
    options->guide = run->matcher ? run_fill_mask : NULL;
    options->draft = run_draft;
    run->stream = (struct generate_stream){
        .options = options, .on_token = run_on_token, .context = run, .branch_points = turn->branch_points};
    run->requests++;

    run->continued.count = 0;
    const struct array *ids = run->tokens.count ? &run->continued : &turn->ids;
    bool ok = !run->tokens.count ||
              (array_append(&run->continued, turn->ids.items, turn->ids.count, sizeof(int32_t), run->error) &&
               array_append(&run->continued, run->tokens.items, run->tokens.count, sizeof(int32_t), run->error));
    enum kmoe_result result =
        ok ? generate_start(batch->client, &run->stream, ids->items, ids->count, turn->vocabulary, turn->guided_drafts)
           : KMOE_FAILED;
    return after_sending(batch, run, result);
}

static enum kmoe_result take(struct chat_batch *batch, struct chat_run_state *run, const Kmoe__Reply *reply) {
    enum kmoe_result result = generate_take(batch->client, &run->stream, reply);
    if ((!result && run->stream.id) || suspend(batch, run, result)) return KMOE_OK;
    generate_close(batch->client, &run->stream);
    note_usage(run);
    if (run->cancelled || *run->error->message) return KMOE_CANCELLED;
    if (run->complete) return end_run(batch, run, false);
    if (!result) return end_run(batch, run, run->stream.outcome.finish == KMOE_FINISH_LENGTH);
    if (result == KMOE_CANCELLED && budget_is_spent(run)) return ask(batch, run);
    run->deferred = result == KMOE_BUSY && !run->job->reply.completion_tokens && is_under_way(batch);
    run->requests -= run->deferred;
    return run->deferred ? KMOE_OK : result;
}

/* A run that has ended has left room for one that was deferred. */
static enum kmoe_result ask_deferred(struct chat_batch *batch) {
    for (struct chat_run_state *run = batch->runs; run < batch->runs + batch->count; run++) {
        if (!run->deferred) continue;
        run->deferred = false;
        enum kmoe_result result = ask(batch, batch->current = run);
        if (result || run->stream.id || run->suspended) return result;
    }
    return KMOE_OK;
}

/* A reply that is no run's confirms a mask or a cancel, or is left of a request that was cancelled. */
static enum kmoe_result take_next(struct chat_batch *batch) {
    Kmoe__Reply *reply;
    enum kmoe_result result = connection_receive(batch->client, &reply);
    if (restart_is_due(batch->client, result)) {
        for (struct chat_run_state *run = batch->runs; run < batch->runs + batch->count; run++)
            if (run->stream.id) suspend(batch, run, result);
        return KMOE_OK;
    }
    for (struct chat_run_state *run = batch->runs; !result && run < batch->runs + batch->count; run++) {
        if (!run->stream.id || (reply->id && reply->id != run->stream.id)) continue;
        result = take(batch, batch->current = run, reply);
        if (!result && !run->stream.id && !run->deferred && !run->suspended) result = ask_deferred(batch);
        break;
    }
    kmoe__reply__free_unpacked(reply, NULL);
    return result;
}

/* For when none is in flight: those that a draining daemon still runs are read to their end first. */
static enum kmoe_result resume(struct chat_batch *batch) {
    batch->current = first_suspended(batch);
    enum kmoe_result result = restart_await(batch->client, run_on_restart, batch->current);
    for (struct chat_run_state *run = batch->runs; !result && run < batch->runs + batch->count; run++)
        if (run->suspended)
            result = after_sending(batch, batch->current = run, generate_resume(batch->client, &run->stream));
    return result || is_under_way(batch) ? result : ask_deferred(batch);
}

bool chat_run_batch(struct chat_job *jobs, size_t count, struct kmoe *client, chat_listener *listener,
                    chat_end_listener *on_end, struct chat_failure *failure) {
    struct error error = {""};
    struct chat_run_state *runs = memory_take(count * sizeof *runs) ? calloc(count, sizeof *runs) : NULL;
    if (!runs) return lack_memory(failure);
    struct chat_batch batch = {client, runs, count, on_end, runs};
    for (size_t i = 0; i < count; i++) {
        jobs[i].reply =
            (struct chat_reply){.stop_string = span_of(""), .prompt_tokens = (uint32_t)jobs[i].turn->ids.count};
        runs[i] = (struct chat_run_state){.turn = jobs[i].turn,
                                          .job = &jobs[i],
                                          .listener = listener,
                                          .context = jobs[i].context,
                                          .began = clock_seconds(),
                                          .error = &error};
    }
    enum kmoe_result result = restart_ensure(client);
    for (size_t i = 0; !result && i < count; i++)
        result = run_open(batch.current = &runs[i]) ? ask(&batch, &runs[i]) : KMOE_FAILED;
    while (!result && is_under_way(&batch)) result = in_flight(&batch) ? take_next(&batch) : resume(&batch);
    if (result) run_explain(batch.current, client, result, failure);
    for (struct chat_run_state *run = runs; run < runs + count; run++) {
        if (run->stream.id || run->suspended) note_usage(run);
        generate_close(client, &run->stream);
        run_gather(run);
        run_close(run);
    }
    connection_flush(client);
    free(runs);
    memory_give(count * sizeof *runs);
    return !result;
}

bool chat_run(struct chat_turn *turn, struct kmoe *client, int choice, chat_listener *listener, void *context,
              const struct chat_reply **reply, struct chat_failure *failure) {
    chat_job_free(&turn->job);
    turn->job = (struct chat_job){.turn = turn, .choice = choice, .context = context};
    *reply = &turn->job.reply;
    return chat_run_batch(&turn->job, 1, client, listener, NULL, failure);
}
