/* Gated DeltaNet on the CPU. A unit is one value head of one sequence. */
#include <string.h>

#include "daemon/backend/cpu/state.h"

static float *head_state(const struct layer_job *job, int32_t slot, int head) {
    const struct layer_cache *cache = &job->cpu->cache[job->layer];
    return cache->states + slot * cache->state_floats + head * delta_head_floats(&job->cpu->d->delta);
}

/* The tokens up to each save are computed in that save's slot. */
static void gdn_head(const struct layer_job *job, struct query_block run, int head, float *scratch) {
    const struct cpu *cpu = job->cpu;
    const struct step *step = cpu->step;
    const struct delta_shape *shape = &cpu->d->delta;
    const struct weight *const *of = cpu->d->layer[job->layer].of;
    int64_t bytes = delta_head_floats(shape) * 4, width = (int64_t)shape->value_heads * shape->value_dim;
    for (int first = run.first, last = first; first < run.first + run.count; first = ++last) {
        while (step->state_to[last] < 0) last++;
        float *state = head_state(job, step->state_to[last], head);
        if (step->state_from[first] < 0)
            memset(state, 0, bytes);
        else if (step->state_from[first] != step->state_to[last])
            memcpy(state, head_state(job, step->state_from[first], head), bytes);
        int64_t row = first - job->range.first;
        cpu->kernels->gated_delta_net(&(struct gdn_operands){
            .shape = *shape,
            .head = head,
            .tokens = last + 1 - first,
            .rows = cpu->backend.activations.delta_rows + row * delta_row_floats(shape),
            .taps = cpu_vector(cpu, of[W_DELTA_TAPS]),
            .decay_bias = cpu_vector(cpu, of[W_DELTA_DECAY_BIAS])[head],
            .decay_scale = cpu_vector(cpu, of[W_DELTA_DECAY_SCALE])[head],
            .norm = cpu_vector(cpu, of[W_DELTA_NORM]),
            .epsilon = cpu->d->norm_epsilon,
            .state = state,
            .out = cpu->backend.activations.attended + row * width + (int64_t)head * shape->value_dim,
            .out_stride = width,
            .scratch = scratch});
    }
}

static void gdn_task(void *context, struct task task) {
    const struct layer_job *job = context;
    int heads = job->cpu->d->delta.value_heads;
    for (int64_t unit = task.first; unit < task.end && !cpu_abandoned(job->cpu); unit++)
        gdn_head(job, job->cpu->blocks[unit / heads], (int)(unit % heads), worker_scratch(job->cpu, task));
}

void cpu_gated_delta_net(struct backend *backend, int layer, struct token_range slice) {
    struct cpu *cpu = cpu_of(backend);
    int64_t runs = 0, heads = cpu->d->delta.value_heads;
    for (int t = slice.first, end = t + slice.count; t < end; t += cpu->blocks[runs++].count)
        cpu->blocks[runs] = (struct query_block){t, step_run(cpu->step, t, end)};
    pool_run(cpu->pool, runs * heads, runs < slice.count ? 1 : heads, gdn_task, &(struct layer_job){cpu, layer, slice});
}
