/* Copies and sums of floats on their way to and from other devices. */
#include <string.h>

#include "daemon/backend/cpu/state.h"
#include "kernels/cpu/half_rows.h"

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

struct half_copy {
    struct copy all;
    struct half_rows shape;
};

static void pack_task(void *context, struct task task) {
    const struct half_copy *job = context;
    for (int64_t row = task.first; row < task.end; row++)
        half_row_pack(job->all.kernels, job->shape, job->all.from + row * job->shape.stride,
                      job->all.to + row * half_rows_stride(job->shape));
}

static void unpack_task(void *context, struct task task) {
    const struct half_copy *job = context;
    for (int64_t row = task.first; row < task.end; row++)
        half_row_unpack(job->all.kernels, job->shape, job->all.from + row * half_rows_stride(job->shape),
                        job->all.to + row * job->shape.stride, job->all.add);
}

void cpu_pack_rows(struct backend *backend, const struct half_rows *shape, const float *from, float *packed) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, shape->rows, shape->width, pack_task,
                 &(struct half_copy){{.kernels = cpu->kernels, .from = from, .to = packed}, *shape});
}

void cpu_unpack_rows(struct backend *backend, const struct half_rows *shape, const float *packed, float *to, bool add) {
    struct cpu *cpu = cpu_of(backend);
    cpu_for_rows(cpu, shape->rows, shape->width, unpack_task,
                 &(struct half_copy){{.kernels = cpu->kernels, .from = packed, .to = to, .add = add}, *shape});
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
