/* DFlash2's convolution on the CPU. */
#include "daemon/backend/cpu/state.h"

static void convolve_task(void *context, struct task task) {
    const struct block_convolution *job = context;
    for (int64_t row = task.first; row < task.end; row++)
        for (int64_t channel = 0; channel < job->width; channel++) block_convolve(job, row, channel);
}

void cpu_convolve_block(struct backend *backend, const struct convolution_operands *o) {
    struct cpu *cpu = cpu_of(backend);
    struct block_convolution job = o->convolution;
    if (o->bases) job.base = cpu_matrix(cpu, o->bases, plan_pieces(cpu->setup.plan, o->bases, o->base)).panels;
    job.block_of = cpu->step->first_page;
    cpu_for_rows(cpu, job.rows, (int64_t)job.taps * job.width, convolve_task, &job);
}
