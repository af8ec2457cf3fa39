/* One description of a model, whatever its family and file type: its sizes, its choices, and where its weights are. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "daemon/checkpoint/roles.h"
#include "kernels/formats/format.h"
#include "kernels/gated_delta_net.h"
#include "kernels/gating.h"
#include "kernels/hyper_connections.h"
#include "kernels/routing.h"

/* A grid of scales in a tensor of its own. Weight (r, c) of the tensor has scale (r / block_rows, c / block_cols). */
struct scale_grid {
    int file;
    enum scale_type { SCALE_NONE, SCALE_F32, SCALE_F16, SCALE_BF16, SCALE_E8M0 } type;
    int64_t offset;
    int64_t block_rows, block_cols;
    int64_t first_row; /* of the matrix, in its tensor */
};

static inline int64_t scale_bytes(enum scale_type type) {
    return type == SCALE_F32 ? 4 : type == SCALE_E8M0 ? 1 : 2;
}

/* Where one matrix lies in the checkpoint: rows of blocks, or with `scales`, rows of bare levels. */
struct source {
    int file; /* index among the checkpoint's files */
    int64_t offset;
    enum weight_type type;
    bool transposed;  /* the file holds [cols, rows] */
    bool alternating; /* its rows alternate with another matrix's */
    bool second;      /* of those two */
    struct scale_grid scales;
};

static inline int64_t source_step(const struct source *source) {
    return source->alternating ? 2 : 1;
}

static inline int64_t source_row_bytes(const struct source *source, int64_t cols) {
    if (source->scales.type == SCALE_NONE) return format_row_bytes(source->type, cols);
    return source->type == TYPE_FP8 ? cols : cols / 2;
}

/* Blocks cannot be transposed, so such a matrix is decoded whole. */
static inline bool source_is_decoded_whole(const struct source *source) {
    return source->transposed && format_of(source->type)->block_values > 1;
}

/* What the loader's buffers hold: a row, a matrix that is decoded whole, and the bytes of any transposed one. */
enum { LIMIT_ROW_VALUES = 128 << 10, LIMIT_DECODED_VALUES = 2 << 20, LIMIT_TRANSPOSED_BYTES = 96 << 20 };

/* What becomes of a vector's values on their way from the file. */
enum value_change { CHANGE_NOTHING, CHANGE_ADD_ONE, CHANGE_TO_MINUS_EXP };

static inline void change_values(enum value_change change, float *values, int64_t count) {
    for (int64_t i = 0; change && i < count; i++)
        values[i] = change == CHANGE_ADD_ONE ? values[i] + 1 : -expf(values[i]);
}

struct weight {
    int index; /* in description.weights */
    enum role role;
    int layer;   /* -1 for the embedding, the output norm and the head */
    bool vector; /* or a table: held as plain F32 values, not as panels */
    enum value_change change;
    enum weight_type type; /* in memory. Where a source has another type, or is transposed, it is converted at load */
    int64_t count, rows, cols;
    struct source *sources; /* [count] */
    char *name;             /* in the file, for messages */
};

/* A set of weights by role; NULL where absent. */
struct weight_set {
    const struct weight *of[ROLE_COUNT];
    bool windowed; /* the layer sees only the last description.window keys */
    int ratio;     /* tokens for each entry, in a layer that attends to a list; otherwise 0 */
    bool selects;  /* among its entries: by its own index, or else as the last layer with one did */
};

static inline bool layer_is_recurrent(const struct weight_set *layer) {
    return layer->of[W_DELTA_TAPS];
}

/* Compressed attention has one head of keys, which are also its values: those of a window, and pooled entries. */
enum attention_kind { ATTENTION_GQA, ATTENTION_MLA, ATTENTION_COMPRESSED };

#define INDEX_NORM_EPSILON 1e-6F /* with MLA */

/* An entry's score is the sum over heads of weight * max(query . key, 0). */
struct indexer_shape {
    int top_k; /* 0 if no layer selects */
    int heads, dim;
    bool interleaved; /* its rope, which turns the first values with MLA, and otherwise the last */
};

/* Dynamic scaling begins only past the model's context. */
enum rope_type { ROPE_DEFAULT, ROPE_LINEAR, ROPE_YARN, ROPE_LLAMA3, ROPE_DYNAMIC };

