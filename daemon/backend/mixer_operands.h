/* The operands of the operations that token mixers are written in. They name no layer and no kind of model.
 *
 * A pointer to activations is to row 0 of a slice's buffer, and the operation works on the rows of its `range`. */
#pragma once

#include "daemon/placement/workspace.h"
#include "kernels/head_rows.h"
#include "kernels/key_list.h"
#include "kernels/kv_compression.h"

/* Consecutive tokens of the step, and the row of the slice's buffers that the first has. */
struct token_range {
    int first, count, row;
};

/* Heads of queries, keys or values, and what they go through: RMSNorm, and then RoPE. */
struct head_operand {
    struct head_rows rows;
    int heads, width;
    int normed;                /* so many of each head's first values go through RMSNorm; 0 for none */
    const struct weight *norm; /* optional: its weights. If they are wider than a head, all heads are one row */
    int first_rotated;
};

static inline bool norm_spans_heads(const struct head_operand *heads) {
    return heads->norm && heads->norm->cols > heads->width;
}

/* Queries change in place, and keys and values go to the KV cache. Values are not rotated. They may be the keys' own
 * rows, and are then read before those heads change. */
struct store_kv_operands {
    struct token_range range;
    struct head_operand queries, keys, values; /* values.heads is 0 for a cache of keys alone */
    const struct rope *rope;
    float epsilon;
    const struct layer_cache *cache;
};

/* out = softmax(scale * query . keys) . values, over the keys up to each token's own */
struct attention_operands {
    struct token_range range;
    int heads;
    float *queries; /* [slice][heads][query_width]; values past a key's width are not read */
    int query_width;
    bool absorbed; /* a query's first cache->value_dim values are in `out`, and the rest at the end of its row */
    float scale;
    const struct weight *sinks; /* optional: one more score for each head, whose value is zero */
    const struct layer_cache *cache;
    const struct key_lists *lists; /* optional: sparse attention, where each token sees only its list */
    const int32_t *selected;       /* with `lists`: [chunk][1 or kv_heads][lists->top_k] */
    float *out;                    /* [slice][heads][cache->value_dim] */
    bool bidirectional;            /* without `lists`: a token also sees its sequence's later ones in the range */
};

/* Attention for one sequence, whose heads' keys and values are expanded from a cache of latents. The rest of a cached
 * row ends each key. attention.out is [slice][heads][value_up->rows]. */
struct expanded_attention_operands {
    struct attention_operands attention;
    const struct weight *key_up, *value_up; /* [heads][width, latent] */
    const struct weight *key_absorb;        /* the transpose of key_up, which is not on a GPU */
};

/* With `queries`, multiplies each result by the sigmoid of its query's last `width` values. Otherwise undoes `rope` on
 * the end of each result. */
struct finish_heads_operands {
    struct token_range range;
    float *results; /* [slice][heads][width] */
    int heads, width;
    float *queries; /* [slice][heads][query_width] */
    int query_width;
    const struct rope *rope;
};

/* Each entry that a token of the slice ends goes through its norm and RoPE to `pages`, and the states are saved. */
struct compressed_kv_operands {
    struct token_range slice;
    struct compressor compressor; /* without its bias and the step's arrays, which the backend has */
    const struct weight *position_bias, *norm, *norm_bias; /* optional. The norm is RMSNorm, or with a bias LayerNorm */
    float *norm_first; /* optional: the compressor's values, which then get the norm in place, and the entries none */
    float *unrotated;  /* optional: [slice][unrotated_stride] gets entries before RoPE; zeros where a token ends none */
    int64_t unrotated_stride;
    float epsilon;
    const struct rope *rope;
    int first_rotated;
    bool interleaved;
    enum cache_type type;
    uint8_t *pages;
};

/* The indexer: gives the queries their norm and RoPE, scores each token's entries, and keeps the top k where there are
 * more. See kernels/indexer.h. */
struct select_operands {
    struct token_range range;
    struct indexer_shape shape;
    int ratio;
    float *queries;       /* [slice][heads][dim] */
    const float *weights; /* optional: [slice][weight_stride] */
    int64_t weight_stride;
    const struct weight *query_norm; /* optional: RMSNorm for each head */
    float epsilon;
    const struct rope *rope;
    int first_rotated;
    const uint8_t *keys; /* pages, in F16 */
    int32_t *candidates; /* [chunk][shape.candidates.top_k], rising */
    int32_t *selected;   /* [chunk][indexer_lists][top_k] */
};

/* See kernels/gated_delta_net.h. It also writes the states that the step saves. */
struct gated_delta_net_operands {
    struct token_range slice;
    struct delta_shape shape;
    const float *rows; /* [slice][delta_row_floats] */
    const struct weight *taps[DELTA_PARTS], *decay_bias, *decay_scale, *norm;
    float epsilon;
    const struct layer_cache *cache;
    float *out; /* [slice][value_heads][value_dim] */
};
