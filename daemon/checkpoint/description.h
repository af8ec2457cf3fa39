/* One description of a model, whatever its family and file type: its sizes, its choices, and where its weights are. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/formats/format.h"
#include "kernels/gating.h"
#include "kernels/routing.h"

/* Shapes are [count][rows, cols]: outputs by inputs. A vector is one row. */
enum role {
    W_EMBEDDING,   /* [vocabulary, hidden] */
    W_OUTPUT_NORM, /* vector [hidden] */
    W_HEAD,        /* [vocabulary, hidden]; absent when tied to the embedding */

    /* A layer for multi-token prediction has these beside those of an expert layer. */
    W_DRAFT_EMBEDDING,      /* optional: its own copy of W_EMBEDDING */
    W_DRAFT_EMBEDDING_NORM, /* vector [hidden] */
    W_DRAFT_HIDDEN_NORM,    /* vector [hidden] */
    W_DRAFT_PROJECTION,     /* [hidden, 2 * hidden], of those two norms' results */
    W_DRAFT_OUTPUT_NORM,    /* optional vector [hidden] */
    W_DRAFT_HEAD,           /* optional: its own copy of W_HEAD */

    W_ATTENTION_NORM, /* vector [hidden] */
    W_Q,              /* [heads * key_dim, hidden], or [heads * key_dim, q_rank] after W_Q_A */
    W_K,              /* GQA: [kv_heads * key_dim, hidden] */
    W_V,              /* GQA: [kv_heads * value_dim, hidden] */
    W_O,              /* [hidden, heads * value_dim] */
    W_Q_BIAS,         /* optional vectors, one value for each row of their matrix */
    W_K_BIAS,
    W_V_BIAS,
    W_O_BIAS,
    W_Q_NORM,    /* GQA, optional: vector [key_dim] for each head, or one over all of them */
    W_K_NORM,    /* likewise */
    W_SINKS,     /* GQA, optional: vector [heads], one more score for each softmax */
    W_Q_A,       /* MLA, if q_rank: [q_rank, hidden] */
    W_Q_A_NORM,  /* vector [q_rank] */
    W_KV_A,      /* MLA: [kv_rank + rope.dims, hidden] */
    W_KV_A_NORM, /* vector [kv_rank] */
    W_K_ABSORB,  /* MLA: [heads][kv_rank, key_dim - rope.dims], which takes a query to the latent space */
    W_K_EXPAND,  /* MLA: [heads][key_dim - rope.dims, kv_rank], its transpose, for long prefill on the CPU */
    W_V_EXPAND,  /* MLA: [heads][value_dim, kv_rank] */

    W_FFN_NORM,         /* vector [hidden] */
    W_GATE,             /* a dense layer's network, or an expert layer's shared experts as one: [width, hidden] */
    W_UP,               /* [width, hidden] */
    W_DOWN,             /* [hidden, width] */
    W_SHARED_GATE,      /* optional, F32: [1, hidden]. Its sigmoid multiplies the shared experts */
    W_ROUTER,           /* [experts, hidden], always F32 in memory; present in expert layers only */
    W_ROUTER_BIAS,      /* optional vector [experts], added to the scores for the choice alone */
    W_LOGIT_BIAS,       /* optional vector [experts], added to the router's logits */
    W_EXPERT_GATE,      /* [experts][width, hidden] */
    W_EXPERT_UP,        /* [experts][width, hidden] */
    W_EXPERT_DOWN,      /* [experts][hidden, width] */
    W_EXPERT_GATE_BIAS, /* optional: a vector for each expert */
    W_EXPERT_UP_BIAS,
    W_EXPERT_DOWN_BIAS,
    ROLE_COUNT
};

enum { EXPERT_MATRICES = 3, EXPERT_WEIGHTS = ROLE_COUNT - W_EXPERT_GATE };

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

struct weight {
    int index; /* in description.weights */
    enum role role;
    int layer;             /* -1 for the embedding, the output norm and the head */
    bool vector;           /* held as plain F32 values, not as panels */
    enum weight_type type; /* in memory. Where a source has another type, or is transposed, it is converted at load */
    int64_t count, rows, cols;
    struct source *sources; /* [count] */
    char *name;             /* in the file, for messages */
};

/* A set of weights by role; NULL where absent. */
struct weight_set {
    const struct weight *of[ROLE_COUNT];
    bool windowed; /* the layer sees only the last description.window keys */
};

enum attention_kind { ATTENTION_GQA, ATTENTION_MLA };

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
    int dims;           /* rotated values: the first of a GQA head, the last of an MLA head */
    bool interleaved;   /* pair i is (2i, 2i + 1), not (i, i + dims / 2) */
    float *frequencies; /* [dims / 2], with any scaling applied */
    float amplitude;
    struct rope_recipe recipe;
};

struct description {
    char *name;               /* for people */
    const char *family;       /* as in config.json's model_type */
    const char *architecture; /* as in GGUF */
    int layers;               /* without any MTP layer */
    int draft_layers;         /* MTP layers after those, where the checkpoint's scope has them */
    int64_t hidden, vocabulary;
    int64_t context; /* the model's own limit */
    float norm_epsilon;
    float latent_norm_epsilon; /* MLA: for W_Q_A_NORM and W_KV_A_NORM */

    enum attention_kind attention;
    int heads, kv_heads;    /* kv_heads is 1 for MLA */
    int key_dim, value_dim; /* of a head; for MLA, before absorption */
    int q_rank, kv_rank;    /* MLA; q_rank may be 0 */
    float attention_scale;  /* multiplies the scores, YaRN's part included */
    int window;             /* 0 if no layer has one */
    struct rope rope;

    struct routing routing;
    struct gating gating;
    float embedding_scale, residual_scale, logit_scale; /* multipliers, 1 in most families */

    int weight_count;
    struct weight *weights;
    struct weight_set global;
    struct weight_set *layer; /* [layers + draft_layers] */
};

static inline int description_all_layers(const struct description *d) {
    return d->layers + d->draft_layers;
}

/* The values that one token adds to one layer's cache. */
static inline int64_t description_cache_width(const struct description *d) {
    if (d->attention == ATTENTION_MLA) return (int64_t)d->kv_rank + d->rope.dims;
    return (int64_t)d->kv_heads * (d->key_dim + d->value_dim);
}

/* NULL if two forms of a model of the same shapes compute alike. Otherwise, a setting in which they differ. */
const char *description_difference(const struct description *a, const struct description *b);

void description_drop_drafts(struct description *description);
void description_free(struct description *description);
