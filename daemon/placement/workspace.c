/* Lays out the workspaces. Counting and taking run the same code, so a plan's figures are exact. */
#include "daemon/placement/workspace.h"

#include <stddef.h>

#include "daemon/placement/gpu_scratch.h"
#include "daemon/placement/host_scratch.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/kv_compression.h"

enum { ARENA_ALIGNMENT = 256 };
enum { SCORES = 4 << 20, MIN_SCORE_ROWS = 8, MAX_SCORE_ROWS = 256 };

_Static_assert((int)PAGE_TOKENS == (int)LIST_PAGE, "entries lie in the cache's pages");

void *arena_take(struct arena *arena, int64_t bytes) {
    void *start = arena->base ? arena->base + arena->used : NULL;
    arena->used += round_up(bytes, ARENA_ALIGNMENT);
    return start;
}

/* For floats and int32s. */
static void *take_words(struct arena *arena, int64_t count) {
    return arena_take(arena, 4 * count);
}

static int64_t widest(const struct description *d, enum role role) {
    int64_t width = 0;
    for (int layer = 0; layer < description_all_layers(d); layer++)
        if (d->layer[layer].of[role]) width = max64(width, d->layer[layer].of[role]->rows);
    return width;
}

/* The largest of an expression in `m`, over the layers' mixers. */
#define LARGEST(d, expression)                                                                                         \
    __extension__({                                                                                                    \
        int64_t largest = 0;                                                                                           \
        for (int layer = 0; layer < description_all_layers(d); layer++) {                                              \
            const struct mixer_config *m = layer_mixer(d, layer);                                                      \
            largest = max64(largest, expression);                                                                      \
        }                                                                                                              \
        largest;                                                                                                       \
    })

static int64_t state_floats(const struct description *d, const struct layer *layer) {
    if (layer_is_recurrent(layer)) return d->delta.value_heads * delta_head_floats(&d->delta);
    if (!layer->of[W_POOL_VALUES]) return 0;
    return compressor_state_floats(layer->mixer.key_dim) +
           (layer->mixer.selects ? compressor_state_floats(d->index.dim) : 0);
}

struct layer_cache workspace_take_cache(struct arena *arena, const struct description *d,
                                        const struct capacity *capacity, int layer) {
    const struct layer *set = &d->layer[layer];
    const struct mixer_config *m = &set->mixer;
    struct page_shape shape = workspace_page_shape(m, capacity->cache_type);
    int64_t pages = layer_is_recurrent(set) ? 0 : m->window ? capacity_window_pages(capacity) : capacity->pages;
    int64_t entries = m->ratio ? (int64_t)capacity->pages * entries_in_page(m->ratio) : 0;
    struct layer_cache cache = {.type = capacity->cache_type,
                                .kv_heads = m->kv_heads,
                                .key_dim = mixer_head_key(m),
                                .value_dim = mixer_head_output(m),
                                .window = m->window,
                                .page = shape,
                                .state_floats = state_floats(d, set)};
    cache.keys = arena_take(arena, pages * shape.page);
    cache.entries = arena_take(arena, set->of[W_POOL_VALUES] ? entries * shape.key : 0);
    cache.index = arena_take(arena, set->of[W_INDEX_K] ? entries * cache_row_bytes(CACHE_F16, d->index.dim) : 0);
    cache.states = take_words(arena, capacity->states * cache.state_floats);
    return cache;
}

int64_t workspace_cache_bytes(const struct description *d, const struct capacity *capacity, int layer) {
    struct arena arena = {0};
    workspace_take_cache(&arena, d, capacity, layer);
    return arena.used;
}

static bool shares_selections(const struct description *d) {
    for (int layer = 0; layer < d->layers; layer++)
        if (d->layer[layer].mixer.selects && !d->layer[layer].of[W_INDEX_Q]) return true;
    return false;
}

