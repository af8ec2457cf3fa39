/* The loop of forward passes: takes jobs in, runs the scheduler's batch, and turns logits into reports. */
#include "daemon/engine/engine.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/scheduler.h"
#include "kernels/arithmetic.h"
#include "proto/support/clock.h"

enum {
    REPORT_LOGIT_BYTES = 1 << 20, /* in one report, unless one row is more */
    PASS_LOGIT_BYTES = 64 << 20,  /* likewise, in all the reports of one pass */
    REPORT_SCORES = 256,
};

struct engine {
    struct model *model;
    const struct cpu_kernels *kernels;
    int vocabulary;
    struct scheduler scheduler;
    struct sampler *sampler;
    int report_rows;
    float *rows;          /* [report_rows][vocabulary] */
    struct token *scores; /* [REPORT_SCORES] */
    bool busy;            /* the last step got somewhere, so the next one may too */

    /* Guards what follows. It is never held during a report, so an owner may hold a lock of its own around any call. */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    bool woken, stopped;
    struct job_list inbox;
    uint64_t submitted;
    struct engine_statistics statistics;
};

struct engine *engine_create(struct model *model, const struct capacity *capacity, int vocabulary,
                             const struct cpu_kernels *kernels, struct error *error) {
    struct engine *engine = calloc(1, sizeof *engine);
    if (!engine) return error_set(error, "out of memory"), NULL;
    int64_t row_bytes = (int64_t)vocabulary * (int64_t)sizeof(float);
    engine->model = model;
    engine->kernels = kernels;
    engine->vocabulary = vocabulary;
    engine->sampler = sampler_create(vocabulary, kernels);
    engine->report_rows = (int)max64(REPORT_LOGIT_BYTES / row_bytes, 1);
    engine->rows = calloc(engine->report_rows, row_bytes);
    engine->scores = calloc(REPORT_SCORES, sizeof *engine->scores);
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->wake, NULL);
    TAILQ_INIT(&engine->inbox);
    bool ok = scheduler_init(&engine->scheduler, capacity, (int)max64(PASS_LOGIT_BYTES / row_bytes, 1));
    if (ok && engine->sampler && engine->rows && engine->scores) return engine;
    engine_destroy(engine);
    error_set(error, "out of memory");
    return NULL;
}

static void wake_locked(struct engine *engine) {
    engine->woken = true;
    pthread_cond_signal(&engine->wake);
}

