/* The worker pool.
 *
 * A job ends when its tasks are done, not when every worker has seen it, so a worker that is asleep or descheduled
 * delays nobody. A worker reads the job only after it has drawn a ticket, which keeps the job alive. */
#include "daemon/backend/cpu/pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/arithmetic.h"
#include "proto/support/clock.h"

/* Long enough to span a GPU's attention, or the sampler between two tokens. */
#define SPIN_SECONDS 0.003

/* Tasks come in rounds of one for each worker. A round takes half of what is left, or `most` units a task. */
struct queue {
    _Alignas(128) atomic_llong tickets; /* left to draw; negative once late workers have tried */
    int64_t ticket_count, units, most, workers;
};

struct worker {
    struct pool *pool;
    pthread_t thread;
    int index, shard;
};

struct pool {
    _Alignas(128) atomic_uint generation;
    task_function function;
    void *context;
    atomic_bool stopping;
    _Alignas(128) atomic_llong unfinished; /* tasks */
    _Alignas(128) atomic_int sleepers;
    int count, started, shards;
    bool crowded;
    struct queue *queues; /* [shards + 1]; the last is for any worker */
    struct worker *workers;
};

/* Returns the number of tasks. Where `ticket` is one of them, returns early with its units in `task`. */
static int64_t schedule(const struct queue *queue, int64_t ticket, struct task *task) {
    int64_t workers = queue->workers, done = 0, tasks = 0;
    while (done < queue->units) {
        int64_t left = queue->units - done, size = workers == 1 ? left : ceil_div(left, 2 * workers), rounds = 1;
        if (size > queue->most) {
            size = queue->most;
            rounds = max64(1, left / (size * workers) - 1);
        }
        int64_t count = min64(rounds * workers, ceil_div(left, size));
        if (ticket < tasks + count) {
            task->first = done + (ticket - tasks) * size;
            task->end = min64(task->first + size, queue->units);
            break;
        }
        done += count * size;
        tasks += count;
    }
    return tasks;
}

static int64_t drain(struct pool *pool, int shard, int worker) {
    struct queue *queue = &pool->queues[shard];
    for (int64_t done = 0;; done++) {
        if (atomic_load_explicit(&queue->tickets, memory_order_relaxed) <= 0) return done;
        int64_t left = atomic_fetch_sub_explicit(&queue->tickets, 1, memory_order_acquire);
        if (left <= 0) return done;
        struct task task = {.worker = worker, .shard = shard < pool->shards ? shard : 0};
        schedule(queue, queue->ticket_count - left, &task);
        pool->function(pool->context, task);
    }
}

static void work(const struct worker *worker) {
    struct pool *pool = worker->pool;
    int64_t done = drain(pool, pool->shards, worker->index);
    for (int shard = worker->shard; shard < pool->shards; shard += pool->count)
        done += drain(pool, shard, worker->index);
    if (done) atomic_fetch_sub_explicit(&pool->unfinished, done, memory_order_release);
}

static bool spin_for_job(struct pool *pool, unsigned seen) {
    double deadline = 0;
    for (unsigned turn = 1; atomic_load_explicit(&pool->generation, memory_order_acquire) == seen; turn++) {
        spin_pause();
        if (turn % 256) continue;
        if (deadline == 0) deadline = clock_seconds() + SPIN_SECONDS;
        if (pool->crowded || clock_seconds() > deadline) return false;
    }
    return true;
}

static void *serve(void *argument) {
    struct worker *worker = argument;
    struct pool *pool = worker->pool;
    for (;;) {
        unsigned seen = atomic_load(&pool->generation);
        if (atomic_load(&pool->stopping)) return NULL;
        work(worker);
        if (spin_for_job(pool, seen)) continue;
        atomic_fetch_add(&pool->sleepers, 1);
        syscall(SYS_futex, &pool->generation, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        atomic_fetch_sub(&pool->sleepers, 1);
    }
}

/* Both atomics are sequentially consistent: either this sees the sleeper, or its futex sees the new generation. */
static void announce(struct pool *pool) {
    atomic_fetch_add(&pool->generation, 1);
    if (atomic_load(&pool->sleepers)) syscall(SYS_futex, &pool->generation, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void run(struct pool *pool, struct queue *queues, const int64_t *units, int count, int64_t most,
                task_function function, void *context) {
    pool->function = function;
    pool->context = context;
    int64_t tasks = 0;
    for (int q = 0; q < count; q++) {
        queues[q].units = units[q];
        queues[q].most = max64(most, 1);
        tasks += queues[q].ticket_count = schedule(&queues[q], INT64_MAX, &(struct task){0});
    }
    atomic_store_explicit(&pool->unfinished, tasks, memory_order_relaxed);
    for (int q = 0; q < count; q++)
        atomic_store_explicit(&queues[q].tickets, queues[q].ticket_count, memory_order_release);
    announce(pool);
    work(&pool->workers[0]);
    for (unsigned turn = 0; atomic_load_explicit(&pool->unfinished, memory_order_acquire); turn++) {
        if (pool->crowded || turn > 4096)
            sched_yield();
        else
            spin_pause();
    }
}

void pool_run_shards(struct pool *pool, const int64_t *units, int64_t most, task_function function, void *context) {
    run(pool, pool->queues, units, pool->shards, most, function, context);
}

void pool_run(struct pool *pool, int64_t units, int64_t most, task_function function, void *context) {
    run(pool, &pool->queues[pool->shards], &units, 1, most, function, context);
}

/* A thread that cannot be pinned still works. */
static void pin(pthread_t thread, int cpu) {
    cpu_set_t *set = cpu < 0 ? NULL : CPU_ALLOC(cpu + 1);
    if (!set) return;
    CPU_ZERO_S(CPU_ALLOC_SIZE(cpu + 1), set);
    CPU_SET_S(cpu, CPU_ALLOC_SIZE(cpu + 1), set);
    pthread_setaffinity_np(thread, CPU_ALLOC_SIZE(cpu + 1), set);
    CPU_FREE(set);
}

static bool start_workers(struct pool *pool, const struct workers *workers, struct error *error) {
    for (int w = 0; w < pool->count; w++) {
        pool->workers[w] = (struct worker){.pool = pool, .index = w, .shard = workers->place[w].shard};
        for (int shard = workers->place[w].shard; shard < pool->shards; shard += pool->count)
            pool->queues[shard].workers++;
    }
    pool->queues[pool->shards].workers = pool->count;
    for (; pool->started < pool->count; pool->started++) {
        struct worker *worker = &pool->workers[pool->started];
        int status = pthread_create(&worker->thread, NULL, serve, worker);
        if (status)
            return fail(error, "cannot start worker %d of %d: %s; lower --threads", pool->started + 1, pool->count,
                        strerror(status));
        pthread_setname_np(worker->thread, "kmoe-worker");
        pin(worker->thread, workers->place[pool->started].cpu);
    }
    pin(pthread_self(), workers->place[0].cpu);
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
        pool->queues = take_lines((shards + 1) * sizeof *pool->queues);
        pool->workers = calloc(workers->count, sizeof *pool->workers);
    }
    if (pool && pool->queues && pool->workers ? start_workers(pool, workers, error) : fail_memory(error)) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(struct pool *pool) {
    if (!pool) return;
    atomic_store(&pool->stopping, true);
    announce(pool);
    for (int w = 1; w < pool->started; w++) pthread_join(pool->workers[w].thread, NULL);
    free(pool->queues);
    free(pool->workers);
    free(pool);
}
