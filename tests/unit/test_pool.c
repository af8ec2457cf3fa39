/* The worker pool: each unit runs once, on its own shard, and its writes are seen when the job returns. */
/* Marker: threads */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "daemon/backend/cpu/pool.h"
#include "daemon/backend/spin.h"
#include "proto/support/clock.h"
#include "tests/unit/close.h"
#include "tests/unit/noise.h"

enum { MAX_WORKERS = 35, MAX_SHARDS = 4, MAX_UNITS = 200 };

/* Nothing here is atomic, so that ThreadSanitizer checks the pool's own ordering. */
struct tally {
    int64_t max;
    int runs[MAX_SHARDS][MAX_UNITS], worker[MAX_SHARDS][MAX_UNITS];
    bool misshapen[MAX_WORKERS];
};

static void count_units(void *context, struct task task) {
    struct tally *tally = context;
    tally->misshapen[task.worker] |= task.end <= task.first || task.end - task.first > tally->max;
    for (int64_t unit = task.first; unit < task.end; unit++) {
        tally->runs[task.shard][unit]++;
        tally->worker[task.shard][unit] = task.worker;
    }
}

static void run_job(struct pool *pool, int count, int shards, bool by_shard) {
    struct tally tally = {.max = 1 + noise_below(40)};
    int64_t units[MAX_SHARDS] = {0};
    for (int s = 0; s < (by_shard ? shards : 1); s++) units[s] = noise_below(4) ? noise_below(MAX_UNITS) : 0;
    if (by_shard)
        pool_run_shards(pool, units, tally.max, count_units, &tally);
    else
        pool_run(pool, units[0], tally.max, count_units, &tally);
    for (int w = 0; w < count; w++) assert_false(tally.misshapen[w]);
    for (int s = 0; s < MAX_SHARDS; s++)
        for (int unit = 0; unit < MAX_UNITS; unit++) {
            assert_int_equal(tally.runs[s][unit], unit < units[s]);
            if (by_shard && unit < units[s]) assert_int_equal(tally.worker[s][unit] % shards, s % count);
        }
}

/* Workers fall asleep during the pause. */
static void run_jobs(int count, int shards, bool crowded) {
    struct worker_place places[MAX_WORKERS];
    for (int w = 0; w < count; w++) places[w] = (struct worker_place){.cpu = -1, .shard = w % shards};
    struct error error;
    struct pool *pool = pool_create(&(struct workers){count, places, crowded, 0}, shards, &error);
    assert_non_null(pool);
    for (int job = 0; job < (crowded || count <= 2 ? 200 : 20); job++) {
        if (job == 10) usleep(8000);
        run_job(pool, count, shards, job % 3);
    }
    pool_destroy(pool);
}

static void any_numbers_of_workers_and_shards(void **state) {
    (void)state;
    static const int cases[][2] = {{1, 1}, {1, 3}, {2, 1}, {2, 2}, {2, 3}, {3, 4}, {5, 1}, {5, 2}, {9, 1}, {35, 2}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        if (cases[i][0] < 10) run_jobs(cases[i][0], cases[i][1], false);
        run_jobs(cases[i][0], cases[i][1], true);
    }
}

enum { FAST_WORKERS = 8, UNEQUAL_WORKERS = 24, UNEQUAL_UNITS = 960, SLOWNESS = 3 };

/* Work is a sleep, so that any number of cores will do. */
static void work_unequally(void *context, struct task task) {
    usleep((task.end - task.first) * (task.worker < FAST_WORKERS ? 2000 : 2000 * SLOWNESS));
    ((int64_t *)context)[task.worker] += task.end - task.first;
}

