/* The operations that a forward pass is written in. Each device has one backend.
 *
 * Pointers are into the device's own activations. A GPU's operations only queue work; see gpu.h for their errors. */
#pragma once

#include <stddef.h>

#include "daemon/backend/gated_residual_operands.h"
#include "daemon/backend/mixer_operands.h"
#include "daemon/backend/moe_operands.h"
#include "daemon/backend/ngram_operands.h"
#include "kernels/block_convolution.h"
#include "kernels/half_rows.h"
#include "kernels/tap.h"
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
    uint64_t ticket; /* of the last message between devices before it was filled */
    /* [tokens]: the slot with the state before the token, and the one to get the state after it; -1 for none. The last
     * token of a sequence or a slice has the second, and so the next has the first, unless it is at position 0. */
    const int32_t *state_from, *state_to;
    /* A GPU's launches for it depend only on the three counts above, so that a graph could serve all steps like it. */
    bool graph_sized;
    /* It is some of the sequences of the last step to begin that was no part, from these on. */
    bool is_part;
    int first_sequence, first_token;
};

/* How many of the tokens from `first` to `end` belong to the first one's sequence. */
static inline int step_run(const struct step *step, int first, int end) {
    int count = 1;
    while (first + count < end && step->first_page[first + count] == step->first_page[first]) count++;
    return count;
}

static inline const int32_t *step_pages(const struct step *step, const struct layer_cache *cache) {
    return cache->in_window_pool ? step->window_pages : step->pages;
}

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

/* out = scale * the row of `weight` for each of the step's tokens */
struct embed_operands {
    const struct weight *weight;
    float scale;
    float *out; /* [tokens][copies][weight->cols] */
    int copies;
};

/* See kernels/hyper_connections.h. The step before a block goes from `values` to `hidden` and `mix`, and the step after
 * it from those two to `values`. */
struct hyper_connection_operands {
    struct streams streams;
    int rows;
    int64_t width;
    float *values; /* [rows][streams.count][width] */
    float *hidden; /* [rows][width] */
    float *mix;    /* [rows][stream_logits] */
    /* For the step before a block. */
    const struct weight *matrix, *bias, *scales;
    float epsilon;
    float *parts;     /* scratch: [rows][STREAM_PARTS][1 + stream_logits] */
    bool first_block; /* in single-pass mHC. Any later one finds the previous block's factors in `mix` */
};

/* out (+)= rms_norm(input) * norm, for rows as wide as the norm. With `groups`, the norm has so many parts, which the
 * rows take in turn. */
struct rms_norm_operands {
    const float *input;
    int rows;
    const struct weight *norm;
    float epsilon;
    float *out;
    int64_t out_stride;
    bool add;
    int groups; /* 0 is 1. It divides `rows` */
};

/* For the step's first rows, where each sequence is a block. */
struct convolution_operands {
    struct block_convolution convolution; /* without its `base` and `block_of`, which the backend has */
    const struct weight *bases;           /* optional: a stack of tables */
    int base;                             /* in that stack */
};

struct backend {
    const struct backend_operations *operations;
    struct activations activations; /* for its caller; an operation finds its buffers in its operands */
};

struct backend_operations {
    void (*destroy)(struct backend *backend);
    /* The step lasts until the next. */
    void (*begin)(struct backend *backend, const struct step *step);

    void (*embed)(struct backend *backend, const struct embed_operands *o);
    void (*project)(struct backend *backend, const struct projection *projection);
    void (*rms_norm)(struct backend *backend, const struct rms_norm_operands *job);
    /* values *= scale, a vector of one value */
    void (*scale)(struct backend *backend, float *values, int64_t count, const struct weight *scale);
    /* values = cap * tanh(values / cap) */
    void (*soft_cap)(struct backend *backend, float *values, int64_t count, float cap);
    void (*convolve_block)(struct backend *backend, const struct convolution_operands *o);
    /* Each head's input through that head's matrix. */
    void (*project_heads)(struct backend *backend, const struct weight *weight, struct head_rows in,
                          struct head_rows out, int tokens);

    /* The token mixers' operations; mixer_operands.h describes them. */
    void (*store_kv)(struct backend *backend, const struct store_kv_operands *o);
    void (*attend)(struct backend *backend, const struct attention_operands *o);
    void (*attend_expanded)(struct backend *backend, const struct expanded_attention_operands *o);
    void (*finish_heads)(struct backend *backend, const struct finish_heads_operands *o);
    void (*store_compressed_kv)(struct backend *backend, const struct compressed_kv_operands *o);
    void (*select)(struct backend *backend, const struct select_operands *o);
    void (*gated_delta_net)(struct backend *backend, const struct gated_delta_net_operands *o);

    void (*hyper_connections_pre)(struct backend *backend, const struct hyper_connection_operands *o);
    void (*hyper_connections_post)(struct backend *backend, const struct hyper_connection_operands *o);
    void (*gated_residual_read)(struct backend *backend, const struct gated_residual_operands *o);
    void (*gated_residual_write)(struct backend *backend, const struct gated_residual_operands *o);
    void (*gather_ngrams)(struct backend *backend, const struct ngram_gather_operands *o); /* on the host alone */
    void (*add_ngrams)(struct backend *backend, const struct ngram_operands *o);
    /* `norm` is the joint norm's, or NULL. */
    void (*read_tap)(struct backend *backend, const struct tap_rows *tap, const struct weight *norm);
    /* Moves the rows of the step's outputs to the start. */
    void (*keep_outputs)(struct backend *backend, float *rows, int64_t width);

    /* moe_operands.h describes these two. */
    void (*route)(struct backend *backend, const struct route_operands *o);
    void (*feed_forward)(struct backend *backend, const struct feed_forward *job);
    /* Adds the choices that `route` has made since the last call to counts [layers][experts]. */
    void (*take_counts)(struct backend *backend, uint64_t *counts);

    /* For a layer whose attention is on this device. */
    const struct layer_cache *(*layer_cache)(struct backend *backend, int layer);
    /* Within the device's memory, and in order with its other operations. */
    void (*copy_bytes)(struct backend *backend, const void *from, void *to, int64_t bytes);
    /* On the host alone: to (+)= from. */
    void (*copy_floats)(struct backend *backend, const float *from, float *to, int64_t count, bool add);
    /* Likewise, to and from 16 bits. */
    void (*pack_rows)(struct backend *backend, const struct half_rows *shape, const float *from, float *packed);
    void (*unpack_rows)(struct backend *backend, const struct half_rows *shape, const float *packed, float *to,
                        bool add);
};
