/* A layer's MLP, and its experts' GEMV or GEMM, on the CPU, with two barriers.
 *
 * First each shard takes its slices through gate and up. Then each worker owns a range of output rows, and takes it
 * through every slice's down projection in a fixed order, so that no sum depends on the workers. */
#include <string.h>

#include "daemon/backend/cpu/mlp_batch.h"
#include "daemon/placement/layout.h"

enum { BLOCK_UNITS = INPUT_BLOCK / MATMUL_ROWS, TASK_OUTPUTS = 1 << 16 };

static const void *panels_at(const struct matrix *matrix, int64_t row) {
    return (const char *)matrix->panels + matrix_bytes(matrix->type, row, matrix->cols);
}

static struct matmul gate_up_matmul(const struct mlp_batch *f, const struct mlp_slice *slice, bool up, int64_t row,
                                    int64_t rows, int first_token) {
    struct matmul matmul = cpu_matmul(f->cpu, &f->inputs, up ? slice->up : slice->gate, slice->tokens);
    if (slice->permuted[up]) matmul.input = slice->permuted[up], matmul.input_stride = f->cpu->scratch.permuted_stride;
    matmul.first_row = row;
    matmul.rows = rows;
    matmul.tokens = (int)min64(HOST_BATCH, slice->tokens - first_token);
    if (slice->token_index && !slice->permuted[up])
        matmul.input_index = slice->token_index + first_token;
    else
        matmul.input = matmul_input(&matmul, first_token);
    return matmul;
}

/* Gate/up and the activation, for rows within one block of 256. The worker that finishes a block quantises it for the
 * down projection, which saves a barrier. */
static void gate_up(const struct mlp_batch *f, const struct mlp_slice *slice, int64_t row, int64_t rows,
                    const void *next, float *scratch) {
    const struct cpu_kernels *kernels = f->cpu->kernels;
    int64_t width = slice->down.cols, col = slice->first_col + row;
    for (int first = 0; first < slice->tokens; first += HOST_BATCH) {
        struct matmul gate = gate_up_matmul(f, slice, false, row, rows, first);
        struct matmul up = gate_up_matmul(f, slice, true, row, rows, first);
        gate.output = slice->floats + first * width + col;
        gate.output_stride = width;
        gate.next = panels_at(&slice->up, row);
        up.output = scratch;
        up.output_stride = rows;
        up.next = next;
        kernels->matmul[gate.form](&gate);
        kernels->matmul[up.form](&up);
        for (int t = 0; t < gate.tokens; t++) {
            if (slice->gate_bias) {
                kernels->accumulate(slice->gate_bias + row, 1, matmul_output(&gate, t), rows);
                kernels->accumulate(slice->up_bias + row, 1, matmul_output(&up, t), rows);
            }
            kernels->swiglu(f->job->gating, matmul_output(&gate, t), matmul_output(&up, t), rows);
        }
    }
    int64_t block = col / INPUT_BLOCK, start = block * INPUT_BLOCK, units = ceil_div(rows, MATMUL_ROWS);
    if (slice->form == INPUT_F32 ||
        atomic_fetch_sub_explicit(&slice->unfinished[block], (int)units, memory_order_acq_rel) != units)
        return;
    for (int64_t t = 0; t < slice->tokens; t++)
        kernels->encode[slice->form](slice->floats + t * width + start,
                                     slice->encoded + t * input_bytes(slice->form, width) +
                                         input_bytes(slice->form, start),
                                     min64(INPUT_BLOCK, width - start));
}

static const struct mlp_slice *slice_of_unit(const struct mlp_slice *slice, int64_t unit) {
    while (unit >= slice->first_unit + slice->units) slice++;
    return slice;
}

static void gate_up_task(void *context, struct task task) {
    const struct mlp_batch *f = context;
    const struct mlp_slice *slice = shard_slices(f->cpu, task.shard);
    for (int64_t unit = task.first; unit < task.end && !cpu_abandoned(f->cpu);) {
        slice = slice_of_unit(slice, unit);
        int64_t row = (unit - slice->first_unit) * MATMUL_ROWS;
        int64_t rows =
            min64(min64((task.end - unit) * MATMUL_ROWS, INPUT_BLOCK - (slice->first_col + row) % INPUT_BLOCK),
                  slice->gate.rows - row);
        unit += ceil_div(rows, MATMUL_ROWS);
        const struct mlp_slice *after = unit < task.end ? slice_of_unit(slice, unit) : NULL;
        const void *next = after ? panels_at(&after->gate, (unit - after->first_unit) * MATMUL_ROWS) : NULL;
        gate_up(f, slice, row, rows, next, worker_scratch(f->cpu, task));
    }
}

