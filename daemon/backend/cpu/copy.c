/* Copies and sums of floats on their way to and from other devices. */
#include <string.h>

#include "daemon/backend/cpu/state.h"

enum { COPY_UNIT = 4096 };

struct copy {
    const struct cpu_kernels *kernels;
    const float *from;
    float *to;
    int64_t count;
    bool add;
};

static void copy_task(void *context, struct task task) {
    const struct copy *copy = context;
    int64_t first = task.first * COPY_UNIT, count = min64(task.end * COPY_UNIT, copy->count) - first;
    if (copy->add)
        copy->kernels->accumulate(copy->from + first, 1, copy->to + first, count);
    else
        memcpy(copy->to + first, copy->from + first, count * sizeof(float));
}

void cpu_copy(struct backend *backend, const float *from, float *to, int64_t count, bool add) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, ceil_div(count, COPY_UNIT), COPY_UNIT, copy_task,
                 &(struct copy){cpu->kernels, from, to, count, add});
}

struct row_copy {
    struct copy row;
    const int32_t *index;
};

static void row_task(void *context, struct task task) {
    const struct row_copy *job = context;
    const struct copy *row = &job->row;
    for (int64_t i = task.first; i < task.end; i++) {
        int64_t packed = i * row->count, spread = job->index[i] * row->count;
        if (row->add)
            row->kernels->accumulate(row->from + packed, 1, row->to + spread, row->count);
        else
            memcpy(row->to + packed, row->from + spread, row->count * sizeof(float));
    }
}

void cpu_gather(struct backend *backend, const float *from, const int32_t *index, int rows, int64_t width, float *to) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, rows, width, row_task, &(struct row_copy){{cpu->kernels, from, to, width, false}, index});
}

void cpu_scatter_add(struct backend *backend, const float *from, const int32_t *index, int rows, int64_t width,
                     float *to) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, rows, width, row_task, &(struct row_copy){{cpu->kernels, from, to, width, true}, index});
}
