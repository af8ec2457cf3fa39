/* The loop of forward passes: takes jobs in, runs the scheduler's batch, and keeps count. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/kv_cache/tiers/tiers.h"
#include "daemon/engine/state.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"

enum {
    REPORT_LOGIT_BYTES = 1 << 20, /* in one report, unless one row is more */
    PASS_LOGIT_BYTES = 64 << 20,  /* likewise, in all the reports of one pass */
};

#define COUNTS_SECONDS 1.0

/* `ended` is NULL, or the usage of a job that has just ended. */
static void publish_occupancy(struct engine *engine, const struct usage *ended) {
    const struct page_pool *pool = &engine->scheduler.cache.pool;
    struct engine_statistics *statistics = &engine->statistics;
    pthread_mutex_lock(&engine->lock);
    statistics->finished += ended != NULL;
    statistics->cached_tokens += ended ? ended->cached_tokens : 0;
    statistics->running = engine->scheduler.running;
    statistics->preemptions = engine->scheduler.preemptions;
    statistics->used_pages = pool->count - page_pool_available(pool);
    statistics->kept_pages = pool->idle_count;
    pthread_mutex_unlock(&engine->lock);
}

static void wake_for_tiers(void *engine) {
    engine_wake(engine);
}

static bool use_tiers(struct engine *engine) {
    struct tiers *tiers = engine->setup.tiers;
    if (tiers) mover_set_wake(tiers->mover, wake_for_tiers, engine);
    return !tiers || kv_cache_use_tiers(&engine->scheduler.cache, tiers, &engine->setup.identity);
}

struct engine *engine_create(const struct engine_setup *setup, struct error *error) {
    struct engine *engine = calloc(1, sizeof *engine);
    if (!engine) return error_set(error, "out of memory"), NULL;
    int64_t row_bytes = (int64_t)setup->vocabulary * (int64_t)sizeof(float);
    engine->setup = *setup;
    engine->sampler = sampler_create(setup->vocabulary, setup->kernels);
    engine->report_rows = (int)max64(REPORT_LOGIT_BYTES / row_bytes, 1);
    engine->rows = calloc(engine->report_rows, row_bytes);
    engine->scores = calloc(REPORT_SCORES, sizeof *engine->scores);
    engine->counts = calloc(setup->expert_slots + 1, sizeof *engine->counts);
    engine->new_counts = calloc(setup->expert_slots + 1, sizeof *engine->counts);
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->wake, NULL);
    TAILQ_INIT(&engine->inbox);
    bool ok = scheduler_init(&engine->scheduler, setup->model, setup->capacity,
                             (int)max64(PASS_LOGIT_BYTES / row_bytes, 1), setup->prefix_caching);
    if (ok && use_tiers(engine) && speculation_init(engine) && engine->sampler && engine->rows && engine->scores &&
        engine->counts && engine->new_counts) {
        publish_occupancy(engine, NULL);
        return engine;
    }
    engine_destroy(engine);
    error_set(error, "out of memory");
    return NULL;
}

static void wake_locked(struct engine *engine) {
    engine->woken = true;
    pthread_cond_signal(&engine->wake);
}

void engine_submit(struct engine *engine, struct job *job) {
    job->accounting.submitted = clock_seconds();
    pthread_mutex_lock(&engine->lock);
    TAILQ_INSERT_TAIL(&engine->inbox, job, link);
    engine->submitted++;
    wake_locked(engine);
    pthread_mutex_unlock(&engine->lock);
}

void engine_wake(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    wake_locked(engine);
    pthread_mutex_unlock(&engine->lock);
}

void engine_clear_cache(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    engine->clear_due = engine->statistics.clearing = true;
    wake_locked(engine);
    pthread_mutex_unlock(&engine->lock);
}

void engine_stop(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    engine->stopped = true;
    wake_locked(engine);
    pthread_mutex_unlock(&engine->lock);
    model_interrupt(engine->setup.model);
}

struct engine_statistics engine_statistics(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    struct engine_statistics statistics = engine->statistics;
    statistics.waiting = (int)(engine->submitted - statistics.finished) - statistics.running;
    pthread_mutex_unlock(&engine->lock);
    return statistics;
}