/* The settings that a rope was made from, for writing them to another file. */
struct rope_recipe {
    enum rope_type type;
    double base, factor, mscale_all_dim;
    int64_t context;                               /* before scaling extends it */
    double original_context, beta_fast, beta_slow; /* YaRN */
    bool truncates;
};

/* Pair i of a head turns by position * frequencies[i], and is multiplied by `amplitude`. */
struct rope {
    int dims;           /* rotated values: the first of a GQA head, the last of any other */
    bool interleaved;   /* pair i is (2i, 2i + 1), not (i, i + dims / 2) */
    float *frequencies; /* [dims / 2], with any scaling applied */
    float amplitude;
    struct rope_recipe recipe;
};

struct description {
    char *name;                /* for people */
    const char *family;        /* as in config.json's model_type */
    const char *architecture;  /* as in GGUF */
    const char *chat_template; /* optional: the family's, for files that have none */
    int layers;                /* without any MTP layer */
    int mtp_layers;            /* MTP layers after those, where the checkpoint's scope has them */
    int64_t hidden, vocabulary;
    int64_t context; /* the model's own limit */
    float norm_epsilon;

    enum attention_kind attention;
    int heads, kv_heads;    /* kv_heads is 1 for MLA */
    int key_dim, value_dim; /* of a head; for MLA, before absorption */
    int q_rank, kv_rank;    /* MLA; q_rank may be 0 */
    float attention_scale;  /* multiplies the scores, YaRN's part included */
    int window;             /* 0 if no layer has one */
    struct rope rope;
    bool gated_heads; /* each query is followed by a gate, whose sigmoid multiplies that head's result */

    struct rope plain_rope;         /* compressed: for the layers without entries */
    int sparse_ratio, dense_ratio;  /* compressed: of the layers with an index, and of the others with entries */
    int output_groups, output_rank; /* compressed */
    struct indexer_shape index;
    struct delta_shape delta; /* all 0 if no layer is recurrent */
    struct streams streams;

    struct routing routing;
    struct gating gating;
    float embedding_scale, residual_scale, logit_scale; /* multipliers, 1 in most families */

    int weight_count;
    struct weight *weights;
    struct weight_set global;
    struct weight_set *layer; /* [layers + mtp_layers] */
};

static inline int description_all_layers(const struct description *d) {
    return d->layers + d->mtp_layers;
}

/* The values that one token adds to one layer's cache. */
static inline int64_t description_cache_width(const struct description *d) {
    if (d->attention == ATTENTION_MLA) return (int64_t)d->kv_rank + d->rope.dims;
    if (d->attention == ATTENTION_COMPRESSED) return d->key_dim;
    return (int64_t)d->kv_heads * (d->key_dim + d->value_dim);
}

/* The values that W_Q gives for one head. */
static inline int description_query_width(const struct description *d) {
    return d->gated_heads ? d->key_dim + d->value_dim : d->key_dim;
}

/* Whether a sequence has a state beside its pages, which cannot be rolled back. */
static inline bool description_has_state(const struct description *d) {
    return d->delta.taps || d->sparse_ratio || d->dense_ratio;
}

/* The sets of angles that a token has. Only compressed attention has more than the first. */
enum cos_sin_set { COS_SIN_OWN, COS_SIN_PLAIN, COS_SIN_OF_SPARSE_ENTRY, COS_SIN_OF_DENSE_ENTRY, COS_SIN_SETS };

static inline int64_t description_cos_sin_floats(const struct description *d) {
    return (int64_t)d->rope.dims * (d->attention == ATTENTION_COMPRESSED ? COS_SIN_SETS : 1);
}

/* Where a layer's own angles begin among a token's, and those of an entry that the token ends. */
static inline int64_t layer_cos_sin(const struct description *d, int layer) {
    return d->attention == ATTENTION_COMPRESSED && !d->layer[layer].ratio ? COS_SIN_PLAIN * d->rope.dims : 0;
}

static inline int64_t layer_entry_cos_sin(const struct description *d, int layer) {
    if (d->attention != ATTENTION_COMPRESSED) return 0;
    return (int64_t)(d->layer[layer].selects ? COS_SIN_OF_SPARSE_ENTRY : COS_SIN_OF_DENSE_ENTRY) * d->rope.dims;
}

/* NULL if two forms of a model of the same shapes compute alike. Otherwise, a setting in which they differ. */
const char *description_difference(const struct description *a, const struct description *b);

void description_drop_mtp(struct description *description);
void description_free(struct description *description);