struct extents workspace_extents(const struct description *d, const struct capacity *capacity) {
    bool latent = LARGEST(d, m->kind == MIXER_MLA), compressed = LARGEST(d, m->kind == MIXER_COMPRESSED);
    int64_t routed_stride = round_up(d->hidden + (int64_t)2 * d->routing.top_k, 16);
    int64_t entries = LARGEST(d, m->selects ? round_up(capacity->context / m->ratio + 1, PAGE_TOKENS) : 0);
    int64_t score_rows = entries ? min64(max64(SCORES / entries, MIN_SCORE_ROWS), MAX_SCORE_ROWS) : 0;
    return (struct extents){
        .slice = min64(capacity->chunk, latent || compressed ? 512 : 1024),
        .logit_rows = min64(capacity->chunk, 32),
        .routed_stride = routed_stride,
        .widest_input = d->mtp_layers ? 2 * d->hidden : d->hidden,
        .mlp_width = widest(d, W_GATE),
        .expert_width = widest(d, W_EXPERT_GATE),
        .heads = LARGEST(d, m->heads),
        .page_tables = min64(capacity->sequences, capacity->chunk) * ceil_div(capacity->context, PAGE_TOKENS),
        .attended =
            max64(LARGEST(d, (int64_t)m->heads * m->value_dim), (int64_t)d->delta.value_heads * d->delta.value_dim),
        .score_rows = min64(score_rows, capacity->chunk),
        .score_stride = entries,
        .message = max64(routed_stride, d->streams.count * d->hidden),
        .selection = shares_selections(d) ? d->index.top_k : 0,
    };
}

void workspace_take_activations(struct arena *arena, const struct description *d, const struct capacity *capacity,
                                struct activations *a) {
    struct extents x = workspace_extents(d, capacity);
    int64_t chunk = capacity->chunk;
    a->hidden = take_words(arena, chunk * d->hidden);
    a->partial = take_words(arena, chunk * d->hidden);
    a->mlp_output = take_words(arena, widest(d, W_POST_MLP_NORM) ? chunk * d->hidden : 0);
    a->routed = take_words(arena, chunk * x.routed_stride);
    a->final = take_words(arena, d->mtp_layers ? chunk * d->hidden : 0);
    a->joined = take_words(arena, d->mtp_layers ? chunk * 2 * d->hidden : 0);
    a->mixer.query_latent = take_words(arena, x.slice * LARGEST(d, m->q_rank));
    a->mixer.query = take_words(arena, x.slice * LARGEST(d, (int64_t)m->heads * mixer_query_width(m)));
    a->mixer.key_value = take_words(arena, x.slice * LARGEST(d, mixer_cache_width(m)));
    a->mixer.latent = take_words(arena, x.slice * LARGEST(d, (int64_t)m->heads * m->kv_rank));
    a->mixer.attended = take_words(arena, x.slice * x.attended);
    a->mixer.output = take_words(arena, widest(d, W_POST_ATTENTION_NORM) ? x.slice * d->hidden : 0);
    a->gate_logits = take_words(arena, chunk * d->routing.experts);
    a->shared_gates = take_words(arena, chunk);
    a->logits = take_words(arena, x.logit_rows * d->vocabulary);
    a->mixer.delta_rows = take_words(arena, x.slice * delta_row_floats(&d->delta));
    a->mixer.compressor = take_words(arena, x.slice * LARGEST(d, m->kind == MIXER_COMPRESSED ? 4 * m->key_dim : 0));
    a->mixer.index_keys = take_words(arena, x.slice * LARGEST(d, m->kind == MIXER_COMPRESSED ? 4 : 1) * d->index.dim);
    a->mixer.index_query = take_words(arena, x.slice * d->index.heads * d->index.dim);
    a->mixer.index_weights = take_words(arena, x.slice * indexer_weight_stride(&d->index));
    a->mixer.selected = take_words(arena, chunk * d->index.top_k);
    a->mixer.grouped = take_words(arena, x.slice * LARGEST(d, (int64_t)m->output_groups * m->output_rank));
    a->streams = take_words(arena, chunk * d->streams.count * d->hidden);
    a->stream_parts = take_words(arena, d->streams.count ? chunk * STREAM_PARTS * (1 + stream_logits(&d->streams)) : 0);
    a->stream_mix = take_words(arena, chunk * stream_logits(&d->streams));
}