void engine_expert_counts(struct engine *engine, uint64_t *counts) {
    pthread_mutex_lock(&engine->lock);
    for (int64_t i = 0; i < engine->setup.expert_slots; i++) counts[i] += engine->counts[i];
    pthread_mutex_unlock(&engine->lock);
}

bool engine_refresh_counts(struct engine *engine, struct error *error) {
    if (!engine->counts_stale || !engine->setup.expert_slots) return true;
    engine->counts_stale = false;
    engine->counts_taken = clock_seconds();
    if (!model_take_expert_counts(engine->setup.model, engine->new_counts, error)) return false;
    pthread_mutex_lock(&engine->lock);
    memcpy(engine->counts, engine->new_counts, engine->setup.expert_slots * sizeof *engine->counts);
    pthread_mutex_unlock(&engine->lock);
    return true;
}

bool engine_wait(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    while (!engine->busy && !engine->woken && !engine->stopped) {
        if (!engine->scheduler.blocked) {
            pthread_cond_wait(&engine->wake, &engine->lock);
            continue;
        }
        /* A job waits for pages that paused jobs hold. They may be preempted after STALL_SECONDS, so wake up then. */
        struct timespec deadline;
        clock_gettime(CLOCK_MONOTONIC, &deadline);
        deadline.tv_sec += (time_t)STALL_SECONDS;
        if (pthread_cond_clockwait(&engine->wake, &engine->lock, CLOCK_MONOTONIC, &deadline)) break;
    }
    engine->woken = false;
    bool stopped = engine->stopped;
    pthread_mutex_unlock(&engine->lock);
    return !stopped;
}

/* An ending frees the pages first, so that a status asked for after the last reply shows that. */
void engine_deliver(struct engine *engine, struct job *job, struct report *report) {
    if (report->ending != ENDING_NONE) {
        report->usage = job_usage(job);
        scheduler_remove(&engine->scheduler, job);
        publish_occupancy(engine, &report->usage);
    }
    job->report(job, report);
}

void engine_count_tokens(struct engine *engine, int drafted, int accepted, int decoded) {
    pthread_mutex_lock(&engine->lock);
    engine->statistics.drafted_tokens += drafted;
    engine->statistics.accepted_tokens += accepted;
    engine->statistics.decode_tokens += decoded;
    pthread_mutex_unlock(&engine->lock);
}

void engine_count_prefill(struct engine *engine, int tokens, int passes, double seconds) {
    pthread_mutex_lock(&engine->lock);
    engine->statistics.prefill_tokens += tokens;
    engine->statistics.passes += passes;
    engine->statistics.prefill_seconds += seconds;
    pthread_mutex_unlock(&engine->lock);
}

bool engine_is_woken(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    bool woken = engine->woken;
    pthread_mutex_unlock(&engine->lock);
    return woken;
}

static void take_inbox(struct engine *engine) {
    struct job_list arrived = TAILQ_HEAD_INITIALIZER(arrived);
    pthread_mutex_lock(&engine->lock);
    TAILQ_CONCAT(&arrived, &engine->inbox, link);
    pthread_mutex_unlock(&engine->lock);
    for (struct job *job = TAILQ_FIRST(&arrived), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        job->kv.split = job_is_repeatable(job) ? job->next_output : 0;
        job->kv.defers_experts = engine->setup.defers_experts;
        branch_points_find_system_end(job, engine->setup.eos_ids, engine->setup.eos_count);
        speculation_start_job(engine, job);
        scheduler_add(&engine->scheduler, job);
    }
}

