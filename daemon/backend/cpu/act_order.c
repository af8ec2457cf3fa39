/* Act-order on the CPU: a matrix whose columns were sorted by group at load takes its inputs in that order.
 *
 * Each expert has an order of its own, so each (token, expert) pair is encoded apart. That goes in rounds of experts
 * whose tokens fit the scratch, and in decode all are one round. */
#include "daemon/backend/cpu/mlp_batch.h"

void cpu_encode_permuted(const struct cpu *cpu, enum input_form form, const float *row, const struct matrix *matrix,
                         float *scratch, void *encoded) {
    matrix_permute_input(matrix, row, scratch);
    cpu->kernels->encode[form](scratch, encoded, matrix->cols);
}

void mlp_batch_reserve_permuted(struct mlp_batch *f, const struct weight *const *weights, struct mlp_slice *slice,
                                bool first) {
    const struct host_scratch *s = &f->cpu->scratch;
    if (first && f->permuted_rows + slice->tokens > s->permuted_rows) f->last_round++, f->permuted_rows = 0;
    if (first) f->permuted_rows += slice->tokens;
    slice->round = f->last_round;
    slice->permutes = first;
    for (int m = 0; m < 2; m++) {
        int64_t row = m * s->permuted_rows + f->permuted_rows - slice->tokens;
        if (weights[m]->permuted) slice->permuted[m] = s->permuted + row * s->permuted_stride;
    }
}

/* Gate and up were calibrated on the same inputs, so they nearly always have one order. */
static void share_inputs(const struct cpu *cpu, struct mlp_slice *slice) {
    if (slice->permuted[0] && slice->permuted[1] && matrices_share_order(&slice->gate, &slice->up) &&
        cpu_input_form(cpu->kernels, slice->gate.type, slice->tokens) ==
            cpu_input_form(cpu->kernels, slice->up.type, slice->tokens))
        slice->permuted[1] = slice->permuted[0];
}

static int64_t rows_to_permute(const struct mlp_slice *slice) {
    return slice->units && slice->permutes ? slice->tokens : 0;
}

/* A unit is a token of a slice. */
static void permute_task(void *context, struct task task) {
    const struct mlp_batch *f = context;
    const struct cpu *cpu = f->cpu;
    const struct mlp_slice *slice = shard_slices(cpu, task.shard);
    for (int64_t unit = task.first, start = 0; unit < task.end; unit++) {
        while (unit >= start + rows_to_permute(slice)) start += rows_to_permute(slice++);
        int64_t t = unit - start;
        const float *row = f->inputs.rows + (slice->token_index ? slice->token_index[t] : t) * f->inputs.stride;
        for (int m = 0; m < 2; m++) {
            const struct matrix *matrix = m ? &slice->up : &slice->gate;
            if (!slice->permuted[m] || (m && slice->permuted[1] == slice->permuted[0])) continue;
            cpu_encode_permuted(cpu, cpu_input_form(cpu->kernels, matrix->type, slice->tokens), row, matrix,
                                worker_scratch(cpu, task), slice->permuted[m] + t * cpu->scratch.permuted_stride);
        }
    }
}

void mlp_batch_permute(struct mlp_batch *f) {
    struct cpu *cpu = f->cpu;
    int64_t *units = cpu->units, all = 0;
    for (int shard = 0; shard < cpu->shards; shard++) {
        units[shard] = 0;
        for (struct mlp_slice *slice = shard_slices(cpu, shard), *end = slice + cpu->slice_counts[shard]; slice < end;
             slice++) {
            if (slice->units) share_inputs(cpu, slice);
            units[shard] += rows_to_permute(slice);
        }
        all += units[shard];
    }
    if (all) pool_run_shards(cpu->pool, units, HOST_BATCH, permute_task, f);
}
