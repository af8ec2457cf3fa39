/* The worker pool.
 *
 * A job ends when its tasks are done, not when every worker has seen it, so a worker that is asleep or descheduled
 * between jobs delays nobody; affinity.c sees to one that is descheduled inside a task. A worker reads the job only
 * after it has drawn a ticket, which keeps the job alive.
 *
 * A line that every worker wrote would take longer to pass among 100 cores than a decode step's job does. So workers
 * form teams, each with its share of a job in a queue of its own. Whoever runs out helps the other teams, which also
 * shares the work by speed among unequal cores. */
#include "daemon/backend/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/backend/cpu/affinity.h"
#include "daemon/backend/futex.h"
#include "daemon/backend/spin.h"
#include "kernels/arithmetic.h"
#include "proto/support/clock.h"

/* Long enough to span a GPU's attention, or the sampler between two tokens. */
#define SPIN_SECONDS 0.003

enum { TEAM_WORKERS = 8 };

/* Tasks come in rounds of one for each worker. A round takes half of what is left, or `max` units a task. */
struct queue {
    _Alignas(128) atomic_llong tickets; /* left to draw; negative once late workers have tried */
    int64_t ticket_count, first, units, max, workers;
    bool alone;                            /* one worker has all of the job, or of its shard's part */
    _Alignas(128) atomic_llong unfinished; /* tasks */
};

enum work_kind { FOR_SHARDS, FOR_ANYONE };

struct team {
    struct queue queues[2]; /* by kind, since a late worker cannot know which kind of job has begun */
    int shard;
    int before[2], among[2]; /* workers: in the teams before it, and in all that share a job with it */
};

struct worker {
    struct pool *pool;
    pthread_t thread;
    int index, shard, team;
};

struct pool {
    _Alignas(128) atomic_uint generation;
    task_function function;
    void *context;
    atomic_bool stopping;
    _Alignas(128) atomic_int sleepers;
    int count, started, shards, team_count;
    bool crowded;
    struct team *teams;
    struct worker *workers;
    struct affinity *affinity;
    struct pool_times *times;
};

/* Returns the number of tasks. Where `ticket` is one of them, returns early with its units in `task`. */
static int64_t schedule(const struct queue *queue, int64_t ticket, struct task *task) {
    int64_t workers = queue->workers, done = 0, tasks = 0;
    while (done < queue->units) {
        int64_t left = queue->units - done, size = queue->alone ? left : ceil_div(left, 2 * workers), rounds = 1;
        if (size > queue->max) {
            size = queue->max;
            rounds = max64(1, left / (size * workers) - 1);
        }
        int64_t count = min64(rounds * workers, ceil_div(left, size));
        if (ticket < tasks + count) {
            task->first = queue->first + done + (ticket - tasks) * size;
            task->end = min64(task->first + size, queue->first + queue->units);
            break;
        }
        done += count * size;
        tasks += count;
    }
    return tasks;
}

static void drain(struct pool *pool, struct queue *queue, struct task task) {
    int64_t done = 0;
    for (; atomic_load_explicit(&queue->tickets, memory_order_relaxed) > 0; done++) {
        int64_t left = atomic_fetch_sub_explicit(&queue->tickets, 1, memory_order_acquire);
        if (left <= 0) break;
        schedule(queue, queue->ticket_count - left, &task);
        pool->function(pool->context, task);
    }
    if (done) atomic_fetch_sub_explicit(&queue->unfinished, done, memory_order_release);
}

static bool serves(const struct worker *worker, int shard) {
    return shard == worker->shard || (shard > worker->shard && (shard - worker->shard) % worker->pool->count == 0);
}

static void work(const struct worker *worker) {
    struct pool *pool = worker->pool;
    for (int i = 0, at = worker->team; i < pool->team_count; i++, at = at + 1 < pool->team_count ? at + 1 : 0) {
        struct team *team = &pool->teams[at];
        drain(pool, &team->queues[FOR_ANYONE], (struct task){.worker = worker->index});
        if (serves(worker, team->shard))
            drain(pool, &team->queues[FOR_SHARDS], (struct task){.worker = worker->index, .shard = team->shard});
    }
}

/* Worker 0 swaps cores only within its team, whose cores are alike and on its node. */
static bool spin_for_job(const struct worker *worker, unsigned seen) {
    struct pool *pool = worker->pool;
    struct stall_timer timer = {0};
    double deadline = 0;
    for (unsigned turn = 1; atomic_load_explicit(&pool->generation, memory_order_acquire) == seen; turn++) {
        spin_pause();
        if (turn % 256) continue;
        double now = clock_seconds();
        if (deadline == 0) deadline = now + SPIN_SECONDS;
        if (pool->crowded || now > deadline) return false;
        if (seen && worker->team == pool->workers[0].team &&
            affinity_help_leader(pool->affinity, worker->index, &timer, now))
            return false;
    }
    return true;
}

static void *serve(void *argument) {
    struct worker *worker = argument;
    struct pool *pool = worker->pool;
    for (;;) {
        unsigned seen = atomic_load(&pool->generation);
        if (atomic_load(&pool->stopping)) return NULL;
        affinity_begin_tasks(pool->affinity, worker->index);
        work(worker);
        affinity_end_tasks(pool->affinity, worker->index);
        if (spin_for_job(worker, seen)) continue;
        atomic_fetch_add(&pool->sleepers, 1);
        futex_wait(&pool->generation, seen);
        atomic_fetch_sub(&pool->sleepers, 1);
    }
}

