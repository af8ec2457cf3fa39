/* Schedules a long pass, runs its layers, and reports its chunks. */
#include <math.h>

#include "daemon/engine/kv_cache/window_ring.h"
#include "daemon/engine/state.h"
#include "proto/support/clock.h"

/* A prompt that is longer than a chunk passes a long pass only if that is so many times as long. */
enum { LONGER_PARTS = 4 };
/* Beside replies, any that needs more than one batch does so only if the long pass takes so many times its time. */
enum { SLOWER_PARTS = 8 };

/* In equal passes, so that each has as much attention as it can to hide its copies behind. A long pass uses its window
 * pages again, all but its last chunk's, so it ends at a likely branch point. In its first chunk one saves too little.
 */
static int tokens_to_take(const struct scheduler *scheduler, const struct job *job, int wanted) {
    const struct capacity *capacity = &scheduler->capacity;
    int position = job->computed;
    if (capacity->window && kv_cache_is_shared(&scheduler->cache, job)) {
        int branch = branch_points_first_within(job, position + capacity->chunk, position + wanted - capacity->chunk);
        if (branch) wanted = branch - position;
    }
    int64_t equal = round_up(ceil_div(wanted, ceil_div(wanted, capacity->long_pass)), PAGE_TOKENS);
    int count = (int)min64(min64(equal, capacity->long_pass), wanted);
    return scheduler_has_replies(scheduler) ? time_share_fit_long_pass(&scheduler->time_share, count, position) : count;
}

void long_pass_schedule(struct scheduler *scheduler, struct job *job, int wanted) {
    const struct capacity *capacity = &scheduler->capacity;
    struct kv_cache *cache = &scheduler->cache;
    int count = tokens_to_take(scheduler, job, wanted), others = scheduler->running - 1;
    int max_others = window_ring_take(cache, capacity, job, job->computed + count, others);
    if (max_others < 0) return;
    struct batch_sequence sequence = batch_sequence_of(job, count);
    max_others = (int)min64(max_others,
                            states_plan_long(&cache->states, job, &sequence, kv_cache_is_shared(cache, job), others));
    job->scheduling.long_turn = ++scheduler->long_turns;
    scheduler->long_pass = (struct scheduled_long_pass){
        .job = job,
        .sequence = sequence,
        .max_running = (int)min64(max_others, capacity->sequences - 1) + 1,
        .predicted = time_share_predict(&scheduler->time_share, count, job->computed).seconds};
}

bool long_pass_admits_prompt(const struct scheduler *scheduler, int wanted) {
    const struct scheduled_long_pass *pass = &scheduler->long_pass;
    return !pass->job ||
           (pass->owed_layers <= 0 && wanted <= max64(scheduler->capacity.chunk, pass->sequence.count / LONGER_PARTS));
}

bool long_pass_spares_time(const struct scheduler *scheduler, const struct job *job, int wanted) {
    const struct time_share *share = &scheduler->time_share;
    return !scheduler->long_pass.job ||
           time_share_predict(share, wanted, job->computed).seconds <= scheduler->long_pass.predicted / SLOWER_PARTS ||
           time_share_fit_batch(share, wanted, job->computed) == wanted;
}

/* So the long pass gets through as many tokens and layers as the other prompts do. */
void long_pass_charge(struct scheduler *scheduler, int tokens) {
    struct scheduled_long_pass *pass = &scheduler->long_pass;
    if (pass->begun && tokens)
        pass->owed_layers = (int)ceil_div((int64_t)tokens * pass->size.layers, pass->sequence.count);
}

void long_pass_end(struct scheduler *scheduler) {
    struct scheduled_long_pass *pass = &scheduler->long_pass;
    if (pass->begun) model_end_long_pass(scheduler->cache.model);
    window_ring_close(&scheduler->cache, pass->job);
    *pass = (struct scheduled_long_pass){0};
}

struct long_run {
    struct engine *engine;
    int first_layer;
    bool shared; /* other jobs have work */
    double began, counted_until;
};