void engine_submit(struct engine *engine, struct job *job) {
    job->submitted = clock_seconds();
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

void engine_stop(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    engine->stopped = true;
    wake_locked(engine);
    pthread_mutex_unlock(&engine->lock);
    model_interrupt(engine->model);
}

struct engine_statistics engine_statistics(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    struct engine_statistics statistics = engine->statistics;
    statistics.waiting = (int)(engine->submitted - statistics.finished) - statistics.running;
    pthread_mutex_unlock(&engine->lock);
    return statistics;
}

bool engine_wait(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    while (!engine->busy && !engine->woken && !engine->stopped) {
        if (!engine->scheduler.blocked) {
            pthread_cond_wait(&engine->wake, &engine->lock);
            continue;
        }
        /* Paused jobs are in another's way, and time alone will make them give up their pages. */
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec += (time_t)STALL_SECONDS;
        if (pthread_cond_timedwait(&engine->wake, &engine->lock, &deadline)) break;
    }
    engine->woken = false;
    bool stopped = engine->stopped;
    pthread_mutex_unlock(&engine->lock);
    return !stopped;
}

static void publish_occupancy(struct engine *engine, int newly_finished) {
    pthread_mutex_lock(&engine->lock);
    engine->statistics.finished += newly_finished;
    engine->statistics.running = engine->scheduler.running;
    engine->statistics.used_pages = engine->scheduler.capacity.pages - engine->scheduler.free_count;
    pthread_mutex_unlock(&engine->lock);
}

/* An ending frees the pages first, so that a status asked for after the last reply shows that. */
static void deliver(struct engine *engine, struct job *job, struct report *report) {
    if (report->ending != ENDING_NONE) {
        report->usage = job_usage(job);
        scheduler_remove(&engine->scheduler, job);
        publish_occupancy(engine, 1);
    }
    job->report(job, report);
}

static void deliver_fault(struct engine *engine, struct job *job, enum sample_result result, int position) {
    enum ending ending = result == SAMPLE_ALL_BANNED ? ENDING_ALL_BANNED : ENDING_NOT_FINITE;
    deliver(engine, job, &(struct report){.ending = ending, .position = position});
}

static void take_inbox(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    TAILQ_CONCAT(&engine->scheduler.jobs, &engine->inbox, link);
    pthread_mutex_unlock(&engine->lock);
}

static void end_cancelled(struct engine *engine, bool all) {
    for (struct job *job = TAILQ_FIRST(&engine->scheduler.jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (all || job->cancelled) deliver(engine, job, &(struct report){.ending = ENDING_CANCELLED});
    }
}

void engine_destroy(struct engine *engine) {
    if (!engine) return;
    take_inbox(engine);
    end_cancelled(engine, true);
    scheduler_free(&engine->scheduler);
    sampler_destroy(engine->sampler);
    free(engine->rows);
    free(engine->scores);
    pthread_cond_destroy(&engine->wake);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

static bool is_stop(const struct job *job, int32_t id) {
    for (int i = 0; i < job->stop_count; i++)
        if (job->stop_ids[i] == id) return true;
    return false;
}

static bool report_token(struct engine *engine, struct job *job, int output, struct error *error) {
    float *logits = model_logits(engine->model, output, error);
    if (!logits) return false;
    struct token token;
    struct history history = {job->tokens, job->prompt_count, job->count};
    enum sample_result result = sampler_choose(engine->sampler, &job->sampling, &history, logits, &token);
    if (job->first_token == 0) job->first_token = clock_seconds();
    if (result != SAMPLE_OK) {
        deliver_fault(engine, job, result, job->next_output);
    } else if (is_stop(job, token.id)) {
        deliver(engine, job, &(struct report){.ending = ENDING_STOP, .stop_token = &token});
    } else {
        struct report report = {.position = job->count, .token_count = 1, .tokens = &token};
        job->next_output = job->count;
        job->tokens[job->count++] = token.id;
        if (job->count == job->limit) report.ending = ENDING_LENGTH;
        deliver(engine, job, &report);
    }
    return true;
}

/* Puts the logits of the job's next output into a report of rows or of scores. */
static enum sample_result add_output(struct engine *engine, const struct job *job, const float *logits,
                                     struct report *report) {
    if (job->kind == JOB_SCORE)
        return sampler_score(engine->sampler, logits, job->tokens[job->next_output + 1], job->sampling.alternatives,
                             &engine->scores[report->token_count++]);
    memcpy(engine->rows + (int64_t)report->rows++ * engine->vocabulary, logits, engine->vocabulary * sizeof *logits);
    return isfinite(engine->kernels->maximum(logits, engine->vocabulary)) ? SAMPLE_OK : SAMPLE_NOT_FINITE;
}

static bool report_outputs(struct engine *engine, struct job *job, int output, int count, struct error *error) {
    const struct report empty = {.tokens = engine->scores, .logits = engine->rows, .vocabulary = engine->vocabulary};
    struct report report = empty;
    for (int i = 0; i < count && !job->cancelled; i++) {
        const float *logits = model_logits(engine->model, output + i, error);
        if (!logits) return false;
        if (!report.rows && !report.token_count) report.position = job->next_output + (job->kind == JOB_SCORE);
        enum sample_result result = add_output(engine, job, logits, &report);
        if (result != SAMPLE_OK) {
            deliver_fault(engine, job, result, job->next_output);
            break;
        }
        if (++job->next_output == job_goal(job)) report.ending = ENDING_LENGTH;
        if (i + 1 < count && report.rows < engine->report_rows && report.token_count < REPORT_SCORES) continue;
        deliver(engine, job, &report);
        report = empty;
    }
    return true;
}

static bool report_batch(struct engine *engine, struct error *error) {
    const struct scheduler *scheduler = &engine->scheduler;
    for (int i = 0, output = 0; i < scheduler->batch_count; output += scheduler->batch[i++].outputs) {
        struct job *job = scheduler->batch_jobs[i];
        int outputs = scheduler->batch[i].outputs;
        job->computed += scheduler->batch[i].count;
        if (job->cancelled) continue;
        if (!outputs)
            deliver(engine, job, &(struct report){0});
        else if (job->kind == JOB_GENERATE ? !report_token(engine, job, output, error)
                                           : !report_outputs(engine, job, output, outputs, error))
            return false;
    }
    return true;
}

struct pass {
    int prefill_tokens, decode_tokens;
    double counted_until;
};

static struct pass begin_pass(const struct scheduler *scheduler) {
    struct pass pass = {.counted_until = clock_seconds()};
    for (int i = 0; i < scheduler->batch_count; i++) {
        const struct batch_sequence *sequence = &scheduler->batch[i];
        if (sequence->count == 1 && sequence->position >= scheduler->batch_jobs[i]->prompt_count)
            pass.decode_tokens++;
        else
            pass.prefill_tokens += sequence->count;
    }
    return pass;
}

/* Adds the time since the last call to the statistics. */
static void count_pass(struct engine *engine, struct pass *pass, bool with_tokens) {
    double now = clock_seconds();
    double seconds_per_token = (now - pass->counted_until) / (pass->prefill_tokens + pass->decode_tokens);
    pass->counted_until = now;
    pthread_mutex_lock(&engine->lock);
    struct engine_statistics *statistics = &engine->statistics;
    statistics->prefill_seconds += seconds_per_token * pass->prefill_tokens;
    statistics->decode_seconds += seconds_per_token * pass->decode_tokens;
    if (with_tokens) {
        statistics->passes++;
        statistics->prefill_tokens += pass->prefill_tokens;
        statistics->decode_tokens += pass->decode_tokens;
    }
    pthread_mutex_unlock(&engine->lock);
}

/* A report is how an owner finds out that a client has gone, so each job that has waited gets one before any work. */
static void greet_admitted(struct engine *engine) {
    struct job *job;
    TAILQ_FOREACH(job, &engine->scheduler.jobs, link) {
        if (!job->running || !job->waited) continue;
        job->waited = false;
        job->report(job, &(struct report){0});
    }
}

static bool was_stopped(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    bool stopped = engine->stopped;
    pthread_mutex_unlock(&engine->lock);
    return stopped;
}

bool engine_step(struct engine *engine, struct error *error) {
    struct scheduler *scheduler = &engine->scheduler;
    take_inbox(engine);
    end_cancelled(engine, false);
    scheduler_assign_pages(scheduler, clock_seconds());
    publish_occupancy(engine, 0);
    greet_admitted(engine);
    scheduler_fill_batch(scheduler);
    engine->busy = scheduler->batch_count > 0;
    if (!engine->busy) return true;

    struct pass pass = begin_pass(scheduler);
    bool ok = model_forward(engine->model, scheduler->batch, scheduler->batch_count, error);
    /* Counted before the reports, for whoever asks for the status after one, and again for the head and the sampler. */
    count_pass(engine, &pass, true);
    ok = ok && report_batch(engine, error);
    count_pass(engine, &pass, false);
    return ok || was_stopped(engine);
}
