/* Lays out the workspaces. Counting and taking run the same code, so a plan's figures are exact. */
#include "daemon/placement/workspace.h"

#include <stddef.h>

#include "kernels/cuda/types.h"
#include "kernels/key_list.h"

enum { ARENA_ALIGNMENT = 256, SLICE = 1024, WIDE_SLICE = 512 };
/* The indexer scores so many tokens at a time that they fill whole tiles. */
enum { SCORES = 4 << 20, SCORE_ROWS = 32, MAX_SCORE_ROWS = 256 };

_Static_assert((int)PAGE_TOKENS == (int)LIST_PAGE, "entries lie in the cache's pages");

void *arena_take(struct arena *arena, int64_t bytes) {
    void *start = arena->base ? arena->base + arena->used : NULL;
    arena->used += round_up(bytes, ARENA_ALIGNMENT);
    return start;
}

static int64_t widest(const struct description *d, enum role role) {
    return LARGEST(d, l->of[role] ? l->of[role]->rows : 0);
}

static struct page_shape page_shape_of(const struct mixer_needs *needs, enum cache_type type) {
    int64_t key = cache_row_bytes(type, needs->key_dim);
    int64_t value = needs->separate_values ? cache_row_bytes(type, needs->value_dim) : 0;
    int64_t head = PAGE_TOKENS * (key + value);
    return (struct page_shape){key, value, head, head * needs->kv_heads};
}

/* The parts that lie in the KV pool's pages come from `paged`. */
static struct layer_cache take_cache(struct arena *arena, struct arena *paged, int64_t pages,
                                     const struct description *d, const struct capacity *capacity, int layer,
                                     bool with_entries) {
    const struct mixer_config *m = layer_mixer(d, layer);
    const struct mixer_needs *needs = &d->layer[layer].needs;
    int64_t entries = m->ratio && with_entries ? pages * entries_in_page(m->ratio) : 0;
    struct layer_cache cache = {.type = capacity->cache_type,
                                .kv_heads = needs->kv_heads,
                                .key_dim = needs->key_dim,
                                .value_dim = needs->value_dim,
                                .window = m->window,
                                .in_window_pool = m->window > 0,
                                .page = page_shape_of(needs, capacity->cache_type),
                                .state_floats = needs->state_floats};
    int window_pages = layer >= d->layers ? capacity_drafter_window_pages(capacity) : capacity_window_pages(capacity);
    cache.keys = cache.in_window_pool ? arena_take(arena, window_pages * cache.page.page)
                                      : arena_take(paged, pages * cache.page.page);
    cache.entries = arena_take(paged, entries * cache_row_bytes(cache.type, needs->entry_dim));
    cache.index = arena_take(paged, entries * cache_row_bytes(CACHE_F16, needs->index_dim));
    if (needs->index_inputs) cache.index_inputs = take_words(paged, pages * PAGE_TOKENS * needs->index_inputs);
    int states = capacity->states + (d->layer[layer].drafts ? capacity->sequences : 0);
    cache.states = take_words(arena, states * cache.state_floats);
    return cache;
}

struct layer_cache workspace_take_cache(struct arena *arena, const struct description *d, const struct plan *plan,
                                        int layer) {
    return take_cache(arena, arena, plan->capacity.pages, d, &plan->capacity, layer,
                      entries_layer(d, plan->layer, layer) == layer);
}

struct layer_cache workspace_take_framed_cache(struct arena *arena, struct arena *frame, const struct description *d,
                                               const struct plan *plan, int layer) {
    return take_cache(arena, frame, 1, d, &plan->capacity, layer, entries_layer(d, plan->layer, layer) == layer);
}

int64_t workspace_cache_bytes(const struct description *d, const struct capacity *capacity, int layer,
                              bool with_entries, int pages) {
    struct arena arena = {0};
    take_cache(&arena, &arena, pages, d, capacity, layer, with_entries);
    return arena.used;
}

int64_t workspace_page_bytes(const struct description *d, const struct capacity *capacity, int layer,
                             bool with_entries) {
    struct arena frame = {0};
    take_cache(&(struct arena){0}, &frame, 1, d, capacity, layer, with_entries);
    return frame.used;
}

static int64_t selection_words(const struct description *d) {
    return LARGEST(d, (int64_t)indexer_lists(&l->mixer.index) * l->mixer.index.top_k);
}