void mlp_batch_choose(struct mlp_batch *f, int shard, int round, slice_test *is_ready) {
    struct mlp_slice *slice = shard_slices(f->cpu, shard), *end = slice + f->cpu->slice_counts[shard];
    int64_t units = 0;
    for (; slice < end; units += slice++->units) {
        bool runs = !slice->gate_up_done && slice->round == round && (!is_ready || is_ready(f, slice, shard));
        slice->gate_up_done |= runs;
        slice->first_unit = units;
        slice->units = runs ? ceil_div(slice->gate.rows, MATMUL_ROWS) : 0;
    }
    f->cpu->chosen_units[shard] = units;
}

static void run_chosen(struct mlp_batch *f) {
    struct cpu *cpu = f->cpu;
    int64_t all = 0;
    for (int shard = 0; shard < cpu->shards; shard++) all += cpu->chosen_units[shard];
    if (all)
        pool_run_shards(cpu->pool, cpu->chosen_units, max64(BLOCK_UNITS, TASK_OUTPUTS / f->job->tokens / 4),
                        gate_up_task, f);
}

void mlp_batch_gate_up(struct mlp_batch *f, slice_test *is_ready) {
    for (int round = 0; round <= f->last_round; round++) {
        for (int shard = 0; shard < f->cpu->shards; shard++) mlp_batch_choose(f, shard, round, is_ready);
        if (f->permuted_rows) mlp_batch_permute(f);
        run_chosen(f);
    }
}

/* The shards of a group write different rows of one sum. */
static float *shard_sum(const struct mlp_batch *f, int64_t shard) {
    return f->cpu->scratch.shard_sums + shard / f->group_shards * f->job->tokens * f->job->routed.width;
}

/* Adds sums [tokens][stride] for the output's rows from `row` on. The first may replace them. */
static void deliver(const struct mlp_batch *f, const float *sums, int64_t stride, int64_t row, int64_t rows,
                    bool first) {
    for (int64_t t = 0; t < f->job->tokens; t++) {
        float *out = f->job->out + t * f->job->routed.width + row;
        if (f->job->add || !first)
            f->cpu->kernels->accumulate(sums + t * stride, 1, out, rows);
        else
            memcpy(out, sums + t * stride, rows * sizeof *out);
    }
}

/* Of these units of the output, those that every other group has finished are delivered, in the order of the groups. */
static void deliver_groups(const struct mlp_batch *f, int64_t first, int64_t last) {
    int64_t hidden = f->job->routed.width;
    for (int64_t end = first; first < last; first = ++end) {
        while (end < last && atomic_fetch_sub_explicit(&f->cpu->scratch.groups_left[end], 1, memory_order_acq_rel) == 1)
            end++;
        int64_t row = first * MATMUL_ROWS, rows = min64(end * MATMUL_ROWS, hidden) - row;
        for (int shard = 0; shard < f->cpu->shards && rows > 0; shard += f->group_shards)
            deliver(f, shard_sum(f, shard) + row, hidden, row, rows, shard == 0);
    }
}

/* What describes a layer's weights was last read a token ago, and has left the CPU's caches. Reaching a matrix takes
 * four dependent loads, which overlap here, and would each hold up all workers later. */
static void prefetch_layer(const struct cpu *cpu, const struct layer *layer) {
    cpu_prefetch(layer, sizeof *layer);
    for (int role = 0; role < ROLE_COUNT; role++) cpu_prefetch(layer->of[role], sizeof(struct weight));
    for (int role = 0; role < ROLE_COUNT; role++)
        if (layer->of[role]) cpu_prefetch(plan_pieces(cpu->setup.plan, layer->of[role], 0), sizeof(struct piece));
}

