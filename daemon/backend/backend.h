/* The operations that a forward pass is written in. Each device has one backend.
 *
 * Pointers are into the device's own activations. A GPU's operations only queue work; see gpu.h for their errors. */
#pragma once

#include <stddef.h>

#include "daemon/placement/workspace.h"
#include "kernels/head_rows.h"
#include "kernels/key_list.h"
#include "kernels/kv_compression.h"
#include "proto/support/error.h"

/* One pass's tokens, in host memory. */
struct step {
    int sequences, tokens, outputs;
    const int32_t *token;      /* [tokens] */
    const int32_t *position;   /* [tokens] */
    const int32_t *first_page; /* [tokens]: where its sequence's table starts in `pages` */
    const int32_t *output_row; /* [outputs], rising */
    const float *cos_sin;      /* [tokens][ropes][rope.dims]: each pair's cosine, then each pair's sine */
    const int32_t *pages;
    const int32_t *window_pages; /* likewise for the layers with a window, if there are any */
    int page_count;
    uint64_t ticket; /* above that of every earlier message between devices */
    /* [tokens]: the slot with the state before the token, and the one to get the state after it; -1 for none. The last
     * token of a sequence or a slice has the second, and so the next has the first, unless it is at position 0. */
    const int32_t *state_from, *state_to;
};

/* How many of the tokens from `first` to `end` belong to the first one's sequence. */
static inline int step_run(const struct step *step, int first, int end) {
    int count = 1;
    while (first + count < end && step->first_page[first + count] == step->first_page[first]) count++;
    return count;
}

static inline const int32_t *step_pages(const struct step *step, const struct description *d, int layer) {
    return layer_mixer(d, layer)->window ? step->window_pages : step->pages;
}

/* Consecutive tokens of the step, and the row of the slice's buffers that the first has. */
struct token_range {
    int first, count, row;
};

enum { MAX_TARGETS = 7 };

/* For each target: out (+)= scale * (weight . norm(input) + bias) */
struct projection {
    const float *input;
    int64_t input_stride;
    int tokens;
    const struct weight *norm; /* optional */
    float epsilon;
    int count;
    struct projection_target {
        const struct weight *weight, *bias; /* the bias is optional */
        float *out;
        int64_t stride;
    } target[MAX_TARGETS];
    float scale;
    bool add;
};

/* out (+)= residual_scale * (the layer's MLP or shared expert, with `mlp`, + the chosen experts that the expert table
 * gives this device), from activations.routed. */
struct feed_forward {
    int layer, tokens;
    bool mlp;
    float *out;
    bool add;
    const bool *pairs; /* optional, on the host: [tokens][top_k], which of the choices to compute */
};

/* out (+)= rms_norm(input) * norm, for rows of the model's width. */
struct rms_norm_operands {
    const float *input;
    int rows;
    const struct weight *norm;
    float epsilon;
    float *out;
    int64_t out_stride;
    bool add;
};

struct backend {
    const struct backend_operations *operations;
    struct activations activations;
};

struct backend_operations {
    void (*destroy)(struct backend *backend);
    /* The step lasts until the next. */
    void (*begin)(struct backend *backend, const struct step *step);

    /* Fills `hidden`, or each of the streams. */
    void (*embed)(struct backend *backend);
    void (*project)(struct backend *backend, const struct projection *projection);
    void (*rms_norm)(struct backend *backend, const struct rms_norm_operands *job);
    /* Each head's input through that head's matrix. */
    void (*project_heads)(struct backend *backend, const struct weight *weight, struct head_rows in,
                          struct head_rows out, int tokens);
    /* Normalises and rotates `query` and `key_value`, and adds the second to the cache. */
    void (*store_keys)(struct backend *backend, int layer, struct token_range range);
    /* From `query` to `attended`; with MLA, from `latent` and the rotated part of `query`, to `latent`. */
    void (*attend)(struct backend *backend, int layer, struct token_range range);
    /* MLA, optional: one sequence's tokens from `query` to `attended`, by expanding the cache. */
    void (*attend_expanded)(struct backend *backend, int layer, struct token_range range);
    /* As `attend`, over each token's list of keys. */
    void (*attend_sparse)(struct backend *backend, int layer, struct token_range range);
    /* From `entry_inputs` to the cache's entries and index, and to the states that the step saves. */
    void (*store_compressed_kv)(struct backend *backend, int layer, struct token_range slice);
    /* From `index_query` and `index_weights` to `selected`. */
    void (*select)(struct backend *backend, int layer, struct token_range range);
    /* In `attended`: applies the heads' gates, or turns back what rope has turned of compressed attention's values. */
    void (*finish_heads)(struct backend *backend, int layer, struct token_range range);
    /* Gated DeltaNet: from `delta_rows` to `attended`, and to the states that the step saves. */
    void (*gated_delta_net)(struct backend *backend, int layer, struct token_range slice);
    /* From `streams` to `hidden` and `stream_mix`. `mix` has the matrix, its bias and its scales. */
    void (*hyper_connections_pre)(struct backend *backend, const struct weight *const *mix, int rows);
    /* From those two to `streams`. */
    void (*hyper_connections_post)(struct backend *backend, int rows);
    /* Moves the outputs' rows to the start of the residual stream. */
    void (*keep_outputs)(struct backend *backend);
    /* From `hidden` to `routed`; a dense layer only normalises. */
    void (*route)(struct backend *backend, int layer, int tokens);
    void (*feed_forward)(struct backend *backend, const struct feed_forward *job);
    /* Adds the choices that `route` has made since the last call to counts [layers][experts]. */
    void (*take_counts)(struct backend *backend, uint64_t *counts);