static bool shares_selections(const struct description *d) {
    for (int layer = 0; layer < (d->drafter ? d->drafter : d)->layers; layer++)
        if (d->layer[layer].mixer.selects && !d->layer[layer].of[W_INDEX_Q]) return true;
    return false;
}

static int64_t new_entry_floats(const struct description *d) {
    return LARGEST(d, l->mixer.shares_entries ? l->needs.entry_dim + l->needs.index_dim : 0);
}

static int64_t score_floats(const struct mixer_config *m, const struct capacity *capacity) {
    if (!m->selects) return 0;
    return indexer_lists(&m->index) *
           round_up(indexer_score_floats(&m->index, m->ratio, capacity->context), PAGE_TOKENS);
}

struct description workspace_bounds(const struct description *d) {
    struct description bounds = *d;
    if (!d->drafter) return bounds;
    bounds.hidden = max64(d->hidden, d->drafter->hidden);
    bounds.vocabulary = max64(d->vocabulary, d->drafter->vocabulary);
    bounds.routing.experts = (int)max64(d->routing.experts, d->drafter->routing.experts);
    bounds.routing.top_k = (int)max64(d->routing.top_k, d->drafter->routing.top_k);
    if (!d->streams.count) bounds.streams = d->drafter->streams;
    return bounds;
}

int64_t workspace_slice(const struct description *d, const struct capacity *capacity) {
    /* Dense MLA expands its whole cache once for each slice, and that is much of a GPU's time at depth. */
    bool narrows = LARGEST(d, l->needs.wide && !(capacity->has_gpus && l->needs.latent && !l->mixer.selects));
    return min64(capacity->chunk, narrows ? WIDE_SLICE : SLICE);
}

struct extents workspace_extents(const struct description *d, const struct capacity *capacity) {
    struct description bounds = workspace_bounds(d);
    d = &bounds;
    bool taps = description_has_taps(d), joins = description_keeps_rows(d);
    int64_t routed_stride = round_up(d->hidden + (int64_t)2 * d->routing.top_k, 16);
    int64_t entries = LARGEST(d, score_floats(&l->mixer, capacity));
    int64_t score_rows = entries ? min64(max64(SCORES / entries & -SCORE_ROWS, SCORE_ROWS), MAX_SCORE_ROWS) : 0;
    return (struct extents){
        .slice = workspace_slice(d, capacity),
        .latent_rows = min64(capacity->chunk, WIDE_SLICE),
        .logit_rows = min64(capacity->chunk, 32),
        .routed_stride = routed_stride,
        .widest_input = joins ? 2 * d->hidden : d->hidden,
        .experts = d->routing.experts,
        .mtp_rows = joins ? max64(capacity->chunk, description_mtp_streams(d)) : 0,
        .mlp_width = widest(d, W_GATE),
        .expert_width = widest(d, W_EXPERT_GATE),
        .heads = LARGEST(d, l->mixer.heads),
        .page_tables = min64(capacity->sequences, capacity->chunk) * ceil_div(capacity->context, PAGE_TOKENS),
        .output_input = LARGEST(d, max64(l->needs.attended, l->needs.grouped)),
        .score_rows = min64(score_rows, capacity->chunk),
        .score_stride = entries,
        .message = max64(routed_stride, d->streams.count * d->hidden),
        .handoff = {[HANDOFF_SELECTION] = shares_selections(d) ? selection_words(d) : 0,
                    [HANDOFF_CANDIDATES] = LARGEST(d, l->mixer.index.candidates.top_k),
                    [HANDOFF_ENTRIES] = new_entry_floats(d),
                    [HANDOFF_STREAM_MIX] = d->streams.single_pass ? stream_logits(&d->streams) : 0,
                    [HANDOFF_FEATURES] = taps ? d->drafter->hidden : 0,
                    [HANDOFF_TAP_SQUARES] = taps && d->drafter->drafting.tap_norm == TAP_NORM_JOINT},
    };
}