/* Both atomics are sequentially consistent: either this sees the sleeper, or its futex sees the new generation. */
static void announce(struct pool *pool) {
    atomic_fetch_add(&pool->generation, 1);
    if (atomic_load(&pool->sleepers)) futex_wake(&pool->generation);
}

static void publish(struct team *team, enum work_kind kind, int64_t units, int64_t max) {
    struct queue *queue = &team->queues[kind];
    queue->first = units * team->before[kind] / team->among[kind];
    queue->units = units * (team->before[kind] + queue->workers) / team->among[kind] - queue->first;
    queue->max = max64(max, 1);
    queue->ticket_count = schedule(queue, INT64_MAX, &(struct task){0});
    atomic_store_explicit(&queue->unfinished, queue->ticket_count, memory_order_relaxed);
    atomic_store_explicit(&queue->tickets, queue->ticket_count, memory_order_release);
}

static void await(const struct pool *pool, struct queue *queue) {
    struct stall_timer timer = {0};
    for (unsigned turn = 1; atomic_load_explicit(&queue->unfinished, memory_order_acquire); turn++) {
        if (pool->crowded)
            sched_yield();
        else if (turn % 128)
            spin_pause();
        else
            affinity_help_workers(pool->affinity, &timer, clock_seconds());
    }
}

static void run(struct pool *pool, enum work_kind kind, const int64_t *units, int64_t max, task_function function,
                void *context) {
    pool->function = function;
    pool->context = context;
    for (struct team *team = pool->teams; team < pool->teams + pool->team_count; team++)
        publish(team, kind, units[kind == FOR_SHARDS ? team->shard : 0], max);
    announce(pool);
    double began = pool->times ? clock_seconds() : 0;
    work(&pool->workers[0]);
    double worked = pool->times ? clock_seconds() : 0;
    for (int t = 0; t < pool->team_count; t++) await(pool, &pool->teams[t].queues[kind]);
    if (!pool->times) return;
    pool->times->jobs++;
    pool->times->working += worked - began;
    pool->times->waiting += clock_seconds() - worked;
}

void pool_run_shards(struct pool *pool, const int64_t *units, int64_t max, task_function function, void *context) {
    run(pool, FOR_SHARDS, units, max, function, context);
}

void pool_run(struct pool *pool, int64_t units, int64_t max, task_function function, void *context) {
    run(pool, FOR_ANYONE, &units, max, function, context);
}

void pool_time(struct pool *pool, struct pool_times *times) {
    pool->times = times;
}

/* A shard's workers come in the order of their processors, so a team's are alike and near one another. */
static void form_teams(struct pool *pool) {
    int places = (int)max64(pool->count, pool->shards), placed = 0;
    for (int shard = 0; shard < pool->shards; shard++) {
        int among = 0, before = 0;
        for (int w = 0; w < pool->count; w++) among += serves(&pool->workers[w], shard);
        for (struct worker *worker = pool->workers; before < among; worker++) {
            if (!serves(worker, shard)) continue;
            int workers = (int)min64(TEAM_WORKERS, among - before);
            if (before % TEAM_WORKERS == 0)
                pool->teams[pool->team_count++] =
                    (struct team){.queues = {{.workers = workers, .alone = among == 1},
                                             {.workers = workers, .alone = pool->count == 1}},
                                  .shard = shard,
                                  .before = {before, placed},
                                  .among = {among, places}};
            worker->team = pool->team_count - 1;
            before++, placed++;
        }
    }
}

static bool start_workers(struct pool *pool, const struct workers *workers, struct error *error) {
    for (int w = 0; w < pool->count; w++)
        pool->workers[w] = (struct worker){.pool = pool, .index = w, .shard = workers->place[w].shard};
    form_teams(pool);
    for (; pool->started < pool->count; pool->started++) {
        struct worker *worker = &pool->workers[pool->started];
        int status = pthread_create(&worker->thread, NULL, serve, worker);
        if (status)
            return fail(error, "cannot start worker %d of %d: %s; lower --threads", pool->started + 1, pool->count,
                        strerror(status));
        pthread_setname_np(worker->thread, "kmoe-worker");
        affinity_add(pool->affinity, worker->index, worker->thread, workers->place[pool->started].cpu);
    }
    affinity_add(pool->affinity, 0, pthread_self(), workers->place[0].cpu);
    return true;
}

static void *take_lines(size_t bytes) {
    void *memory = aligned_alloc(128, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

struct pool *pool_create(const struct workers *workers, int shards, struct error *error) {
    struct pool *pool = take_lines(sizeof *pool);
    if (pool) {
        pool->count = workers->count;
        pool->started = 1;
        pool->shards = shards;
        pool->crowded = workers->crowded;
        pool->teams = take_lines((shards + workers->count / TEAM_WORKERS) * sizeof *pool->teams);
        pool->workers = calloc(workers->count, sizeof *pool->workers);
        pool->affinity = affinity_create(workers->count);
    }
    if (pool && pool->teams && pool->workers && pool->affinity ? start_workers(pool, workers, error)
                                                               : fail_memory(error))
        return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(struct pool *pool) {
    if (!pool) return;
    atomic_store(&pool->stopping, true);
    announce(pool);
    for (int w = 1; w < pool->started; w++) pthread_join(pool->workers[w].thread, NULL);
    affinity_destroy(pool->affinity);
    free(pool->teams);
    free(pool->workers);
    free(pool);
}