/* A GPU asks for a layer before it has finished the last, so the clock may not show all that has been started. */
static bool replies_can_wait(const struct long_run *run, int layers) {
    const struct scheduler *scheduler = &run->engine->scheduler;
    const struct scheduled_long_pass *pass = &scheduler->long_pass;
    const struct time_share *share = &scheduler->time_share;
    double seconds = fmax(run->counted_until - run->began, pass->predicted * layers / pass->size.layers);
    return scheduler_has_replies(scheduler) &&
           (time_share_owed_after(share, seconds) <= 0 ||
            (layers < pass->size.good_layers && time_share_fits_turn(share, seconds * (layers + 1) / layers)));
}

/* The share of the layers that are done counts as that share of the tokens. */
static void count_progress(struct long_run *run, int layers) {
    struct scheduled_long_pass *pass = &run->engine->scheduler.long_pass;
    int64_t tokens = pass->sequence.count;
    int before = (int)(tokens * pass->layers_done / pass->size.layers),
        after = (int)(tokens * layers / pass->size.layers);
    double now = clock_seconds();
    engine_count_prefill(run->engine, after - before, 0, now - run->counted_until);
    drafter_account_add_pass(&run->engine->account, now - run->counted_until, false);
    pass->seconds += now - run->counted_until;
    run->counted_until = now;
    pass->job->reached = pass->sequence.position + (int)min64(after, tokens - 1);
    pass->owed_layers -= layers - pass->layers_done;
    pass->layers_done = layers;
}

/* An owner notices that its client has gone when it sends a report. */
static bool goes_on(void *context, int layer) {
    struct long_run *run = context;
    const struct scheduled_long_pass *pass = &run->engine->scheduler.long_pass;
    count_progress(run, layer);
    if (!pass->job->paused) pass->job->report(pass->job, &(struct report){0});
    if (pass->job->cancelled) return false;
    int layers = layer - run->first_layer;
    return layers < pass->size.min_layers || replies_can_wait(run, layers) ||
           !(run->shared || engine_is_woken(run->engine));
}

/* Each chunk is the batch in turn. The job may end in any of them, and with it the long pass. Outputs take long, so
 * other jobs get a pass after a chunk that has some, and replies whenever they are owed time. */
static bool report_chunks(struct engine *engine, bool shared, struct error *error) {
    struct scheduler *scheduler = &engine->scheduler;
    struct scheduled_long_pass *pass = &scheduler->long_pass;
    struct state_save saves[MAX_STATE_SAVES + 1];
    for (double first_began = clock_seconds(); pass->job && !pass->job->cancelled;) {
        double began = clock_seconds();
        int chunk = pass->chunks_done++;
        scheduler->batch_count = 1;
        scheduler->batch_jobs[0] = pass->job;
        scheduler->batch[0] = long_pass_chunk(&scheduler->capacity, &pass->sequence, chunk, saves);
        speculation_prepare(engine);
        if (!model_finish_chunk(engine->setup.model, chunk, error) || !outputs_report(engine, error) ||
            !speculation_propose(engine, error))
            return false;
        engine_count_prefill(engine, 0, 1, clock_seconds() - began);
        if (pass->job && pass->chunks_done == pass->size.chunks) long_pass_end(scheduler);
        bool owes = time_share_owed_after(&scheduler->time_share, clock_seconds() - first_began) > 0;
        if (owes && scheduler_has_replies(scheduler)) break;
        if (scheduler->batch[0].outputs && (shared || engine_is_woken(engine))) break;
    }
    return true;
}

bool long_pass_advance(struct engine *engine, bool shared, struct error *error) {
    struct scheduled_long_pass *pass = &engine->scheduler.long_pass;
    struct model *model = engine->setup.model;
    double now = clock_seconds();
    struct long_run run = {engine, pass->layers_done, shared, now, now};
    int layers = pass->layers_done;
    if (!pass->begun) {
        pass->begun = true;
        pass->sequence.skips_drafter = speculation_skips_drafter(engine, &pass->job, 1);
        if (!model_begin_long_pass(model, &pass->sequence, &pass->size, error)) return false;
    }
    if (layers == pass->size.layers) return report_chunks(engine, shared, error);
    if (!model_run_long_pass(model, goes_on, &run, &layers, error)) return false;
    count_progress(&run, layers);
    if (layers < pass->size.layers) return true;
    time_share_calibrate(&engine->scheduler.time_share, pass->sequence.count, pass->sequence.position, pass->seconds);
    return scheduler_has_replies(&engine->scheduler) || report_chunks(engine, shared, error);
}
