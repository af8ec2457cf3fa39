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

static int64_t state_floats(const struct description *d, const struct weight_set *layer) {
    if (layer_is_recurrent(layer)) return d->delta.value_heads * delta_head_floats(&d->delta);
    if (!layer->of[W_POOL_VALUES]) return 0;
    return pooling_state_floats(d->key_dim) + (layer->selects ? pooling_state_floats(d->index.dim) : 0);
}

struct layer_cache workspace_take_cache(struct arena *arena, const struct description *d,
                                        const struct capacity *capacity, int layer) {
    const struct weight_set *set = &d->layer[layer];
    struct page_shape shape = workspace_page_shape(d, capacity->cache_type);
    int64_t pages = layer_is_recurrent(set) ? 0 : set->windowed ? capacity_window_pages(capacity) : capacity->pages;
    int64_t entries = set->ratio ? (int64_t)capacity->pages * entries_in_page(set->ratio) : 0;
    struct layer_cache cache = {.state_floats = state_floats(d, set)};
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
        if (d->layer[layer].selects && !d->layer[layer].of[W_INDEX_Q]) return true;
    return false;
}

struct extents workspace_extents(const struct description *d, const struct capacity *capacity) {
    bool latent = d->attention == ATTENTION_MLA, compressed = d->attention == ATTENTION_COMPRESSED;
    int64_t routed_stride = round_up(d->hidden + (int64_t)2 * d->routing.top_k, 16);
    int64_t entries = d->index.top_k ? round_up(capacity->context / max64(d->sparse_ratio, 1) + 1, PAGE_TOKENS) : 0;
    int64_t score_rows = entries ? min64(max64(SCORES / entries, MIN_SCORE_ROWS), MAX_SCORE_ROWS) : 0;
    return (struct extents){
        .slice = min64(capacity->chunk, latent || compressed ? 512 : 1024),
        .logit_rows = min64(capacity->chunk, 32),
        .routed_stride = routed_stride,
        .widest_input = d->mtp_layers ? 2 * d->hidden : d->hidden,
        .mlp_width = widest(d, W_GATE),
        .expert_width = widest(d, W_EXPERT_GATE),
        .head_output = latent ? d->kv_rank : d->value_dim,
        .head_key = latent ? d->kv_rank + d->rope.dims : d->key_dim,
        .page_tables = min64(capacity->sequences, capacity->chunk) * ceil_div(capacity->context, PAGE_TOKENS),
        .attended = max64((int64_t)d->heads * d->value_dim, (int64_t)d->delta.value_heads * d->delta.value_dim),
        .entry_stride = compressed ? (int64_t)4 * (d->key_dim + d->index.dim) : d->index.dim,
        .index_column = compressed ? (int64_t)4 * d->key_dim : 0,
        .index_heads = round_up(d->index.heads, 8),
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
    a->routed = take_words(arena, chunk * x.routed_stride);
    a->final = take_words(arena, d->mtp_layers ? chunk * d->hidden : 0);
    a->joined = take_words(arena, d->mtp_layers ? chunk * 2 * d->hidden : 0);
    a->query_latent = take_words(arena, x.slice * d->q_rank);
    a->query = take_words(arena, x.slice * d->heads * description_query_width(d));
    a->key_value = take_words(arena, x.slice * description_cache_width(d));
    a->latent = take_words(arena, x.slice * d->heads * d->kv_rank);
    a->attended = take_words(arena, x.slice * x.attended);
    a->gate_logits = take_words(arena, chunk * d->routing.experts);
    a->shared_gates = take_words(arena, chunk);
    a->logits = take_words(arena, x.logit_rows * d->vocabulary);
    a->delta_rows = take_words(arena, x.slice * delta_row_floats(&d->delta));
    a->entry_inputs = take_words(arena, x.slice * x.entry_stride);
    a->index_query = take_words(arena, x.slice * d->index.heads * d->index.dim);
    a->index_weights = take_words(arena, x.slice * x.index_heads);
    a->scores = take_words(arena, x.score_rows * x.score_stride);
    a->selected = take_words(arena, chunk * d->index.top_k);
    a->grouped = take_words(arena, x.slice * d->output_groups * d->output_rank);
    a->streams = take_words(arena, chunk * d->streams.count * d->hidden);
    a->stream_parts = take_words(arena, d->streams.count ? chunk * STREAM_PARTS * (1 + stream_logits(&d->streams)) : 0);
    a->stream_mix = take_words(arena, chunk * stream_logits(&d->streams));
}

/* Of W_O. */
static int64_t output_inputs(const struct description *d, struct extents x) {
    return max64(x.attended, (int64_t)d->output_groups * d->output_rank);
}

static int64_t host_worker_floats(const struct description *d, const struct capacity *capacity, struct extents x) {
    int64_t attention = attention_scratch_floats(x.head_key, x.head_output);
    int64_t expanded = d->attention == ATTENTION_MLA ? attention_scratch_floats(d->key_dim, d->value_dim) +
                                                           (int64_t)HOST_EXPAND_KEYS * 2 * (d->key_dim + d->value_dim)
                                                     : 0;
    int64_t head = d->output_groups ? x.attended / d->output_groups : max64(x.head_key, d->key_dim);
    int64_t batch = HOST_BATCH * round_up(head, INPUT_BLOCK);
    int64_t row = max64(max64(d->hidden, d->q_rank), (int64_t)2 * d->routing.experts);
    attention =
        max64(attention, max64(delta_scratch_floats(&d->delta), scan_scratch_floats(d->index.heads, d->index.dim)));
    return round_up(
        max64(max64(attention, expanded), max64(max64(batch, row), (int64_t)capacity->chunk * HOST_SUM_ROWS)), 1024);
}

void workspace_take_host_scratch(struct arena *arena, const struct description *d, const struct capacity *capacity,
                                 int shards, int threads, struct host_scratch *s) {
    struct extents x = workspace_extents(d, capacity);
    int64_t chunk = capacity->chunk, pairs = chunk * d->routing.top_k;
    for (int form = 0; form < INPUT_FORM_COUNT; form++) {
        int64_t widest_in_slice = max64(d->q_rank, form == INPUT_F32 ? 0 : output_inputs(d, x));
        int64_t bytes = max64(chunk * input_bytes(form, x.widest_input), x.slice * input_bytes(form, widest_in_slice));
        s->inputs[form] = arena_take(arena, max64(bytes, HOST_EXPAND_KEYS * input_bytes(form, d->kv_rank)));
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

    s->span_outputs = take_words(arena, x.head_output * HOST_SPANS * d->heads);
    s->span_log_sums = take_words(arena, max64(HOST_SPANS, x.slice) * d->heads);
    s->expanding = take_words(arena, d->kv_rank ? HOST_EXPAND_KEYS * x.head_key : 0);
    s->worker_floats = host_worker_floats(d, capacity, x);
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
    s->step_bytes = 16 + 4 * (chunk * (6 + description_cos_sin_floats(d)) + (d->window ? 2 : 1) * x.page_tables);
    s->step = arena_take(arena, s->step_bytes);

    int64_t in_slice = max64(max64(d->q_rank, output_inputs(d, x)), d->heads * max64(d->key_dim, x.head_output));
    s->inputs = take_gpu_inputs(arena, few * max64(x.widest_input, in_slice),
                                max64(chunk * x.widest_input, x.slice * in_slice), max64(chunk, x.slice * d->heads));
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

    s->span_rows = d->heads * min64(128, few * ceil_div(capacity->context, PAGE_TOKENS));
    s->span_outputs = take_words(arena, s->span_rows * x.head_output);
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
