/* Which core each worker runs on, and handing a core to a worker that another program has preempted. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

struct affinity;

/* For `count` workers, of which the calling thread is worker 0. NULL for lack of memory. */
struct affinity *affinity_create(int count);
void affinity_destroy(struct affinity *affinity);

/* Before the worker's first task. A `cpu` of -1 leaves it to the kernel. */
void affinity_add(struct affinity *affinity, int worker, pthread_t thread, int cpu);

/* A worker other than 0 calls these around each stretch in which it may hold a task. */
void affinity_begin_tasks(struct affinity *affinity, int worker);
void affinity_end_tasks(struct affinity *affinity, int worker);

/* The times of one wait in a spin loop. Start with zeros. */
struct stall_timer {
    double began, due;
    int checks;
};

/* For worker 0, while it waits for the others' tasks: lets any that is preempted finish on worker 0's core. */
void affinity_help_workers(struct affinity *affinity, struct stall_timer *timer, double now);

/* For an idle worker: if worker 0 is preempted, the two swap cores. True if they did. */
bool affinity_help_leader(struct affinity *affinity, int worker, struct stall_timer *timer, double now);