static void end_cancelled(struct engine *engine, bool all) {
    for (struct job *job = TAILQ_FIRST(&engine->scheduler.jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (all || job->cancelled) engine_deliver(engine, job, &(struct report){.ending = ENDING_CANCELLED});
    }
}

static void clear_cache_if_due(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    bool due = engine->clear_due;
    engine->clear_due = false;
    pthread_mutex_unlock(&engine->lock);
    if (!due) return;
    kv_cache_clear(&engine->scheduler.cache);
    publish_occupancy(engine, NULL);
    pthread_mutex_lock(&engine->lock);
    engine->statistics.clearing = engine->clear_due;
    pthread_mutex_unlock(&engine->lock);
}

void engine_flush(struct engine *engine) {
    if (engine->setup.tiers) model_await_gpus(engine->setup.model);
    kv_cache_flush(&engine->scheduler.cache, &engine->scheduler.jobs);
}

void engine_destroy(struct engine *engine) {
    if (!engine) return;
    take_inbox(engine);
    end_cancelled(engine, true);
    scheduler_free(&engine->scheduler);
    speculation_free(engine);
    sampler_destroy(engine->sampler);
    free(engine->rows);
    free(engine->scores);
    free(engine->counts);
    free(engine->new_counts);
    pthread_cond_destroy(&engine->wake);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

struct pass_timing {
    int prefill_tokens, replies, drafts;
    int structured; /* among the replies */
    int64_t depths; /* the sum, over the prompts' tokens, of their sequence's first position */
    double began, counted_until;
};

static struct pass_timing begin_pass(const struct scheduler *scheduler) {
    double now = clock_seconds();
    struct pass_timing pass = {.began = now, .counted_until = now};
    for (int i = 0; i < scheduler->batch_count; i++) {
        const struct batch_sequence *sequence = &scheduler->batch[i];
        const struct job *job = scheduler->batch_jobs[i];
        if (sequence->outputs == sequence->count && sequence->position >= job->prompt_count)
            pass.replies++, pass.drafts += sequence->count - 1, pass.structured += job->sampling.mask != NULL;
        else
            pass.prefill_tokens += sequence->count, pass.depths += (int64_t)sequence->count * sequence->position;
    }
    return pass;
}

/* Adds the time since the last call to the statistics. */
static void count_pass(struct engine *engine, struct pass_timing *pass, bool with_tokens) {
    double now = clock_seconds();
    double seconds_per_token = (now - pass->counted_until) / (pass->prefill_tokens + pass->replies + pass->drafts);
    pass->counted_until = now;
    pthread_mutex_lock(&engine->lock);
    struct engine_statistics *statistics = &engine->statistics;
    statistics->prefill_seconds += seconds_per_token * pass->prefill_tokens;
    statistics->decode_seconds += seconds_per_token * (pass->replies + pass->drafts);
    if (with_tokens) {
        statistics->passes++;
        statistics->prefill_tokens += pass->prefill_tokens;
        statistics->decode_tokens += pass->replies - pass->structured;
    }
    pthread_mutex_unlock(&engine->lock);
}

/* An owner notices that a client has gone only when it sends a report. So a job that has waited in the queue gets an
 * empty one before any work is spent on it. */
static void report_admitted(struct engine *engine) {
    struct job *job;
    TAILQ_FOREACH(job, &engine->scheduler.jobs, link) {
        if (!job->running || !job->scheduling.waited) continue;
        job->scheduling.waited = false;
        job->report(job, &(struct report){0});
    }
}

static bool was_stopped(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    bool stopped = engine->stopped;
    pthread_mutex_unlock(&engine->lock);
    return stopped;
}

/* No job has advanced, so none of the pages or states that the failed pass wrote is kept. */
static bool fail_batch(struct engine *engine, const struct error *cause) {
    const struct scheduler *scheduler = &engine->scheduler;
    if (!model_recovers(engine->setup.model)) return false;
    log_error("%s", cause->message);
    for (int i = 0; i < scheduler->batch_count; i++)
        if (scheduler->batch_jobs[i])
            engine_deliver(engine, scheduler->batch_jobs[i],
                           &(struct report){.ending = ENDING_PASS_FAILED, .cause = cause->message});
    return true;
}

/* Tells the model what is left of each running prompt after this batch. */
static void announce_prompts(struct engine *engine) {
    const struct scheduler *scheduler = &engine->scheduler;
    const struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        int first = job->computed;
        if (!job->running || job->cancelled || job->scheduling.paused_since != 0 || first + 1 >= job->count) continue;
        if (job == scheduler->long_pass.job || kv_cache_is_restoring(job)) continue;
        for (int i = 0; i < scheduler->batch_count; i++)
            if (scheduler->batch_jobs[i] == job) first += scheduler->batch[i].count;
        if (first < job_goal(job))
            model_expect(engine->setup.model, job->tokens + first, first, job_goal(job) - first, job_salt_hash(job));
    }
}

/* Of a pass with prompts, the replies have had as much as a pass of their own takes, once that is known. */
static void share_time(struct scheduler *scheduler, const struct pass_timing *pass) {
    struct time_share *share = &scheduler->time_share;
    double seconds = pass->counted_until - pass->began;
    if (!pass->prefill_tokens) share->reply_pass = seconds, share->replies = pass->replies;
    if (pass->replies)
        time_share_count(share, seconds, pass->replies == share->replies ? fmin(seconds, share->reply_pass) : 0);
}

static bool run_batch(struct engine *engine, struct error *error) {
    const struct scheduler *scheduler = &engine->scheduler;
    struct pass_timing pass = begin_pass(scheduler);
    long_pass_charge(&engine->scheduler, pass.prefill_tokens);
    speculation_prepare(engine);
    announce_prompts(engine);
    bool ok = model_forward(engine->setup.model, scheduler->batch, scheduler->batch_count, error);
    /* Counted before the reports, for whoever asks for the status after one, and again for the head and the sampler. */
    count_pass(engine, &pass, true);
    if (ok && pass.prefill_tokens)
        time_share_calibrate(&engine->scheduler.time_share, pass.prefill_tokens,
                             (int)(pass.depths / pass.prefill_tokens), pass.counted_until - pass.began);
    ok = ok && outputs_report(engine, error);
    double seconds = clock_seconds() - pass.began;
    draft_cost_record_pass(&engine->draft_cost, pass.prefill_tokens ? 0 : pass.replies, pass.drafts, seconds);
    drafter_account_add_pass(&engine->account, seconds, !pass.prefill_tokens);
    ok = ok && speculation_propose(engine, error);
    count_pass(engine, &pass, false);
    share_time(&engine->scheduler, &pass);
    return ok || fail_batch(engine, error);
}

/* It waits while the replies that have just had a pass are owed more. If it fails, its job is the batch that fails. */
static bool run_long_pass(struct engine *engine, struct error *error) {
    struct scheduler *scheduler = &engine->scheduler;
    double began = clock_seconds();
    bool has_replies = scheduler_has_replies(scheduler);
    if (has_replies && scheduler->batch_count && scheduler->time_share.owed > 0) return true;
    bool ok = long_pass_advance(engine, scheduler->batch_count || scheduler->long_pass.owed_layers > 0, error);
    if (has_replies) time_share_count(&scheduler->time_share, clock_seconds() - began, 0);
    if (ok) return true;
    scheduler->batch_count = 1;
    scheduler->batch_jobs[0] = scheduler->long_pass.job;
    return fail_batch(engine, error);
}

bool engine_step(struct engine *engine, struct error *error) {
    struct scheduler *scheduler = &engine->scheduler;
    take_inbox(engine);
    end_cancelled(engine, false);
    clear_cache_if_due(engine);
    if (!scheduler_has_replies(scheduler)) time_share_reset(&scheduler->time_share);
    guide_await(engine);
    scheduler_assign_pages(scheduler, clock_seconds());
    guide_take_drafts(engine);
    publish_occupancy(engine, NULL);
    report_admitted(engine);
    scheduler_fill_batch(scheduler, clock_seconds());
    kv_cache_write_through(&scheduler->cache, &scheduler->jobs);
    engine->busy = scheduler->batch_count || scheduler->long_pass.job;
    engine->counts_stale |= engine->busy;
    bool ok = (!scheduler->batch_count || run_batch(engine, error)) &&
              (!scheduler->long_pass.job || run_long_pass(engine, error));
    if (ok && (!engine->busy || clock_seconds() >= engine->counts_taken + COUNTS_SECONDS))
        ok = engine_refresh_counts(engine, error);
    return ok || was_stopped(engine);
}
