/* How fast the workers can read memory, and multiply. */
#include <math.h>

#include "daemon/backend/cpu/profiler.h"
#include "daemon/backend/cpu/state.h"
#include "proto/support/clock.h"

enum { READ_UNIT = 1 << 16, WORKER_READ_BYTES = 512 << 20, READ_AHEAD = 4096, WORKER_BURSTS = 32, TRIES = 5 };

struct probe {
    const struct cpu *cpu;
    enum input_form form;
    atomic_llong total;
};

static void read_task(void *context, struct task task) {
    struct probe *probe = context;
    const char *shard = (const char *)probe->cpu->setup.weights + probe->cpu->setup.plan->shard[task.shard].offset;
    const char *end = shard + task.end * READ_UNIT;
    for (const char *line = shard + task.first * READ_UNIT; line < end; line += LINE_BYTES) {
        if (end - line > READ_AHEAD) __builtin_prefetch(line + READ_AHEAD, 0, 2);
        (void)*(const volatile char *)line;
    }
    probe->total += (task.end - task.first) * READ_UNIT;
}

static void burst_task(void *context, struct task task) {
    struct probe *probe = context;
    for (int64_t i = task.first; i < task.end; i++) probe->total += probe->cpu->kernels->burst[probe->form]();
}

static double best_rate(struct cpu *cpu, task_function function, enum input_form form) {
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        struct probe probe = {cpu, form, 0};
        double start = clock_seconds();
        pool_run_shards(cpu->pool, cpu->units, INT32_MAX, function, &probe);
        best = fmax(best, (double)atomic_load(&probe.total) / (clock_seconds() - start));
    }
    return best;
}

struct cpu_limits cpu_measure_limits(struct backend *backend) {
    struct cpu *cpu = cpu_of(backend);
    int64_t workers = ceil_div(cpu->setup.workers->count, cpu->shards);
    for (int s = 0; s < cpu->shards; s++)
        cpu->units[s] = min64(cpu->setup.plan->shard[s].size, workers * WORKER_READ_BYTES) / READ_UNIT;
    struct cpu_limits limits = {.read = best_rate(cpu, read_task, INPUT_F32)};
    for (int s = 0; s < cpu->shards; s++) cpu->units[s] = workers * WORKER_BURSTS;
    for (int form = 0; form < INPUT_FORM_COUNT; form++) limits.matmul[form] = best_rate(cpu, burst_task, form);
    return limits;
}
