/* Lays out the CUDA backend's private buffers. kmoed has this too, so that it can plan for GPUs without the module. */
#include "daemon/backend/gpu_scratch.h"

#include "daemon/backend/gpu.h"
#include "daemon/backend/mla_expansion.h"

/* The sums of one small tile for each block that a large GPU runs at once. */
enum { MAX_SPLIT_FLOATS = 2 << 20 };

static struct gpu_inputs take_gpu_inputs(struct arena *arena, int64_t few_values, int64_t values, int64_t rows) {
    struct gpu_inputs inputs;
    inputs.floats = take_words(arena, few_values);
    inputs.levels = arena_take(arena, max64(few_values, values));
    inputs.scales =
        arena_take(arena, ceil_div(max64(few_values, values), 32) * (int64_t)sizeof(struct gpu_group_scale));
    inputs.halves = arena_take(arena, 2 * values);
    inputs.factors = take_words(arena, rows);
    return inputs;
}

/* Decode takes up to DECODE_SPANS spans of the keys. A short turn of a long chat needs some too, for its blocks of 64
 * rows to fill the largest GPU: TURN_ROWS rows, of up to TURN_VALUES values. */
static void take_spans(struct arena *arena, const struct description *d, const struct capacity *capacity,
                       const struct extents *x, struct gpu_scratch *s) {
    enum { DECODE_SPANS = 128, TURN_ROWS = 32768, TURN_VALUES = 128, MIN_TURN_KEYS = 4096 };
    int64_t few = min64(capacity->chunk, GPU_FEW_TOKENS), values = LARGEST(d, l->needs.value_dim);
    int64_t decode = x->heads * min64(DECODE_SPANS, few * ceil_div(capacity->context, PAGE_TOKENS));
    int64_t turn = min64(TURN_ROWS, x->heads * x->slice * ((capacity->context - 1) / MIN_TURN_KEYS));
    s->span_rows = max64(decode, turn);
    s->span_floats = max64(decode * values, turn * min64(values, TURN_VALUES));
    s->span_outputs = take_words(arena, s->span_floats);
    s->span_log_sums = take_words(arena, s->span_rows);
}

/* 64 MiB of rows are some hundred microseconds of work for each launch. */
static struct gpu_expansion take_expansion(struct arena *arena, const struct description *d,
                                           const struct capacity *capacity, int64_t slice) {
    enum { MAX_EXPANDED_VALUES = 32 << 20 };
    int64_t weights = 0, key_values = 0, heads = 0;
    for (int layer = 0; layer < description_all_layers(d); layer++) {
        const struct mixer_config *m = layer_mixer(d, layer);
        if (!gpu_expands_latents(m, slice, 0)) continue;
        int64_t values = (int64_t)m->heads * (m->key_dim + m->value_dim);
        weights = max64(weights, (values - (int64_t)m->heads * m->rope->dims) * m->kv_rank);
        key_values = max64(key_values, values);
        heads = max64(heads, m->heads);
    }
    struct gpu_expansion e = {.row_values =
                                  min64(MAX_EXPANDED_VALUES, key_values * round_up(capacity->context, PAGE_TOKENS))};
    e.weights = arena_take(arena, 2 * weights);
    e.rows = arena_take(arena, 2 * e.row_values);
    e.log_sums = take_words(arena, slice * heads);
    return e;
}

void gpu_take_scratch(struct arena *arena, const struct description *d, const struct capacity *capacity,
                      struct gpu_scratch *s) {
    struct description bounds = workspace_bounds(d);
    d = &bounds;
    struct extents x = workspace_extents(d, capacity);
    int64_t chunk = capacity->chunk, top_k = d->routing.top_k, experts = d->routing.experts;
    int64_t few = min64(chunk, GPU_FEW_TOKENS);
    s->step_bytes = workspace_step_bytes(d, &x, chunk);
    s->step = arena_take(arena, s->step_bytes);

    int64_t in_slice = max64(max64(LARGEST(d, l->needs.query_latent), x.output_input),
                             LARGEST(d, l->mixer.heads * max64(l->mixer.key_dim, l->mixer.value_dim)));
    in_slice = max64(in_slice, max64(gated_residual_input(d), ngram_width(d->ngram)));
    int64_t rows = max64(chunk, x.mtp_rows), latent = LARGEST(d, l->needs.latent);
    s->inputs =
        take_gpu_inputs(arena, max64(min64(rows, GPU_FEW_TOKENS) * x.widest_input, few * max64(in_slice, latent)),
                        max64(rows * x.widest_input, max64(x.slice * in_slice, x.latent_rows * latent)),
                        max64(rows, x.slice * max64(x.heads, d->streams.count)));
    s->stream_gates = take_words(arena, x.slice * gated_residual_input(d));
    s->router_parts = take_words(arena, few * GPU_ROUTER_PARTS * experts);
    s->round_rows = top_k ? max64(chunk, min64(chunk, 1024) * top_k) : 0;
    int64_t values = max64(x.slice * x.mlp_width, s->round_rows * x.expert_width);
    s->intermediates =
        take_gpu_inputs(arena, few * max64(x.mlp_width, top_k * x.expert_width), values, max64(chunk, s->round_rows));
    s->gates = take_words(arena, values);
    s->ups = take_words(arena, values);
    int64_t permuted = description_permuted_cols(d), few_rows = few * max64(3, 2 * top_k);
    s->permuted = take_gpu_inputs(arena, few_rows * permuted, 0, 0);
    s->expert_outputs =
        take_words(arena, max64(s->round_rows * d->hidden, permuted ? chunk * max64(d->hidden, permuted / 2) : 0));
    s->split_floats = chunk > GPU_FEW_TOKENS ? min64(MAX_SPLIT_FLOATS, d->hidden * d->hidden / 2) : 0;
    s->split_sums = take_words(arena, s->split_floats);
    s->groups.row_of = take_words(arena, chunk * top_k);
    s->groups.token_of = take_words(arena, s->round_rows);
    s->groups.tiles = arena_take(arena, (experts + s->round_rows / GPU_SMALL_TILE) * (int64_t)sizeof(struct gpu_tile));
    s->groups.totals = take_words(arena, 2);
    s->experts = arena_take(arena, expert_rows_end(d) * (int64_t)sizeof(struct gpu_expert));
    s->counts = arena_take(arena, expert_rows_end(d) * (int64_t)sizeof *s->counts);

    s->scores = take_words(arena, x.score_rows * x.score_stride);
    take_spans(arena, d, capacity, &x, s);
    s->expansion = take_expansion(arena, d, capacity, x.slice);
}

int64_t gpu_workspace_bytes(const struct description *d, const struct capacity *capacity) {
    struct arena arena = {0};
    struct activations activations;
    struct gpu_scratch scratch;
    workspace_take_activations(&arena, d, capacity, &activations);
    gpu_take_scratch(&arena, d, capacity, &scratch);
    return arena.used;
}
