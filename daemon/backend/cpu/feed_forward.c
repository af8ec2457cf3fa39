/* A layer's MLP and experts on the CPU, with two barriers.
 *
 * First each shard takes its slices through gate and up. Then each worker owns a range of output rows, and takes it
 * through every slice's down projection in a fixed order, so that no sum depends on the workers. */
#include <string.h>

#include "daemon/backend/cpu/mlp_batch.h"
#include "daemon/placement/layout.h"

enum { BLOCK_UNITS = INPUT_BLOCK / MATMUL_ROWS, TASK_OUTPUTS = 1 << 16 };

static void find_biases(const struct cpu *cpu, const struct weight *const *biases, int expert, const struct piece *gate,
                        const struct piece *down, struct mlp_slice *slice) {
    const float *of[EXPERT_MATRICES];
    for (int m = 0; m < EXPERT_MATRICES; m++)
        of[m] = cpu_matrix(cpu, biases[m], plan_pieces(cpu->setup.plan, biases[m], expert)).panels;
    slice->gate_bias = of[0] + gate->first_row;
    slice->up_bias = of[1] + gate->first_row;
    slice->down_bias = down->first_col ? NULL : of[2] + down->first_row;
}

void mlp_batch_locate(const struct mlp_batch *f, struct mlp_slice *slice, int shard) {
    const char *ram = mlp_batch_expert(f, slice->expert)->ram;
    const struct weight *const *of = f->job->experts.of;
    struct matrix *matrices[EXPERT_MATRICES] = {&slice->gate, &slice->up, &slice->down};
    for (int m = 0; ram && m < EXPERT_MATRICES; m++)
        matrices[m]->panels = ram + plan_pieces(f->cpu->setup.plan, of[m], slice->expert)[shard].offset;
}

/* Takes the scratch between gate/up and down, for a group's slices. */
static void take_intermediates(struct mlp_batch *f, struct mlp_slice *slice, int64_t width) {
    slice->floats = f->floats;
    slice->encoded = slice->form == INPUT_F32 ? (uint8_t *)f->floats : f->encoded;
    slice->unfinished = f->unfinished;
    f->floats += slice->tokens * width;
    if (slice->form != INPUT_F32) f->encoded += slice->tokens * input_bytes(slice->form, width);
    for (int64_t units = ceil_div(width, MATMUL_ROWS); units > 0; units -= BLOCK_UNITS)
        atomic_init(f->unfinished++, (int)min64(units, BLOCK_UNITS));
}

/* `weights` are a gate, an up and a down, and for an expert their biases. */
static void add_slices(struct mlp_batch *f, const struct weight *const *weights, int matrix, int tokens,
                       const int32_t *token_index, const float *mix) {
    struct cpu *cpu = f->cpu;
    const struct plan *plan = cpu->setup.plan;
    for (int m = 0; m < 2; m++)
        if (!weights[m]->permuted) cpu_want_input(cpu, &f->inputs, weights[m], tokens);
    struct mlp_slice common = {.tokens = tokens,
                               .token_index = token_index,
                               .mix = mix,
                               .expert = token_index ? matrix : -1,
                               .form = cpu_input_form(cpu->kernels, weights[2]->type, tokens)};
    /* The first slice permutes any inputs with act-order, so the groups take turns to be first. */
    for (int i = 0, added = 0; i < cpu->shards; i++) {
        int shard = (matrix * f->group_shards + i) % cpu->shards;
        const struct piece *gate = plan_pieces(plan, weights[0], matrix) + shard;
        const struct piece *down = plan_pieces(plan, weights[2], matrix) + shard;
        if (i % f->group_shards == 0) take_intermediates(f, &common, down->cols);
        if (!down->cols) continue;
        struct mlp_slice *slice = shard_slices(cpu, shard) + cpu->slice_counts[shard]++;
        *slice = common;
        slice->gate = cpu_matrix(cpu, weights[0], gate);
        slice->up = cpu_matrix(cpu, weights[1], plan_pieces(plan, weights[1], matrix) + shard);
        slice->down = cpu_matrix(cpu, weights[2], down);
        slice->first_col = gate->first_row - down->first_col;
        if (token_index) mlp_batch_locate(f, slice, shard);
        if (gate->rows && (weights[0]->permuted || weights[1]->permuted))
            mlp_batch_reserve_permuted(f, weights, slice, !added++);
        if (token_index && weights[EXPERT_MATRICES])
            find_biases(cpu, weights + EXPERT_MATRICES, matrix, gate, down, slice);
    }
}

static bool computes_pair(const struct mlp_batch *f, int64_t token, int place) {
    return !f->job->pairs || f->job->pairs[token * f->job->routed.routing->top_k + place];
}

/* Sorts the tokens by their experts. */
static void add_experts(struct mlp_batch *f) {
    const struct cpu *cpu = f->cpu;
    const struct routed_rows *routed = &f->job->routed;
    const struct host_scratch *s = &cpu->scratch;
    memset(s->expert_ends, 0, routed->routing->experts * sizeof *s->expert_ends);
    for (int64_t t = 0; t < f->job->tokens; t++) {
        const int32_t *choices = routed_choices(routed, t);
        for (int i = 0; i < routed->routing->top_k; i++)
            if (computes_pair(f, t, i)) s->expert_ends[choices[i]]++;
    }
    for (int e = 0, first = 0; e < routed->routing->experts; e++) {
        int count = cpu->token_counts[e] = s->expert_ends[e];
        if (count && expert_runs_on_cpu(mlp_batch_expert(f, e)))
            add_slices(f, f->job->experts.of, e, count, s->expert_tokens + first, s->expert_mix + first);
        s->expert_ends[e] = first;
        first += count;
    }
    for (int t = 0; t < f->job->tokens; t++) {
        const int32_t *choices = routed_choices(routed, t);
        for (int i = 0; i < routed->routing->top_k; i++) {
            if (!computes_pair(f, t, i)) continue;
            int place = s->expert_ends[choices[i]]++;
            s->expert_tokens[place] = t;
            s->expert_mix[place] = routed_mix(routed, t)[i];
        }
    }
}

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

