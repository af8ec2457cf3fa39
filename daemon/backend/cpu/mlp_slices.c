/* Sorts a layer's tokens by their experts, and lists each shard's slices of those and of the MLP. */
#include <string.h>

#include "daemon/backend/cpu/mlp_batch.h"

/* With fewer shards, listing their slices takes less time than a barrier. */
enum { MIN_SHARDS_TO_SHARE = 3 };

/* `weights` are a gate, an up and a down, and for an expert their biases. */
static void add_mlp(struct mlp_batch *f, const struct weight *const *weights, int matrix, int tokens,
                    const int32_t *token_index, const float *mix) {
    enum input_form form = cpu_input_form(f->cpu->kernels, weights[2]->type, tokens);
    f->cpu->mlps[f->mlp_count++] = (struct mlp_rows){weights, matrix, tokens, token_index, mix, form};
    for (int m = 0; m < 2; m++) {
        f->permuted |= weights[m]->permuted;
        if (!weights[m]->permuted) cpu_want_input(f->cpu, &f->inputs, weights[m], tokens);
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
            if (computes_pair(f, t, i) && !s->expert_ends[choices[i]]++)
                cpu_prefetch(mlp_batch_expert(f, choices[i]), 1);
    }
    for (int e = 0, first = 0; e < routed->routing->experts; e++) {
        int count = cpu->token_counts[e] = s->expert_ends[e];
        if (count && expert_runs_on_cpu(mlp_batch_expert(f, e)))
            add_mlp(f, f->job->experts.of, e, count, s->expert_tokens + first, s->expert_mix + first);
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

static const struct piece *piece_of(const struct cpu *cpu, const struct mlp_rows *mlp, int m, int shard) {
    return plan_pieces(cpu->setup.plan, mlp->weights[m], mlp->matrix) + shard;
}

/* The columns of down that the shard's group has. Without any, the shard has no slice. */
static int64_t slice_width(const struct cpu *cpu, const struct mlp_rows *mlp, int shard) {
    return piece_of(cpu, mlp, 2, shard)->cols;
}

/* Places among the intermediates, their encoded forms and their counters. */
struct slice_room {
    int64_t floats, encoded, counters;
};

static struct slice_room room_after(struct slice_room room, const struct mlp_rows *mlp, int64_t width) {
    int64_t encoded = mlp->form == INPUT_F32 ? 0 : input_bytes(mlp->form, width);
    return (struct slice_room){room.floats + mlp->tokens * width, room.encoded + mlp->tokens * encoded,
                               room.counters + ceil_div(width, INPUT_BLOCK)};
}

static void add_slice(const struct mlp_batch *f, const struct mlp_rows *mlp, int shard, struct slice_room room) {
    struct cpu *cpu = f->cpu;
    const struct host_scratch *s = &cpu->scratch;
    const struct weight *const *weights = mlp->weights;
    const struct piece *gate = piece_of(cpu, mlp, 0, shard), *down = piece_of(cpu, mlp, 2, shard);
    struct mlp_slice *slice = shard_slices(cpu, shard) + cpu->slice_counts[shard]++;
    float *floats = s->intermediates + room.floats;
    *slice = (struct mlp_slice){.gate = cpu_matrix(cpu, weights[0], gate),
                                .up = cpu_matrix(cpu, weights[1], piece_of(cpu, mlp, 1, shard)),
                                .down = cpu_matrix(cpu, weights[2], down),
                                .first_col = gate->first_row - down->first_col,
                                .tokens = mlp->tokens,
                                .token_index = mlp->token_index,
                                .mix = mlp->mix,
                                .expert = mlp->token_index ? mlp->matrix : -1,
                                .form = mlp->form,
                                .floats = floats,
                                .encoded = mlp->form == INPUT_F32 ? (uint8_t *)floats
                                                                  : (uint8_t *)s->encoded_intermediates + room.encoded,
                                .unfinished = s->unfinished + room.counters};
    if (!mlp->token_index) return;
    mlp_batch_locate(f, slice, shard);
    if (weights[EXPERT_MATRICES]) find_biases(cpu, weights + EXPERT_MATRICES, mlp->matrix, gate, down, slice);
}

/* The slices of one MLP in a group of shards share their intermediates, which follow those of the groups before. */
static void list_task(void *context, struct task task) {
    struct mlp_batch *f = context;
    struct cpu *cpu = f->cpu;
    const struct mlp_rows *mlp, *end = cpu->mlps + f->mlp_count;
    const int shard = task.shard, first = shard - shard % f->group_shards;
    /* The pieces were last read a token ago, and have left the CPU's caches. */
    for (mlp = cpu->mlps; mlp < end; mlp++) {
        for (int m = 0; m < 2; m++) cpu_prefetch(piece_of(cpu, mlp, m, shard), 2 * sizeof(struct piece));
        cpu_prefetch(piece_of(cpu, mlp, 2, 0), (shard + 2) * (int64_t)sizeof(struct piece));
    }
    struct slice_room room = {0};
    for (int before = 0; before < first; before += f->group_shards)
        for (mlp = cpu->mlps; mlp < end; mlp++) room = room_after(room, mlp, slice_width(cpu, mlp, before));
    cpu->slice_counts[shard] = 0;
    for (mlp = cpu->mlps; mlp < end; mlp++) {
        int64_t width = slice_width(cpu, mlp, first);
        for (int64_t col = 0; shard == first && col < width; col += INPUT_BLOCK)
            atomic_init(&cpu->scratch.unfinished[room.counters + col / INPUT_BLOCK],
                        (int)ceil_div(min64(width - col, INPUT_BLOCK), MATMUL_ROWS));
        if (width) add_slice(f, mlp, shard, room);
        room = room_after(room, mlp, width);
    }
    if (mlp_batch_runs_at_once(f)) mlp_batch_choose(f, shard, 0, NULL);
}

/* An MLP's first slice permutes its inputs, so the groups take turns to be first. */
static void reserve_permuted(struct mlp_batch *f) {
    struct cpu *cpu = f->cpu;
    int64_t *seen = memset(cpu->units, 0, cpu->shards * sizeof *cpu->units);
    for (const struct mlp_rows *mlp = cpu->mlps; mlp < cpu->mlps + f->mlp_count; mlp++)
        for (int i = 0, added = 0; i < cpu->shards; i++) {
            int shard = (mlp->matrix * f->group_shards + i) % cpu->shards;
            if (!slice_width(cpu, mlp, shard)) continue;
            struct mlp_slice *slice = shard_slices(cpu, shard) + seen[shard]++;
            if (slice->gate.rows && (mlp->weights[0]->permuted || mlp->weights[1]->permuted))
                mlp_batch_reserve_permuted(f, mlp->weights, slice, !added++);
        }
}

void mlp_batch_list_slices(struct mlp_batch *f) {
    struct cpu *cpu = f->cpu;
    const struct feed_forward *job = f->job;
    if (job->mlp.of[0]) add_mlp(f, job->mlp.of, 0, job->tokens, NULL, job->shared_gate ? job->shared_gates : NULL);
    if (job->experts.of[0]) add_experts(f);
    if (cpu->shards >= MIN_SHARDS_TO_SHARE && f->mlp_count) {
        for (int shard = 0; shard < cpu->shards; shard++) cpu->units[shard] = 1;
        pool_run_shards(cpu->pool, cpu->units, 1, list_task, f);
    } else {
        for (int shard = 0; shard < cpu->shards; shard++) list_task(f, (struct task){.shard = shard});
    }
    if (f->permuted) reserve_permuted(f);
}