/* The sums grow in the worker's scratch: rows of the output lie a power of two apart, and would evict each other. */
static void down_task(void *context, struct task task) {
    const struct mlp_batch *f = context;
    const struct cpu *cpu = f->cpu;
    const struct mlp_slice *slices = shard_slices(cpu, task.shard);
    int64_t hidden = f->job->routed.width;
    if (task.first == 0 && task.shard == 0 && f->job->layer + 1 < cpu->d->layers)
        prefetch_layer(cpu, &cpu->d->layer[f->job->layer + 1]);
    struct index_range own = layout_down_rows(hidden, f->group_shards, task.shard);
    int64_t row = task.first * MATMUL_ROWS, rows = min64(task.end * MATMUL_ROWS, own.length) - row;
    float *sums = worker_scratch(cpu, task);
    if (f->first < 0) memset(sums, 0, f->job->tokens * rows * sizeof *sums);
    for (int64_t t = 0; f->first >= 0 && t < f->job->tokens; t++)
        memcpy(sums + t * rows, shard_sum(f, task.shard) + t * hidden + own.first + row, rows * sizeof *sums);
    for (int i = 0, count = cpu->slice_counts[task.shard]; i < count && !cpu_abandoned(cpu); i++) {
        const struct mlp_slice *slice = &slices[i];
        if (slice->expert < f->first || slice->expert >= f->end) continue;
        cpu->kernels->matmul[slice->form](&(struct matmul){
            .matrix = slice->down,
            .first_row = row,
            .rows = rows,
            .tokens = slice->tokens,
            .form = slice->form,
            .input = slice->encoded,
            .input_stride = input_bytes(slice->form, slice->down.cols),
            .output = sums,
            .output_stride = rows,
            .output_index = slice->token_index,
            .mix = slice->mix,
            .scale = f->job->scale,
            .add = true,
            .next = i + 1 < count && slice[1].expert < f->end ? panels_at(&slice[1].down, row) : NULL});
        for (int t = 0; slice->down_bias && t < slice->tokens; t++)
            cpu->kernels->accumulate(slice->down_bias + row, slice->mix[t] * f->job->scale,
                                     sums + slice->token_index[t] * rows, rows);
    }
    bool last = f->end == f->job->routed.routing->experts;
    if (last && cpu->shards == f->group_shards) {
        deliver(f, sums, rows, own.first + row, rows, true);
        return;
    }
    for (int64_t t = 0; t < f->job->tokens; t++)
        memcpy(shard_sum(f, task.shard) + t * hidden + own.first + row, sums + t * rows, rows * sizeof *sums);
    if (last) deliver_groups(f, own.first / MATMUL_ROWS + task.first, own.first / MATMUL_ROWS + task.end);
}

void mlp_batch_down(struct mlp_batch *f, int end) {
    struct cpu *cpu = f->cpu;
    int64_t hidden = f->job->routed.width, tokens = f->job->tokens;
    f->first = f->end;
    f->end = end;
    for (int shard = 0; shard < cpu->shards; shard++)
        cpu->units[shard] = ceil_div(layout_down_rows(hidden, f->group_shards, shard).length, MATMUL_ROWS);
    for (int64_t unit = 0; cpu->shards > f->group_shards && unit < ceil_div(hidden, MATMUL_ROWS); unit++)
        atomic_init(&cpu->scratch.groups_left[unit], cpu->shards / f->group_shards);
    int64_t fitting = min64(cpu->scratch.worker_floats, TASK_OUTPUTS) / tokens / MATMUL_ROWS;
    pool_run_shards(cpu->pool, cpu->units, max64(fitting, HOST_SUM_ROWS / MATMUL_ROWS), down_task, f);
}

static bool run(struct mlp_batch *f) {
    if (!f->mlp_count) return false;
    if (f->from_disk) return mlp_batch_run_from_disk(f);
    cpu_encode_inputs(f->cpu, &f->inputs);
    if (mlp_batch_runs_at_once(f))
        run_chosen(f);
    else
        mlp_batch_gate_up(f, NULL);
    mlp_batch_down(f, f->job->routed.routing->experts);
    return true;
}

void cpu_feed_forward(struct backend *backend, const struct feed_forward *job) {
    struct cpu *cpu = cpu_of(backend);
    int64_t hidden = job->routed.width;
    const struct weight *gate = job->mlp.of[0] ? job->mlp.of[0] : job->experts.of[0];
    struct mlp_batch f = {
        .cpu = cpu,
        .job = job,
        .group_shards = gate ? layout_group_shards(&cpu->d->layer[gate->layer], cpu->shards) : 1,
        .inputs = {.rows = job->routed.values, .stride = job->routed.stride, .cols = hidden, .tokens = job->tokens},
        .from_disk = job->experts.of[0] && disk_serves(cpu->setup.disk, job->layer),
        .end = -1};
    mlp_batch_list_slices(&f);
    if (!run(&f) && !job->add) memset(job->out, 0, job->tokens * hidden * sizeof *job->out);
}
