/* Operations on each value of a buffer: a layer's output scale, and logit soft-capping. */
#include "daemon/backend/cpu/state.h"

enum { UNIT = 4096 };

struct elementwise_job {
    const struct cpu_kernels *kernels;
    float *values;
    int64_t count;
    float operand;
};

static void scale_task(void *context, struct task task) {
    const struct elementwise_job job = *(const struct elementwise_job *)context;
    for (int64_t i = task.first * UNIT; i < min64(task.end * UNIT, job.count); i++) job.values[i] *= job.operand;
}

void cpu_scale(struct backend *backend, float *values, int64_t count, const struct weight *scale) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, ceil_div(count, UNIT), UNIT, scale_task,
                 &(struct elementwise_job){cpu->kernels, values, count, *cpu_vector(cpu, scale)});
}

static void soft_cap_task(void *context, struct task task) {
    const struct elementwise_job *job = context;
    int64_t first = task.first * UNIT;
    job->kernels->soft_cap(job->values + first, job->operand, min64(task.end * UNIT, job->count) - first);
}

void cpu_soft_cap(struct backend *backend, float *values, int64_t count, float cap) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, ceil_div(count, UNIT), UNIT, soft_cap_task,
                 &(struct elementwise_job){cpu->kernels, values, count, cap});
}
