/* Which jobs hold pages of the cache, and which of their tokens go into the next pass.
 *
 * A job takes its prompt's pages when it leaves the queue, and more as its reply grows, so a request with no limit on
 * its length reserves nothing. When the pool runs dry, the youngest job gives up its pages and later computes its
 * tokens again. The pool holds a whole context, so the oldest job can always go on. */
#include "daemon/engine/scheduler.h"

#include <stdlib.h>

#include "kernels/arithmetic.h"
#include "proto/support/log.h"

bool scheduler_init(struct scheduler *scheduler, const struct capacity *capacity, int most_logit_rows) {
    *scheduler = (struct scheduler){
        .capacity = *capacity,
        .most_logit_rows = most_logit_rows,
        .free_pages = calloc(capacity->pages, sizeof(int32_t)),
        .free_window_pages = calloc(capacity_window_pages(capacity) + 1, sizeof(int32_t)),
        .batch = calloc(capacity->sequences, sizeof(struct batch_sequence)),
        .batch_jobs = calloc(capacity->sequences, sizeof(struct job *)),
    };
    TAILQ_INIT(&scheduler->jobs);
    if (!scheduler->free_pages || !scheduler->free_window_pages || !scheduler->batch || !scheduler->batch_jobs)
        return false;
    for (int page = capacity->pages; page--;) scheduler->free_pages[scheduler->free_count++] = page;
    for (int page = capacity_window_pages(capacity); page--;)
        scheduler->free_window_pages[scheduler->free_window_count++] = page;
    return true;
}

void scheduler_free(struct scheduler *scheduler) {
    free(scheduler->free_pages);
    free(scheduler->free_window_pages);
    free(scheduler->batch);
    free(scheduler->batch_jobs);
}

static int missing_pages(const struct job *job) {
    return (int)ceil_div(job_goal(job), PAGE_TOKENS) - job->page_count;
}

static void take_pages(struct scheduler *scheduler, struct job *job) {
    for (int missing = missing_pages(job); missing > 0; missing--)
        job->pages[job->page_count++] = scheduler->free_pages[--scheduler->free_count];
}

static void free_window_pages(struct scheduler *scheduler, struct job *job, int64_t end) {
    while (job->window_first < end)
        scheduler->free_window_pages[scheduler->free_window_count++] = job->window_pages[job->window_first++];
}

static void release(struct scheduler *scheduler, struct job *job) {
    free_window_pages(scheduler, job, job->window_end);
    job->window_first = job->window_end = 0;
    while (job->page_count) scheduler->free_pages[scheduler->free_count++] = job->pages[--job->page_count];
    scheduler->running -= job->running;
    job->running = false;
    job->computed = 0;
}

void scheduler_remove(struct scheduler *scheduler, struct job *job) {
    release(scheduler, job);
    TAILQ_REMOVE(&scheduler->jobs, job, link);
}

static void evict(struct scheduler *scheduler, struct job *job) {
    log_debug("the cache is full: a request gives up %d tokens, and will compute them again", job->computed);
    release(scheduler, job);
}

/* The youngest running job, or the youngest of those that have stalled; NULL if there is none. */
static struct job *youngest(struct scheduler *scheduler, bool stalled_only, double now) {
    struct job *job;
    TAILQ_FOREACH_REVERSE(job, &scheduler->jobs, job_list, link) {
        bool stalled = job->paused_since > 0 && now - job->paused_since >= STALL_SECONDS;
        if (job->running && (stalled || !stalled_only)) return job;
    }
    return NULL;
}

static void grow(struct scheduler *scheduler, struct job *job, double now) {
    while (job->running && missing_pages(job) > scheduler->free_count) {
        struct job *stalled = youngest(scheduler, true, now);
        evict(scheduler, stalled ? stalled : youngest(scheduler, false, now));
    }
    if (job->running) take_pages(scheduler, job);
}

static bool admit(struct scheduler *scheduler, struct job *job, double now) {
    while (scheduler->running == scheduler->capacity.sequences || missing_pages(job) > scheduler->free_count) {
        struct job *stalled = youngest(scheduler, true, now);
        if (!stalled) return false;
        evict(scheduler, stalled);
    }
    take_pages(scheduler, job);
    scheduler->running++;
    job->running = true;
    if (job->admitted == 0) job->admitted = now;
    return true;
}

void scheduler_assign_pages(struct scheduler *scheduler, double now) {
    struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (!job->paused)
            job->paused_since = 0;
        else if (job->paused_since == 0)
            job->paused_since = now;
    }
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (job->running && job->paused_since == 0) grow(scheduler, job, now);
    }
    /* None overtakes a job that does not fit, or short prompts could keep a long one waiting for ever. */
    scheduler->blocked = false;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (job->running) continue;
        if (job->paused_since == 0 && !scheduler->blocked) scheduler->blocked = !admit(scheduler, job, now);
        job->waited |= !job->running;
    }
}

/* What is left of a pass. */
struct room {
    int tokens, logit_rows;
};

static void add_to_batch(struct scheduler *scheduler, struct job *job, struct room *room) {
    int position = job->computed;
    int end = (int)min64(job_goal(job), (int64_t)position + room->tokens);
    if (job->kind == JOB_LOGITS) end = (int)min64(end, (int64_t)job->next_output + room->logit_rows);
    if (end <= position) return;
    while (scheduler->capacity.window && job->window_end < ceil_div(end, PAGE_TOKENS))
        job->window_pages[job->window_end++] = scheduler->free_window_pages[--scheduler->free_window_count];
    int outputs = (int)max64(end - job->next_output, 0);
    scheduler->batch_jobs[scheduler->batch_count] = job;
    scheduler->batch[scheduler->batch_count++] = (struct batch_sequence){
        .tokens = job->tokens + position,
        .count = end - position,
        .position = position,
        .pages = job->pages,
        .window_pages = job->window_pages,
        .outputs = outputs,
    };
    room->tokens -= end - position;
    if (job->kind == JOB_LOGITS) room->logit_rows -= outputs;
}

void scheduler_fill_batch(struct scheduler *scheduler) {
    struct room room = {scheduler->capacity.chunk, scheduler->most_logit_rows};
    scheduler->batch_count = 0;
    struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (scheduler->capacity.window)
            free_window_pages(scheduler, job, (job->computed + 1 - scheduler->capacity.window) / PAGE_TOKENS);
    }
    /* Replies that are under way go first, so that a long prompt delays them by one chunk at a time. */
    for (int prompts = 0; prompts <= 1; prompts++) {
        TAILQ_FOREACH(job, &scheduler->jobs, link) {
            if (!job->running || job->paused_since > 0 || job->cancelled) continue;
            if ((job_goal(job) - job->computed > 1) == prompts) add_to_batch(scheduler, job, &room);
        }
    }
}