static struct mixer_buffers take_mixer_buffers(struct arena *arena, const struct description *d, int64_t chunk,
                                               const struct extents *x) {
    int64_t slice = x->slice;
    struct mixer_buffers b;
    b.query_latent = take_words(arena, slice * LARGEST(d, l->needs.query_latent));
    b.query = take_words(arena, slice * LARGEST(d, l->needs.query));
    b.key_value = take_words(arena, slice * LARGEST(d, l->needs.key_value));
    b.latent = take_words(arena, x->latent_rows * LARGEST(d, l->needs.latent));
    b.attended = take_words(arena, slice * LARGEST(d, l->needs.attended));
    b.grouped = take_words(arena, slice * LARGEST(d, l->needs.grouped));
    b.delta_rows = take_words(arena, slice * LARGEST(d, l->needs.delta_rows));
    b.compressor = take_words(arena, slice * LARGEST(d, l->needs.compressor));
    b.index_keys = take_words(arena, slice * LARGEST(d, l->needs.index_keys));
    b.output = take_words(arena, widest(d, W_POST_ATTENTION_NORM) ? slice * d->hidden : 0);
    b.index_query = take_words(arena, slice * widest(d, W_INDEX_Q));
    b.index_weights = take_words(arena, slice * LARGEST(d, indexer_weight_stride(&l->mixer.index)));
    b.selected = take_words(arena, chunk * selection_words(d));
    b.candidates = take_words(arena, chunk * LARGEST(d, l->mixer.index.candidates.top_k));
    b.new_entries = take_words(arena, chunk * new_entry_floats(d));
    return b;
}

void workspace_take_streams(struct arena *arena, const struct description *d, int64_t rows, struct activations *a) {
    a->streams = take_words(arena, rows * d->streams.count * d->hidden);
    a->stream_parts = take_words(arena, d->streams.count ? rows * STREAM_PARTS * (1 + stream_logits(&d->streams)) : 0);
    a->stream_mix = take_words(arena, rows * stream_logits(&d->streams));
}

void workspace_take_activations(struct arena *arena, const struct description *d, const struct capacity *capacity,
                                struct activations *a) {
    struct description bounds = workspace_bounds(d);
    d = &bounds;
    struct extents x = workspace_extents(d, capacity);
    int64_t chunk = capacity->chunk;
    a->hidden = take_words(arena, chunk * d->hidden);
    a->moe.partial = take_words(arena, chunk * d->hidden);
    a->moe.mlp_output = take_words(arena, widest(d, W_POST_MLP_NORM) ? chunk * d->hidden : 0);
    a->moe.routed = take_words(arena, chunk * x.routed_stride);
    a->final = take_words(arena, chunk * drafter_row_floats(d));
    a->features = take_words(arena, chunk * x.handoff[HANDOFF_FEATURES]);
    a->tap_squares = take_words(arena, chunk * x.handoff[HANDOFF_TAP_SQUARES]);
    a->joined = take_words(arena, x.mtp_rows * 2 * d->hidden);
    a->mixer = take_mixer_buffers(arena, d, chunk, &x);
    a->moe.gate_logits = take_words(arena, chunk * d->routing.experts);
    a->moe.shared_gates = take_words(arena, chunk);
    a->logits = take_words(arena, x.logit_rows * d->vocabulary);
    workspace_take_streams(arena, d, chunk, a);
    a->stream_low_rank = take_words(arena, x.slice * d->streams.count * d->streams.rank);
    struct ngram_shape ngram = d->ngram ? ngram_shape_of(d) : (struct ngram_shape){0};
    a->ngram_embeddings = take_words(arena, x.slice * ngram_width(d->ngram));
    a->ngram_rows = take_words(arena, d->ngram ? x.slice * ngram_row_floats(&ngram) : 0);
}

int64_t workspace_mailbox_bytes(const struct description *d, const struct capacity *capacity, int gpus) {
    struct extents x = workspace_extents(d, capacity);
    int64_t words = x.message;
    for (int kind = 0; kind < HANDOFFS; kind++) words += x.handoff[kind];
    int64_t mailboxes = capacity->chunk * words * 4 + (1 + HANDOFFS) * (int64_t)sizeof(struct mailbox);
    return (1 + gpus) * mailboxes + (int64_t)sizeof(struct mailbox) + 4L * d->routing.experts;
}

int64_t workspace_transfer_bytes(const struct description *d, const struct capacity *capacity, int gpus) {
    if (!gpus) return 0;
    return workspace_mailbox_bytes(d, capacity, gpus) +
           workspace_extents(d, capacity).logit_rows * workspace_bounds(d).vocabulary * 4;
}

int64_t workspace_exchange_bytes(const struct description *d, const struct capacity *capacity) {
    return (1 + capacity->chunk) * (workspace_extents(d, capacity).routed_stride + d->hidden + 1) * 4;
}
