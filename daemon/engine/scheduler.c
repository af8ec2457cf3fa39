/* The scheduler: admission and preemption.
 *
 * A job takes its prompt's KV pages when it leaves the queue, and more as its reply grows, so a request with no limit
 * on its length reserves nothing. When the KV pool is exhausted, the youngest job is preempted, and later resumes from
 * whatever the prefix cache still has. The pool holds a whole context, so the oldest job can always go on.
 *
 * Backfill: while the next job in line does not fit, small ones that do are admitted before it. They are preempted as
 * soon as it would fit without them, and together they compute a small part of what it has to. */
#include "daemon/engine/scheduler.h"

#include <stdlib.h>

#include "daemon/engine/common_prefix.h"
#include "proto/support/log.h"

enum {
    BACKFILL_PARTS = 8,   /* the jobs that pass a waiting one compute at most one part in so many of its tokens */
    BACKFILL_LOOKUPS = 8, /* in each step, so many longer prompts are looked up, in case they are nearly all cached */
};

bool scheduler_init(struct scheduler *scheduler, struct model *model, const struct capacity *capacity,
                    int max_logit_rows, bool prefix_caching) {
    *scheduler = (struct scheduler){
        .capacity = *capacity,
        .max_logit_rows = max_logit_rows,
        .time_share.model = model,
        .batch = calloc(capacity->sequences, sizeof(struct batch_sequence)),
        .batch_jobs = calloc(capacity->sequences, sizeof(struct job *)),
        .chosen = calloc(capacity->sequences, sizeof(struct job *)),
    };
    TAILQ_INIT(&scheduler->jobs);
    return kv_cache_init(&scheduler->cache, model, capacity, prefix_caching) && scheduler->batch &&
           scheduler->batch_jobs && scheduler->chosen;
}

void scheduler_free(struct scheduler *scheduler) {
    kv_cache_free(&scheduler->cache);
    free(scheduler->batch);
    free(scheduler->batch_jobs);
    free(scheduler->chosen);
}

static void release(struct scheduler *scheduler, struct job *job) {
    if (job == scheduler->long_pass.job) long_pass_end(scheduler);
    kv_cache_release(&scheduler->cache, job);
    job->reached = 0;
    scheduler->running -= job->running;
    job->running = job->scheduling.backfilled = false;
    job->speculation.count = job->speculation.model.known_until = 0;
}

void scheduler_add(struct scheduler *scheduler, struct job *job) {
    TAILQ_INSERT_TAIL(&scheduler->jobs, job, link);
    job->scheduling.long_turn = ++scheduler->long_turns;
    common_prefix_find_leader(&scheduler->cache, &scheduler->jobs, job);
}

void scheduler_remove(struct scheduler *scheduler, struct job *job) {
    release(scheduler, job);
    TAILQ_REMOVE(&scheduler->jobs, job, link);
    common_prefix_replace_leader(&scheduler->cache, &scheduler->jobs, job);
    for (int i = 0; i < scheduler->batch_count; i++)
        if (scheduler->batch_jobs[i] == job) scheduler->batch_jobs[i] = NULL;
}

static void preempt(struct scheduler *scheduler, struct job *job) {
    log_debug("a request with %d tokens is preempted, and will resume later", job->computed);
    scheduler->preemptions++;
    release(scheduler, job);
}

/* The youngest running job, or the youngest of those that have stalled; NULL if there is none. */
static struct job *youngest(struct scheduler *scheduler, bool stalled_only, double now) {
    struct job *job;
    TAILQ_FOREACH_REVERSE(job, &scheduler->jobs, job_list, link) {
        bool stalled = job->scheduling.paused_since > 0 && now - job->scheduling.paused_since >= STALL_SECONDS;
        if (job->running && (stalled || !stalled_only)) return job;
    }
    return NULL;
}

static bool has_pages_for(const struct scheduler *scheduler, const struct job *job) {
    return kv_cache_pages_needed(&scheduler->cache, job, job_goal(job)) <= page_pool_available(&scheduler->cache.pool);
}

static void grow(struct scheduler *scheduler, struct job *job, double now) {
    while (job->running && !has_pages_for(scheduler, job)) {
        struct job *stalled = youngest(scheduler, true, now);
        preempt(scheduler, stalled ? stalled : youngest(scheduler, false, now));
    }
    if (job->running) kv_cache_extend(&scheduler->cache, job, job_goal(job));
}

/* Sets each job's `peers`. */
static void count_peers(struct scheduler *scheduler) {
    struct job *job;
    int count = 0;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (job->running) scheduler->chosen[count++] = job;
    }
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        job->scheduling.peers = 0;
        for (int i = 0; i < count; i++) job->scheduling.peers += scheduler->chosen[i]->client == job->client;
    }
}

static bool is_in_line(const struct job *job) {
    return !job->running && job->scheduling.paused_since == 0 && !job->scheduling.follows;
}

/* The oldest waiting job of a client with the fewest running ones. */
static struct job *next_in_line(struct scheduler *scheduler) {
    struct job *job, *best = NULL;
    common_prefix_update(&scheduler->cache, &scheduler->capacity, &scheduler->jobs);
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (!is_in_line(job)) continue;
        if (!best) count_peers(scheduler);
        if (!best || job->scheduling.peers < best->scheduling.peers) best = job;
    }
    return best;
}

