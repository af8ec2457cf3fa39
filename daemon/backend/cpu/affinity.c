/* A worker that is preempted inside a task holds up all others for a time slice, which is as long as dozens of decode
 * jobs. The kernel will not move it, since the others' spinning makes their cores look busy. So whoever waits for a
 * thread whose CPU clock stands still moves it to the waiter's own core, and gets out of its way. */
#include "daemon/backend/cpu/affinity.h"

#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/backend/futex.h"

/* Most waits are shorter than the first. The second is the least time between two readings of a clock. */
#define FIRST_CHECK_SECONDS 30e-6
#define CHECK_SECONDS 10e-6

enum { MAX_CPUS = 8192 };
enum loan { LOAN_NONE, LOAN_OPEN /* the worker is on worker 0's core */, LOAN_DONE /* and waits to be moved back */ };

struct cpu_mask {
    cpu_set_t sets[MAX_CPUS / CPU_SETSIZE];
};

struct worker_core {
    _Alignas(128) atomic_bool in_tasks;
    atomic_uint loan;
    atomic_int cpu; /* changed under `moving` */
    pthread_t thread;
    clockid_t clock;
    int64_t seen_by_leader, seen_of_leader; /* the last readings of this worker's clock, and by it of worker 0's */
};

struct affinity {
    int count;
    int leader_stat; /* worker 0's file in /proc */
    struct cpu_mask allowed;
    atomic_flag moving;
    struct worker_core workers[];
};

struct affinity *affinity_create(int count) {
    size_t bytes = sizeof(struct affinity) + count * sizeof(struct worker_core);
    struct affinity *affinity = aligned_alloc(_Alignof(struct affinity), bytes);
    if (!affinity) return NULL;
    memset(affinity, 0, bytes);
    affinity->count = count;
    affinity->leader_stat = open("/proc/thread-self/stat", O_RDONLY | O_CLOEXEC);
    sched_getaffinity(0, sizeof affinity->allowed, affinity->allowed.sets);
    return affinity;
}

void affinity_destroy(struct affinity *affinity) {
    if (affinity && affinity->leader_stat >= 0) close(affinity->leader_stat);
    free(affinity);
}

/* A thread that cannot be moved still works. */
static void move(const struct affinity *affinity, const struct worker_core *worker, int cpu) {
    struct cpu_mask mask = {0};
    if (cpu >= 0) CPU_SET_S(cpu, sizeof mask, mask.sets);
    pthread_setaffinity_np(worker->thread, sizeof mask, cpu >= 0 ? mask.sets : affinity->allowed.sets);
}

void affinity_add(struct affinity *affinity, int worker, pthread_t thread, int cpu) {
    struct worker_core *core = &affinity->workers[worker];
    core->thread = thread;
    core->cpu = cpu;
    pthread_getcpuclockid(thread, &core->clock);
    if (cpu >= 0) move(affinity, core, cpu);
}

void affinity_begin_tasks(struct affinity *affinity, int worker) {
    atomic_store_explicit(&affinity->workers[worker].in_tasks, true, memory_order_relaxed);
}

/* `in_tasks` and `loan` are sequentially consistent: either this sees the loan, or the lender sees that it is needless.
 */
void affinity_end_tasks(struct affinity *affinity, int worker) {
    struct worker_core *core = &affinity->workers[worker];
    unsigned open = LOAN_OPEN;
    core->in_tasks = false;
    if (core->loan != LOAN_OPEN || !atomic_compare_exchange_strong(&core->loan, &open, LOAN_DONE)) return;
    futex_wake(&core->loan);
    while (core->loan == LOAN_DONE) futex_wait(&core->loan, LOAN_DONE);
}

/* Checks grow rarer in a long wait, as for a prompt's tasks. */
static bool is_due(struct stall_timer *timer, double now) {
    if (timer->began == 0) *timer = (struct stall_timer){now, now + FIRST_CHECK_SECONDS, 0};
    if (now < timer->due) return false;
    timer->due = now + fmax(CHECK_SECONDS, (now - timer->began) / 8);
    timer->checks++;
    return true;
}

static bool stands_still(const struct worker_core *worker, int64_t *seen, const struct stall_timer *timer) {
    struct timespec time;
    if (clock_gettime(worker->clock, &time)) return false;
    int64_t before = *seen;
    *seen = time.tv_sec * 1000000000 + time.tv_nsec;
    return timer->checks > 1 && *seen == before;
}

static void lend_core(struct affinity *affinity, struct worker_core *worker) {
    move(affinity, worker, sched_getcpu());
    worker->loan = LOAN_OPEN;
    while (worker->in_tasks && worker->loan == LOAN_OPEN) futex_wait(&worker->loan, LOAN_OPEN);
    move(affinity, worker, worker->cpu);
    if (atomic_exchange(&worker->loan, LOAN_NONE) == LOAN_DONE) futex_wake(&worker->loan);
}

void affinity_help_workers(struct affinity *affinity, struct stall_timer *timer, double now) {
    if (!is_due(timer, now)) return;
    for (struct worker_core *worker = affinity->workers + 1; worker < affinity->workers + affinity->count; worker++)
        if (worker->in_tasks && stands_still(worker, &worker->seen_by_leader, timer)) lend_core(affinity, worker);
}

/* It also stands still while it sleeps, as between requests. The state follows the thread's name, in brackets. */
static bool leader_is_runnable(const struct affinity *affinity) {
    char line[64] = {0};
    const char *name_end = pread(affinity->leader_stat, line, sizeof line - 1, 0) > 0 ? strrchr(line, ')') : NULL;
    return name_end && name_end[1] && name_end[2] == 'R';
}

bool affinity_help_leader(struct affinity *affinity, int worker, struct stall_timer *timer, double now) {
    struct worker_core *leader = affinity->workers, *own = &affinity->workers[worker];
    if (!is_due(timer, now) || !stands_still(leader, &own->seen_of_leader, timer) || !leader_is_runnable(affinity) ||
        atomic_flag_test_and_set(&affinity->moving))
        return false;
    move(affinity, leader, sched_getcpu());
    if (own->cpu >= 0 && leader->cpu >= 0)
        own->cpu = atomic_exchange(&leader->cpu, own->cpu);
    else
        move(affinity, leader, leader->cpu);
    atomic_flag_clear(&affinity->moving);
    move(affinity, own, own->cpu);
    return true;
}