/* Of W_O. */
static int64_t output_inputs(const struct description *d, struct extents x) {
    return max64(x.attended, LARGEST(d, (int64_t)m->output_groups * m->output_rank));
}

/* What a CPU worker needs for one layer's attention. */
static int64_t attention_worker_floats(const struct mixer_config *m) {
    int64_t attention = attention_scratch_floats(mixer_head_key(m), mixer_head_output(m));
    int64_t expanded = m->kind == MIXER_MLA ? attention_scratch_floats(m->key_dim, m->value_dim) +
                                                  (int64_t)HOST_EXPAND_KEYS * 2 * (m->key_dim + m->value_dim)
                                            : 0;
    int64_t head =
        m->output_groups ? (int64_t)m->heads * m->value_dim / m->output_groups : max64(mixer_head_key(m), m->key_dim);
    return max64(max64(attention, expanded), max64(HOST_BATCH * round_up(head, INPUT_BLOCK), m->q_rank));
}

static int64_t host_worker_floats(const struct description *d, const struct capacity *capacity) {
    int64_t row = max64(d->hidden, (int64_t)2 * d->routing.experts);
    int64_t mixer = max64(LARGEST(d, attention_worker_floats(m)),
                          max64(delta_scratch_floats(&d->delta), scan_scratch_floats(d->index.heads, d->index.dim)));
    return round_up(max64(max64(mixer, row), (int64_t)capacity->chunk * HOST_SUM_ROWS), 1024);
}

void workspace_take_host_scratch(struct arena *arena, const struct description *d, const struct capacity *capacity,
                                 int shards, int threads, struct host_scratch *s) {
    struct extents x = workspace_extents(d, capacity);
    int64_t chunk = capacity->chunk, pairs = chunk * d->routing.top_k;
    for (int form = 0; form < INPUT_FORM_COUNT; form++) {
        int64_t widest_in_slice = max64(LARGEST(d, m->q_rank), form == INPUT_F32 ? 0 : output_inputs(d, x));
        int64_t bytes = max64(chunk * input_bytes(form, x.widest_input), x.slice * input_bytes(form, widest_in_slice));
        s->inputs[form] = arena_take(arena, max64(bytes, HOST_EXPAND_KEYS * input_bytes(form, LARGEST(d, m->kv_rank))));
    }
    s->shard_sums = take_words(arena, shards * chunk * d->hidden);

    int64_t values = chunk * x.mlp_width + pairs * x.expert_width;
    s->intermediates = take_words(arena, values);
    s->encoded_intermediates = arena_take(arena, 2 * values + (chunk + pairs) * shards * input_bytes(INPUT_WIDE, 1));
    s->unfinished = take_words(arena, x.mlp_width / INPUT_BLOCK + shards +
                                          d->routing.experts * (x.expert_width / INPUT_BLOCK + shards));
    s->expert_ends = take_words(arena, d->routing.experts);
    s->expert_tokens = take_words(arena, pairs);
    s->expert_mix = take_words(arena, pairs);
    s->prefetched_mix = take_words(arena, d->routing.top_k);

    s->scores = take_words(arena, x.score_rows * x.score_stride);
    s->span_outputs = take_words(arena, HOST_SPANS * LARGEST(d, (int64_t)m->heads * mixer_head_output(m)));
    s->span_log_sums = take_words(arena, max64(HOST_SPANS, x.slice) * x.heads);
    s->expanding = take_words(arena, HOST_EXPAND_KEYS * LARGEST(d, m->kv_rank ? mixer_head_key(m) : 0));
    s->worker_floats = host_worker_floats(d, capacity);
    s->of_workers = take_words(arena, threads * s->worker_floats);
}