/* The youngest job of the client with the most, if that client would still have as many as `waiting`'s. */
static struct job *over_share(struct scheduler *scheduler, const struct job *waiting) {
    struct job *job, *victim = NULL;
    count_peers(scheduler);
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (job->running &&
            job->scheduling.peers >= (victim ? victim->scheduling.peers : waiting->scheduling.peers + 2))
            victim = job;
    }
    return victim;
}

static int max_running(const struct scheduler *scheduler) {
    return scheduler->long_pass.job ? scheduler->long_pass.max_running : scheduler->capacity.sequences;
}

/* If so many jobs and pages were given up first. */
static bool would_fit(const struct scheduler *scheduler, const struct job *job, int jobs, int pages) {
    const struct page_pool *pool = &scheduler->cache.pool;
    int limit = scheduler->capacity.running_pages ? scheduler->capacity.running_pages : pool->count;
    int held = pool->count - page_pool_available(pool) - pages;
    return scheduler->running - jobs < max_running(scheduler) &&
           held + kv_cache_pages_needed(&scheduler->cache, job, job_goal(job)) <= limit;
}

static bool fits(const struct scheduler *scheduler, const struct job *job) {
    return would_fit(scheduler, job, 0, 0);
}

/* Adds to the references of a job's pages, and returns how many are then at 0. */
static int add_references(struct scheduler *scheduler, const struct job *job, int change) {
    int unheld = 0;
    for (int i = 0; i < job->kv.page_count; i++)
        unheld += !(scheduler->cache.pool.pages[job->kv.pages[i]].references += change);
    return unheld;
}

/* The youngest of the jobs that have passed `waiting`, if it would fit without them all. Pages may be shared among
 * them, with it and with others, so their references are taken away for the question. */
static struct job *in_the_way(struct scheduler *scheduler, struct job *waiting) {
    struct job *victim = NULL;
    int jobs = 0, pages = 0;
    for (struct job *job = waiting; (job = TAILQ_NEXT(job, link));)
        if (job->scheduling.backfilled) victim = job, jobs++, pages += add_references(scheduler, job, -1);
    bool helps = victim && would_fit(scheduler, waiting, jobs, pages);
    for (struct job *job = waiting; (job = TAILQ_NEXT(job, link));)
        if (job->scheduling.backfilled) add_references(scheduler, job, 1);
    return helps ? victim : NULL;
}

static void start(struct scheduler *scheduler, struct job *job, double now) {
    kv_cache_admit(&scheduler->cache, job);
    scheduler->running++;
    job->running = true;
    if (job->accounting.admitted == 0) job->accounting.admitted = now;
}

static bool admit(struct scheduler *scheduler, struct job *job, double now) {
    while (!fits(scheduler, job)) {
        struct job *other = youngest(scheduler, true, now);
        if (!other && !(other = in_the_way(scheduler, job)) && !(other = over_share(scheduler, job))) return false;
        preempt(scheduler, other);
    }
    start(scheduler, job, now);
    return true;
}

static void backfill(struct scheduler *scheduler, struct job *waiting, double now) {
    int lookups = BACKFILL_LOOKUPS;
    for (struct job *job = waiting; scheduler->running < max_running(scheduler) && (job = TAILQ_NEXT(job, link));) {
        int allowed = job_goal(waiting) / BACKFILL_PARTS - waiting->scheduling.passed_by;
        if (!is_in_line(job) || (job_goal(job) > allowed && lookups-- <= 0)) continue;
        int tokens = job_goal(job) - kv_cache_matched_tokens(&scheduler->cache, job);
        if (tokens > allowed || !fits(scheduler, job)) continue;
        start(scheduler, job, now);
        job->scheduling.backfilled = true;
        waiting->scheduling.passed_by += tokens;
        common_prefix_update(&scheduler->cache, &scheduler->capacity, &scheduler->jobs);
    }
}

static bool is_held(const struct job *job, double now) {
    return job->paused ||
           (job->awaits_mask && (job->scheduling.missed_mask || now - job->scheduling.mask_asked >= STALL_SECONDS));
}

void scheduler_assign_pages(struct scheduler *scheduler, double now) {
    struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        job->scheduling.paused_since = !is_held(job, now)                 ? 0
                                       : job->scheduling.paused_since > 0 ? job->scheduling.paused_since
                                                                          : now;
        if (job->running && job != scheduler->long_pass.job) kv_cache_commit(&scheduler->cache, job);
    }
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (!job->running || job->scheduling.paused_since > 0 || job == scheduler->long_pass.job) continue;
        kv_cache_match_prefix(&scheduler->cache, job);
        grow(scheduler, job, now);
    }
    while ((job = next_in_line(scheduler)) && admit(scheduler, job, now)) continue;
    scheduler->blocked = job != NULL;
    if (job) backfill(scheduler, job, now);
    TAILQ_FOREACH(job, &scheduler->jobs, link) job->scheduling.waited |= !job->running;
}
