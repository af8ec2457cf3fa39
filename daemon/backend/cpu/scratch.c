/* Lays out the CPU backend's private buffers. Counting and taking run the same code. */
#include "daemon/backend/cpu/scratch.h"

#include "kernels/cpu/dispatch.h"

/* With act-order, so many pairs of a token and an expert are one round. */
enum { MIN_PERMUTED_ROWS = 256 };

/* For project_heads, which encodes a batch of one head's inputs. */
static int64_t batch_floats(const struct weight *stack) {
    return stack ? HOST_BATCH * round_up(stack->cols, INPUT_BLOCK) : 0;
}

/* For the rows of a token's longest key list. */
static int64_t key_list_floats(const struct mixer_config *m, int64_t context) {
    if (!m->ratio && m->kind != MIXER_COMPRESSED) return 0;
    int64_t block = max64(m->index.block, 1), keys = m->ratio ? context / (m->index.block ? 1 : m->ratio) : 0;
    if (m->selects) keys = min64(keys, (m->index.top_k + 1) * block);
    return (min64(m->window, context) + keys) * (int64_t)(sizeof(struct kv_row) / sizeof(float));
}

/* What a worker needs in any operation of a layer's mixer. */
static int64_t mixer_worker_floats(const struct layer *l, int64_t context) {
    const struct mixer_config *m = &l->mixer;
    int64_t floats = max64(attention_scratch_floats(l->needs.key_dim, l->needs.value_dim) + key_list_floats(m, context),
                           l->needs.query_latent);
    floats = max64(floats, delta_scratch_floats(&m->delta));
    floats = max64(floats, scan_scratch_floats(cpu_scan_tokens(&m->index), m->index.heads, m->index.dim));
    floats = max64(floats, batch_floats(l->of[W_O_GROUPS]));
    floats = max64(floats, max64(batch_floats(l->of[W_K_ABSORB]), batch_floats(l->of[W_V_EXPAND])));
    if (!l->of[W_K_EXPAND]) return floats;
    return max64(floats, attention_scratch_floats(m->key_dim, m->value_dim) +
                             (int64_t)HOST_EXPAND_KEYS * 2 * (m->key_dim + m->value_dim));
}

static int64_t host_worker_floats(const struct description *d, const struct capacity *capacity) {
    int64_t row =
        max64(max64(d->hidden, gated_residual_input(d)), 2 * max64(d->routing.experts, description_permuted_cols(d)));
    int64_t mixer = LARGEST(d, mixer_worker_floats(l, capacity->context));
    /* An MLP's up projection leaves a block of rows there for a batch of tokens, and its down projection its sums. */
    int64_t mlp = max64(min64(capacity->chunk, HOST_BATCH) * INPUT_BLOCK, (int64_t)capacity->chunk * HOST_SUM_ROWS);
    return round_up(max64(max64(mixer, row), mlp), 1024);
}

void cpu_take_scratch(struct arena *arena, const struct description *d, const struct capacity *capacity, int shards,
                      int threads, struct host_scratch *s) {
    struct description bounds = workspace_bounds(d);
    d = &bounds;
    struct extents x = workspace_extents(d, capacity);
    int64_t chunk = capacity->chunk, pairs = chunk * d->routing.top_k;
    for (int form = 0; form < INPUT_FORM_COUNT; form++) {
        int64_t widest_in_slice = max64(LARGEST(d, l->needs.query_latent), form == INPUT_F32 ? 0 : x.output_input);
        widest_in_slice = max64(widest_in_slice, max64(gated_residual_input(d), ngram_width(d->ngram)));
        int64_t bytes = max64(max64(chunk, x.mtp_rows) * input_bytes(form, x.widest_input),
                              x.slice * input_bytes(form, widest_in_slice));
        s->inputs[form] =
            arena_take(arena, max64(bytes, HOST_EXPAND_KEYS * input_bytes(form, LARGEST(d, l->mixer.kv_rank))));
    }
    s->shard_sums = take_words(arena, shards * chunk * d->hidden);
    s->groups_left = take_words(arena, ceil_div(d->hidden, MATMUL_ROWS));

    int64_t values = chunk * x.mlp_width + pairs * x.expert_width;
    s->intermediates = take_words(arena, values);
    s->encoded_intermediates = arena_take(arena, 2 * values + (chunk + pairs) * shards * input_bytes(INPUT_NARROW, 1));
    s->unfinished = take_words(arena, x.mlp_width / INPUT_BLOCK + shards +
                                          d->routing.experts * (x.expert_width / INPUT_BLOCK + shards));
    s->expert_ends = take_words(arena, d->routing.experts);
    s->expert_tokens = take_words(arena, pairs);
    s->expert_mix = take_words(arena, pairs);
    s->prefetched_mix = take_words(arena, d->routing.top_k);
    s->permuted_rows = description_permuted_cols(d) ? max64(2 * chunk, min64(chunk + pairs, MIN_PERMUTED_ROWS)) : 0;
    s->permuted_stride =
        round_up(max64(input_bytes(INPUT_BF16, d->hidden), input_bytes(INPUT_NARROW, d->hidden)), PANEL_ALIGNMENT);
    s->permuted = arena_take(arena, 2 * s->permuted_rows * s->permuted_stride);

    s->scores = take_words(arena, x.score_rows * x.score_stride);
    s->span_outputs = take_words(arena, HOST_SPANS * LARGEST(d, (int64_t)l->mixer.heads * l->needs.value_dim));
    s->span_log_sums = take_words(arena, max64(HOST_SPANS, x.slice) * x.heads);
    s->spans_left = take_words(arena, HOST_SPANS * x.heads);
    s->expanding = take_words(arena, HOST_EXPAND_KEYS * LARGEST(d, l->needs.latent ? l->needs.key_dim : 0));
    s->worker_floats = host_worker_floats(d, capacity);
    s->of_workers = take_words(arena, threads * s->worker_floats);
}

int64_t cpu_workspace_bytes(const struct description *d, const struct capacity *capacity, int shards, int threads) {
    struct arena arena = {0};
    struct activations activations;
    struct host_scratch scratch;
    workspace_take_activations(&arena, d, capacity, &activations);
    cpu_take_scratch(&arena, d, capacity, shards, threads, &scratch);
    return arena.used;
}