/* Gives units to the slices that run now. */
static void choose_slices(struct mlp_batch *f, int wave,
                          bool (*is_ready)(struct mlp_batch *f, struct mlp_slice *slice, int shard)) {
    for (int shard = 0; shard < f->cpu->shards; shard++) {
        struct mlp_slice *slice = shard_slices(f->cpu, shard), *end = slice + f->cpu->slice_counts[shard];
        for (int64_t units = 0; slice < end; units += slice++->units) {
            bool runs = !slice->gate_up_done && slice->wave == wave && (!is_ready || is_ready(f, slice, shard));
            slice->gate_up_done |= runs;
            slice->first_unit = units;
            slice->units = runs ? ceil_div(slice->gate.rows, MATMUL_ROWS) : 0;
        }
    }
}

void mlp_batch_gate_up(struct mlp_batch *f, bool (*is_ready)(struct mlp_batch *f, struct mlp_slice *slice, int shard)) {
    struct cpu *cpu = f->cpu;
    for (int wave = 0; wave <= f->last_wave; wave++) {
        choose_slices(f, wave, is_ready);
        if (f->permuted_rows) mlp_batch_permute(f);
        int64_t all = 0;
        for (int shard = 0; shard < cpu->shards; shard++) {
            const struct mlp_slice *end = shard_slices(cpu, shard) + cpu->slice_counts[shard];
            all += cpu->units[shard] = cpu->slice_counts[shard] ? end[-1].first_unit + end[-1].units : 0;
        }
        if (all)
            pool_run_shards(cpu->pool, cpu->units, max64(BLOCK_UNITS, TASK_OUTPUTS / f->job->tokens / 4), gate_up_task,
                            f);
    }
}

/* The shards of a group write different rows of one sum. */
static float *shard_sum(const struct mlp_batch *f, int64_t shard) {
    return f->cpu->scratch.shard_sums + shard / f->group_shards * f->job->tokens * f->job->routed.width;
}

/* The sums grow in the worker's scratch: rows of the output lie a power of two apart, and would evict each other. */
static void down_task(void *context, struct task task) {
    const struct mlp_batch *f = context;
    const struct cpu *cpu = f->cpu;
    const struct mlp_slice *slices = shard_slices(cpu, task.shard);
    int64_t hidden = f->job->routed.width;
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
    bool delivers = task.shard < f->group_shards && f->end == f->job->routed.routing->experts;
    for (int64_t t = 0; t < f->job->tokens; t++) {
        float *out = (delivers ? f->job->out : shard_sum(f, task.shard)) + t * hidden + own.first + row;
        if (f->job->add && delivers)
            cpu->kernels->accumulate(sums + t * rows, 1, out, rows);
        else
            memcpy(out, sums + t * rows, rows * sizeof *out);
    }
}

void mlp_batch_down(struct mlp_batch *f, int end) {
    struct cpu *cpu = f->cpu;
    int64_t hidden = f->job->routed.width, tokens = f->job->tokens;
    f->first = f->end;
    f->end = end;
    for (int shard = 0; shard < cpu->shards; shard++)
        cpu->units[shard] = ceil_div(layout_down_rows(hidden, f->group_shards, shard).length, MATMUL_ROWS);
    int64_t fitting = min64(cpu->scratch.worker_floats, TASK_OUTPUTS) / tokens / MATMUL_ROWS;
    pool_run_shards(cpu->pool, cpu->units, max64(fitting, HOST_SUM_ROWS / MATMUL_ROWS), down_task, f);
    for (int shard = f->group_shards; shard < cpu->shards && end == f->job->routed.routing->experts;
         shard += f->group_shards)
        cpu_copy(&cpu->backend, shard_sum(f, shard), f->job->out, tokens * hidden, true);
}

static bool run(struct mlp_batch *f) {
    if (f->floats == f->cpu->scratch.intermediates) return false; /* no MLP or expert was added */
    if (f->job->experts.of[0] && disk_serves(f->cpu->setup.disk, f->job->layer)) return mlp_batch_run_from_disk(f);
    cpu_encode_inputs(f->cpu, &f->inputs);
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
        .floats = cpu->scratch.intermediates,
        .encoded = cpu->scratch.encoded_intermediates,
        .unfinished = cpu->scratch.unfinished,
        .end = -1};
    for (int shard = 0; shard < cpu->shards; shard++) cpu->slice_counts[shard] = 0;
    if (job->mlp.of[0]) add_slices(&f, job->mlp.of, 0, job->tokens, NULL, job->shared_gate ? job->shared_gates : NULL);
    if (job->experts.of[0]) add_experts(&f);
    if (!run(&f) && !job->add) memset(job->out, 0, job->tokens * hidden * sizeof *job->out);
}