    /* For a layer whose attention is on this device. */
    const struct layer_cache *(*layer_cache)(struct backend *backend, int layer);
    /* Within the device's memory, and in order with its other operations. */
    void (*copy_bytes)(struct backend *backend, const void *from, void *to, int64_t bytes);
    /* On the host alone: to (+)= from. */
    void (*copy_floats)(struct backend *backend, const float *from, float *to, int64_t count, bool add);
};

static inline int32_t *routed_choices(const struct description *d, float *row) {
    return (int32_t *)(row + d->hidden);
}

static inline float *routed_mix(const struct description *d, float *row) {
    return row + d->hidden + d->routing.top_k;
}

/* Whether W_Q_NORM or W_K_NORM takes all heads as one row. */
static inline bool norm_spans_heads(const struct mixer_config *m, const struct weight *norm) {
    return norm && norm->cols > m->key_dim;
}

static inline const struct weight *head_weight(const struct description *d) {
    return d->global.of[W_HEAD] ? d->global.of[W_HEAD] : d->global.of[W_EMBEDDING];
}

/* The rows that go from layer to layer, and the floats in one. */
static inline float *residual_rows(const struct description *d, const struct activations *a) {
    return d->streams.count ? a->streams : a->hidden;
}

static inline int64_t residual_width(const struct description *d) {
    return max64(d->streams.count, 1) * d->hidden;
}

/* Where rope begins in a head of queries, and in one of the index. */
static inline int first_rotated(const struct mixer_config *m) {
    return m->kind == MIXER_GQA ? 0 : m->key_dim - m->rope->dims;
}

static inline int indexer_first_rotated(const struct description *d, const struct mixer_config *m) {
    return m->kind == MIXER_MLA ? 0 : d->index.dim - m->rope->dims;
}

/* Whether a token has too many entries to see them all. */
static inline bool layer_selects_at(const struct description *d, int layer, int position) {
    const struct mixer_config *m = layer_mixer(d, layer);
    return m->selects && entry_count(m->ratio, position) > d->index.top_k;
}

/* With MLA, the entries are the tokens' own keys. */
static inline struct key_lists layer_key_lists(const struct description *d, int layer,
                                               const struct layer_cache *cache) {
    const struct mixer_config *m = layer_mixer(d, layer);
    return (struct key_lists){.recent = cache->keys,
                              .entries = m->kind == MIXER_MLA ? cache->keys : cache->entries,
                              .row_bytes = cache->page.key,
                              .window = m->window,
                              .ratio = m->ratio,
                              .top_k = m->selects ? d->index.top_k : 0};
}

/* For a slice's entries, or for those of the index. It lacks its bias and the step's arrays. */
static inline struct compressor layer_pooling(const struct description *d, int layer, bool index,
                                              const struct layer_cache *cache, const struct extents *extents,
                                              const float *entry_inputs) {
    const struct mixer_config *m = layer_mixer(d, layer);
    int width = index ? d->index.dim : m->key_dim;
    const float *values = entry_inputs + (index ? extents->index_column : 0);
    return (struct compressor){.ratio = m->ratio,
                               .width = width,
                               .overlaps = m->selects,
                               .values = values,
                               .gates = values + (int64_t)2 * width,
                               .stride = extents->entry_stride,
                               .states = cache->states + (index ? compressor_state_floats(m->key_dim) : 0),
                               .state_stride = cache->state_floats};
}
