/* Lays out the workspaces. Counting and taking run the same code, so a plan's figures are exact. */
#include "daemon/placement/workspace.h"

#include <stddef.h>

#include "daemon/placement/gpu_scratch.h"
#include "daemon/placement/host_scratch.h"
#include "kernels/cpu/attention.h"

enum { ARENA_ALIGNMENT = 256 };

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

struct extents workspace_extents(const struct description *d, const struct capacity *capacity) {
    bool latent = d->attention == ATTENTION_MLA;
    return (struct extents){
        .slice = min64(capacity->chunk, latent ? 512 : 1024),
        .logit_rows = min64(capacity->chunk, 32),
        .routed_stride = round_up(d->hidden + (int64_t)2 * d->routing.top_k, 16),
        .widest_input = d->draft_layers ? 2 * d->hidden : d->hidden,
        .network_width = widest(d, W_GATE),
        .expert_width = widest(d, W_EXPERT_GATE),
        .head_output = latent ? d->kv_rank : d->value_dim,
        .head_key = latent ? d->kv_rank + d->rope.dims : d->key_dim,
        .page_tables = min64(capacity->sequences, capacity->chunk) * ceil_div(capacity->context, PAGE_TOKENS),
    };
}

void workspace_take_activations(struct arena *arena, const struct description *d, const struct capacity *capacity,
                                struct activations *a) {
    struct extents x = workspace_extents(d, capacity);
    int64_t chunk = capacity->chunk;
    a->hidden = take_words(arena, chunk * d->hidden);
    a->partial = take_words(arena, chunk * d->hidden);
    a->routed = take_words(arena, chunk * x.routed_stride);
    a->final = take_words(arena, d->draft_layers ? chunk * d->hidden : 0);
    a->joined = take_words(arena, d->draft_layers ? chunk * 2 * d->hidden : 0);
    a->query_latent = take_words(arena, x.slice * d->q_rank);
    a->query = take_words(arena, x.slice * d->heads * d->key_dim);
    a->key_value = take_words(arena, x.slice * description_cache_width(d));
    a->latent = take_words(arena, x.slice * d->heads * d->kv_rank);
    a->attended = take_words(arena, x.slice * d->heads * d->value_dim);
    a->gate_logits = take_words(arena, chunk * d->routing.experts);
    a->shared_gates = take_words(arena, chunk);
    a->logits = take_words(arena, x.logit_rows * d->vocabulary);
}

static int64_t host_worker_floats(const struct description *d, const struct capacity *capacity, struct extents x) {
    int64_t attention = attention_scratch_floats(x.head_key, x.head_output);
    int64_t expanded = d->attention == ATTENTION_MLA ? attention_scratch_floats(d->key_dim, d->value_dim) +
                                                           (int64_t)HOST_EXPAND_KEYS * 2 * (d->key_dim + d->value_dim)
                                                     : 0;
    int64_t batch = HOST_BATCH * round_up(max64(x.head_key, d->key_dim), INPUT_BLOCK);
    int64_t row = max64(max64(d->hidden, d->q_rank), (int64_t)2 * d->routing.experts);
    return round_up(
        max64(max64(attention, expanded), max64(max64(batch, row), (int64_t)capacity->chunk * HOST_SUM_ROWS)), 1024);
}

void workspace_take_host_scratch(struct arena *arena, const struct description *d, const struct capacity *capacity,
                                 int shards, int threads, struct host_scratch *s) {
    struct extents x = workspace_extents(d, capacity);
    int64_t chunk = capacity->chunk, pairs = chunk * d->routing.top_k;
    for (int form = 0; form < INPUT_FORM_COUNT; form++) {
        int64_t widest_in_slice = max64(d->q_rank, form == INPUT_F32 ? 0 : (int64_t)d->heads * d->value_dim);
        int64_t bytes = max64(chunk * input_bytes(form, x.widest_input), x.slice * input_bytes(form, widest_in_slice));
        s->inputs[form] = arena_take(arena, max64(bytes, HOST_EXPAND_KEYS * input_bytes(form, d->kv_rank)));
    }
    s->shard_sums = take_words(arena, (shards - 1) * chunk * d->hidden);

    int64_t values = chunk * x.network_width + pairs * x.expert_width;
    s->intermediates = take_words(arena, values);
    s->encoded_intermediates = arena_take(arena, 2 * values + (chunk + pairs) * shards * input_bytes(INPUT_WIDE, 1));
    s->unfinished = take_words(arena, x.network_width / INPUT_BLOCK + shards +
                                          d->routing.experts * (x.expert_width / INPUT_BLOCK + shards));
    s->expert_ends = take_words(arena, d->routing.experts);
    s->expert_tokens = take_words(arena, pairs);
    s->expert_mix = take_words(arena, pairs);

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
    int64_t mailboxes = (1 + gpus) * (capacity->chunk * x.routed_stride * 4 + (int64_t)sizeof(struct mailbox));
    return arena.used + mailboxes + x.logit_rows * d->vocabulary * 4;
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
    s->step_bytes = 16 + 4 * (chunk * (4 + d->rope.dims) + (d->window ? 2 : 1) * x.page_tables);
    s->step = arena_take(arena, s->step_bytes);

    int64_t in_slice = max64(d->q_rank, d->heads * max64(d->key_dim, max64(d->value_dim, x.head_output)));
    s->inputs = take_gpu_inputs(arena, few * max64(x.widest_input, in_slice),
                                max64(chunk * x.widest_input, x.slice * in_slice), max64(chunk, x.slice * d->heads));
    s->router_parts = take_words(arena, few * GPU_ROUTER_PARTS * experts);
    s->round_rows = top_k ? max64(chunk, min64(chunk, 1024) * top_k) : 0;
    int64_t values = max64(x.slice * x.network_width, s->round_rows * x.expert_width);
    s->intermediates = take_gpu_inputs(arena, few * max64(x.network_width, top_k * x.expert_width), values,
                                       max64(chunk, s->round_rows));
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
