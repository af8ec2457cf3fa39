/* One description of a model, whatever its family and file type: its sizes, its choices, and where its weights are. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/formats/format.h"
#include "kernels/routing.h"

/* Shapes are [count][rows, cols]: outputs by inputs. A vector is one row. */
enum role {
    W_EMBEDDING,   /* [vocabulary, hidden] */
    W_OUTPUT_NORM, /* vector [hidden] */
    W_HEAD,        /* [vocabulary, hidden]; absent when tied to the embedding */

    W_ATTENTION_NORM, /* vector [hidden] */
    W_Q,              /* [heads * key_dim, hidden], or [heads * key_dim, q_rank] after W_Q_A */
    W_K,              /* GQA: [kv_heads * key_dim, hidden] */
    W_V,              /* GQA: [kv_heads * value_dim, hidden] */
    W_O,              /* [hidden, heads * value_dim] */
    W_Q_BIAS,         /* optional vectors, one value for each row of their matrix */
    W_K_BIAS,
    W_V_BIAS,
    W_O_BIAS,
    W_Q_NORM,    /* GQA, optional: vector [key_dim], for each head */
    W_K_NORM,    /* likewise */
    W_Q_A,       /* MLA, if q_rank: [q_rank, hidden] */
    W_Q_A_NORM,  /* vector [q_rank] */
    W_KV_A,      /* MLA: [kv_rank + rope.dims, hidden] */
    W_KV_A_NORM, /* vector [kv_rank] */
    W_K_ABSORB,  /* MLA: [heads][kv_rank, key_dim - rope.dims], which takes a query to the latent space */
    W_K_EXPAND,  /* MLA: [heads][key_dim - rope.dims, kv_rank], its transpose, for long prefill on the CPU */
    W_V_EXPAND,  /* MLA: [heads][value_dim, kv_rank] */

    W_FFN_NORM,    /* vector [hidden] */
    W_GATE,        /* a dense layer's network, or an expert layer's shared experts as one: [width, hidden] */
    W_UP,          /* [width, hidden] */
    W_DOWN,        /* [hidden, width] */
    W_ROUTER,      /* [experts, hidden], always F32 in memory; present in expert layers only */
    W_ROUTER_BIAS, /* optional vector [experts] */
    W_EXPERT_GATE, /* [experts][width, hidden] */
    W_EXPERT_UP,   /* [experts][width, hidden] */
    W_EXPERT_DOWN, /* [experts][hidden, width] */
    ROLE_COUNT
};

/* Where one matrix lies in the checkpoint: consecutive rows of blocks. */
struct source {
    int file; /* index among the checkpoint's files */
    int64_t offset;
    enum weight_type type;
    bool transposed; /* the file holds [cols, rows] */
};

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
};

enum attention_kind { ATTENTION_GQA, ATTENTION_MLA };

/* Pair i of a head turns by position * frequencies[i], and is multiplied by `amplitude`. */
struct rope {
    int dims;           /* rotated values: the first of a GQA head, the last of an MLA head */
    bool interleaved;   /* pair i is (2i, 2i + 1), not (i, i + dims / 2) */
    float *frequencies; /* [dims / 2], with any scaling applied */
    float amplitude;
};

struct description {
    char *name;         /* for people */
    const char *family; /* as in config.json's model_type */
    int layers;         /* without any MTP layer */
    int64_t hidden, vocabulary;
    int64_t context; /* the model's own limit */
    float norm_epsilon;
    float latent_norm_epsilon; /* MLA: for W_Q_A_NORM and W_KV_A_NORM */

    enum attention_kind attention;
    int heads, kv_heads;    /* kv_heads is 1 for MLA */
    int key_dim, value_dim; /* of a head; for MLA, before absorption */
    int q_rank, kv_rank;    /* MLA; q_rank may be 0 */
    float attention_scale;  /* multiplies the scores, YaRN's part included */
    struct rope rope;

    struct routing routing;
    float embedding_scale, residual_scale, logit_scale; /* multipliers, 1 in most families */

    int weight_count;
    struct weight *weights;
    struct weight_set global;
    struct weight_set *layer; /* [layers] */
};

/* The 16-bit values that one token adds to one layer's cache. */
static inline int64_t description_cache_width(const struct description *d) {
    if (d->attention == ATTENTION_MLA) return (int64_t)d->kv_rank + d->rope.dims;
    return (int64_t)d->kv_heads * (d->key_dim + d->value_dim);
}

void description_free(struct description *description);