int64_t workspace_host_bytes(const struct description *d, const struct capacity *capacity, int shards, int threads,
                             int gpus) {
    struct arena arena = {0};
    struct activations activations;
    struct host_scratch scratch;
    workspace_take_activations(&arena, d, capacity, &activations);
    workspace_take_host_scratch(&arena, d, capacity, shards, threads, &scratch);
    if (!gpus) return arena.used;
    struct extents x = workspace_extents(d, capacity);
    int64_t mailboxes = capacity->chunk * (x.message + x.selection) * 4 + 2 * (int64_t)sizeof(struct mailbox);
    return arena.used + (1 + gpus) * mailboxes + x.logit_rows * d->vocabulary * 4;
}

int64_t workspace_exchange_bytes(const struct description *d, const struct capacity *capacity) {
    return (1 + capacity->chunk) * (workspace_extents(d, capacity).routed_stride + d->hidden + 1) * 4;
}

static struct gpu_inputs take_gpu_inputs(struct arena *arena, int64_t few_values, int64_t values, int64_t rows) {
    struct gpu_inputs inputs;
    inputs.floats = take_words(arena, few_values);
    inputs.levels = arena_take(arena, few_values);
    inputs.scales = arena_take(arena, ceil_div(few_values, 32) * (int64_t)sizeof(struct gpu_group_scale));
    inputs.halves = arena_take(arena, 2 * values);
    inputs.factors = take_words(arena, rows);
    return inputs;
}

void workspace_take_gpu_scratch(struct arena *arena, const struct description *d, const struct capacity *capacity,
                                struct gpu_scratch *s) {
    struct extents x = workspace_extents(d, capacity);
    int64_t chunk = capacity->chunk, top_k = d->routing.top_k, experts = d->routing.experts;
    int64_t few = min64(chunk, GPU_FEW_TOKENS);
    s->step_bytes =
        16 + 4 * (chunk * (6 + description_cos_sin_floats(d)) + (description_window(d) ? 2 : 1) * x.page_tables);
    s->step = arena_take(arena, s->step_bytes);

    int64_t in_slice = max64(max64(LARGEST(d, m->q_rank), output_inputs(d, x)),
                             LARGEST(d, m->heads * max64(m->key_dim, mixer_head_output(m))));
    s->inputs = take_gpu_inputs(arena, few * max64(x.widest_input, in_slice),
                                max64(chunk * x.widest_input, x.slice * in_slice), max64(chunk, x.slice * x.heads));
    s->router_parts = take_words(arena, few * GPU_ROUTER_PARTS * experts);
    s->round_rows = top_k ? max64(chunk, min64(chunk, 1024) * top_k) : 0;
    int64_t values = max64(x.slice * x.mlp_width, s->round_rows * x.expert_width);
    s->intermediates =
        take_gpu_inputs(arena, few * max64(x.mlp_width, top_k * x.expert_width), values, max64(chunk, s->round_rows));
    s->gates = take_words(arena, values);
    s->ups = take_words(arena, values);
    s->expert_outputs = take_words(arena, s->round_rows * d->hidden);
    s->groups.row_of = take_words(arena, chunk * top_k);
    s->groups.token_of = take_words(arena, s->round_rows);
    s->groups.tiles = arena_take(arena, (experts + s->round_rows / GPU_TILE_TOKENS) * (int64_t)sizeof(struct gpu_tile));
    s->groups.totals = take_words(arena, 2);
    s->experts = arena_take(arena, (description_all_layers(d) + 1) * experts * (int64_t)sizeof(struct gpu_expert));
    s->counts = arena_take(arena, description_all_layers(d) * experts * (int64_t)sizeof *s->counts);

    s->span_rows = x.heads * min64(128, few * ceil_div(capacity->context, PAGE_TOKENS));
    s->scores = take_words(arena, x.score_rows * x.score_stride);
    s->span_outputs = take_words(arena, s->span_rows * LARGEST(d, mixer_head_output(m)));
    s->span_log_sums = take_words(arena, s->span_rows);
}

int64_t workspace_gpu_bytes(const struct description *d, const struct capacity *capacity) {
    struct arena arena = {0};
    struct activations activations;
    struct gpu_scratch scratch;
    workspace_take_activations(&arena, d, capacity, &activations);
    workspace_take_gpu_scratch(&arena, d, capacity, &scratch);
    return arena.used;
}