/* By their speed, the fast third would do 60% of the work. */
static void fast_cores_take_more(void **state) {
    (void)state;
    struct worker_place places[UNEQUAL_WORKERS];
    for (int w = 0; w < UNEQUAL_WORKERS; w++) places[w] = (struct worker_place){.cpu = -1};
    struct error error;
    struct pool *pool = pool_create(&(struct workers){UNEQUAL_WORKERS, places, true, 0}, 1, &error);
    assert_non_null(pool);
    int64_t done[UNEQUAL_WORKERS] = {0}, by_fast = 0;
    pool_run_shards(pool, (int64_t[]){UNEQUAL_UNITS}, UNEQUAL_UNITS, work_unequally, done);
    pool_destroy(pool);
    for (int w = 0; w < FAST_WORKERS; w++) by_fast += done[w];
    print_message("the fast third did %.0f%% of the work\n", 100.0 * (double)by_fast / UNEQUAL_UNITS);
    assert_in_range(by_fast, UNEQUAL_UNITS * 2 / 5, UNEQUAL_UNITS);
}

/* Two pinned workers, and a busy thread on the core of one of them. */
struct contest {
    struct pool *pool;
    struct worker_place places[2];
    cpu_set_t allowed;
    pthread_t rival;
    atomic_bool over, began, moved;
    double deadline; /* it only keeps a broken pool from hanging the test */
};

static void *spin(void *argument) {
    while (!((struct contest *)argument)->over) spin_pause();
    return NULL;
}

static void begin_contest(struct contest *contest, int victim) {
    *contest = (struct contest){.deadline = clock_seconds() + 60};
    sched_getaffinity(0, sizeof contest->allowed, &contest->allowed);
    if (CPU_COUNT(&contest->allowed) < 2) skip();
    for (int cpu = 0, w = 0; w < 2; cpu++)
        if (CPU_ISSET(cpu, &contest->allowed)) contest->places[w++].cpu = cpu;
    cpu_set_t core = {0};
    CPU_SET(contest->places[victim].cpu, &core);
    assert_int_equal(pthread_create(&contest->rival, NULL, spin, contest), 0);
    assert_int_equal(pthread_setaffinity_np(contest->rival, sizeof core, &core), 0);
    struct error error;
    assert_non_null(contest->pool = pool_create(&(struct workers){2, contest->places, false, 0}, 1, &error));
}

static void end_contest(struct contest *contest) {
    contest->over = true;
    pthread_join(contest->rival, NULL);
    pool_destroy(contest->pool);
    sched_setaffinity(0, sizeof contest->allowed, &contest->allowed);
    assert_true(contest->moved);
}

/* Worker 1's task lasts until it runs on the core that worker 0 has. */
static void wait_to_be_moved(void *context, struct task task) {
    struct contest *contest = context;
    contest->began |= task.worker;
    while (!(task.worker ? contest->moved : contest->began) && clock_seconds() < contest->deadline)
        if (task.worker && sched_getcpu() != contest->places[1].cpu) contest->moved = true;
}

static void a_worker_that_is_preempted_in_a_task_gets_the_core_of_the_one_that_waits(void **state) {
    (void)state;
    struct contest contest;
    begin_contest(&contest, 1);
    pool_run(contest.pool, 2, 1, wait_to_be_moved, &contest);
    end_contest(&contest);
}

static void do_nothing(void *context, struct task task) {
    (void)context, (void)task;
}

static void worker_0_leaves_a_core_on_which_it_is_preempted(void **state) {
    (void)state;
    struct contest contest;
    begin_contest(&contest, 0);
    while (!contest.moved && clock_seconds() < contest.deadline) {
        pool_run(contest.pool, 2, 1, do_nothing, NULL);
        contest.moved = sched_getcpu() != contest.places[0].cpu;
    }
    end_contest(&contest);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_numbers_of_workers_and_shards), cmocka_unit_test(fast_cores_take_more),
        cmocka_unit_test(a_worker_that_is_preempted_in_a_task_gets_the_core_of_the_one_that_waits),
        cmocka_unit_test(worker_0_leaves_a_core_on_which_it_is_preempted)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
