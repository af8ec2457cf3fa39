/* Pinned workers that share out one job at a time. They spin briefly between jobs and then sleep. */
#pragma once

#include <stdint.h>

#include "daemon/placement/workers.h"
#include "proto/support/error.h"

struct pool;

/* Units `first` to `end` of one shard's work. */
struct task {
    int worker, shard;
    int64_t first, end;
};

typedef void (*task_function)(void *context, struct task task);

/* The calling thread becomes worker 0. */
struct pool *pool_create(const struct workers *workers, int shards, struct error *error);
void pool_destroy(struct pool *pool);

/* Runs units[shard] units on each shard's own workers, and returns when all are done. Tasks shrink towards the end, and
 * none has more than `max` units. */
void pool_run_shards(struct pool *pool, const int64_t *units, int64_t max, task_function function, void *context);

/* Likewise for work that any worker may do. */
void pool_run(struct pool *pool, int64_t units, int64_t max, task_function function, void *context);

/* Worker 0's seconds in jobs: at its own tasks, and then until the others have done theirs. */
struct pool_times {
    int64_t jobs;
    double working, waiting;
};

/* From now on, each job is added to `times`, unless that is NULL. */
void pool_time(struct pool *pool, struct pool_times *times);
