/* What each weight of a model is for. */
#pragma once

#include "kernels/gated_delta_net.h"

/* Their order means nothing, and each has a line in role_table.c.
 * Shapes are [count][rows, cols]: outputs by inputs. A vector is one row of plain floats, and a table several. */
enum role {
    W_EMBEDDING,        /* [vocabulary, hidden] */
    W_OUTPUT_NORM,      /* vector [hidden] */
    W_HEAD,             /* [vocabulary, hidden]; absent when tied to the embedding */
    W_OUTPUT_MIX,       /* with hyper-connections: [streams, streams * hidden], always F32 in memory */
    W_OUTPUT_MIX_BIAS,  /* vector, one value for each of its rows */
    W_OUTPUT_MIX_SCALE, /* vector, one for each kind of row */
    /* With gated residual streams, in place of W_OUTPUT_NORM and those three; see kernels/gated_residual.h. */
    W_OUTPUT_GATED_NORM, /* vector [streams * hidden] */
    W_OUTPUT_GATED_DOWN, /* [rank, streams * hidden] */
    W_OUTPUT_GATED_UP,   /* [streams][hidden, rank] */

    /* A layer for multi-token prediction has these beside those of an expert layer. */
    W_MTP_EMBEDDING,            /* optional: its own copy of W_EMBEDDING */
    W_MTP_EMBEDDING_NORM,       /* vector [hidden] */
    W_MTP_HIDDEN_NORM,          /* vector [hidden], for each of the layer's streams */
    W_MTP_PROJECTION,           /* [hidden, 2 * hidden], of those two norms' results */
    W_MTP_OUTPUT_NORM,          /* optional vector [hidden] */
    W_MTP_HEAD,                 /* optional: its own copy of W_HEAD, or of the rows of drafting.ids */
    W_MTP_EMBEDDING_PROJECTION, /* [hidden, hidden]: the halves of W_MTP_PROJECTION, in its place */
    W_MTP_HIDDEN_PROJECTION,
    W_MTP_GATED_NORM, /* as W_OUTPUT_GATED_NORM and so on, in place of W_MTP_OUTPUT_NORM */
    W_MTP_GATED_DOWN,
    W_MTP_GATED_UP,

    /* A drafter's weights in the layer of the target that it taps; see drafting.h. */
    W_TAP,      /* [the drafter's hidden, taps * hidden], with a window of columns */
    W_TAP_NORM, /* optional vector [hidden], or for a joint norm [taps * hidden] */
    W_LAST_TAP, /* those two, with the head, for a tap after the last layer */
    W_LAST_TAP_NORM,
    W_FEATURE_NORM, /* EAGLE-3's first layer: vector [hidden], for the features */

    /* A block drafter's; see model/block_head.c. DFlash2's two codebooks have the Markov head's roles. */
    W_CONTEXT_NORM,     /* vector [hidden], for the features */
    W_MARKOV_EMBEDDING, /* [vocabulary, rank] */
    W_MARKOV_HEAD,      /* [the head's rows, rank] */
    W_CONFIDENCE,       /* optional: [1, hidden + rank] or [1, hidden] */
    W_CONFIDENCE_BIAS,  /* optional vector [1] */
    W_SELECTOR_GATE,    /* [rank, hidden] */
    /* DFlash2's layers have a convolution before each block and one after it. */
    W_ATTENTION_CONV_NORM,  /* in place of W_ATTENTION_NORM, as it comes before the first */
    W_ATTENTION_CONV_BASES, /* tables [2][taps, hidden] */
    W_ATTENTION_CONV,       /* [2 * taps * groups, hidden], which gives each row's own coefficients */
    W_FFN_CONV_NORM,
    W_FFN_CONV_BASES,
    W_FFN_CONV,

    W_ATTENTION_NORM, /* vector [hidden] */
    W_ATTENTION_MIX,  /* with hyper-connections: [stream_logits, streams * hidden], and so on as for W_OUTPUT_MIX */
    W_ATTENTION_MIX_BIAS,
    W_ATTENTION_MIX_SCALE,
    W_ATTENTION_GATED_NORM, /* with gated residual streams, in place of those four: as W_OUTPUT_GATED_NORM and so on */
    W_ATTENTION_GATED_DOWN,
    W_ATTENTION_GATED_UP,
    W_ATTENTION_INJECT, /* table [streams, streams * hidden] */
    W_Q,                /* [heads * mixer_query_width, hidden], or from q_rank after W_Q_A */
    W_K,                /* GQA: [kv_heads * key_dim, hidden] */
    W_V,                /* GQA: [kv_heads * value_dim, hidden] */
    W_O,                /* [hidden, heads * value_dim], or from all that W_O_GROUPS or Gated DeltaNet gives */
    W_Q_BIAS,           /* optional vectors, one value for each row of their matrix */
    W_K_BIAS,
    W_V_BIAS,
    W_O_BIAS,
    W_Q_NORM,              /* GQA, optional: vector [key_dim] for each head, or one over all of them */
    W_K_NORM,              /* likewise */
    W_SINKS,               /* optional: vector [heads], one more score for each softmax */
    W_Q_A,                 /* if q_rank: [q_rank, hidden] */
    W_Q_A_NORM,            /* vector [q_rank] */
    W_KV_A,                /* MLA and compressed: [mixer_cache_width, hidden] */
    W_KV_A_NORM,           /* vector [kv_rank], or [key_dim] */
    W_K_ABSORB,            /* MLA: [heads][kv_rank, key_dim - rope.dims], which takes a query to the latent space */
    W_K_EXPAND,            /* MLA: [heads][key_dim - rope.dims, kv_rank], its transpose, for long prefill on the CPU */
    W_V_EXPAND,            /* MLA: [heads][value_dim, kv_rank] */
    W_O_GROUPS,            /* compressed: [output_groups][output_rank, heads * value_dim / output_groups] */
    W_POST_ATTENTION_NORM, /* optional vector [hidden]: for what W_O gives, before it joins the residual stream */

    /* The compressor of a layer's KV entries. With an indexer they overlap, and so have twice the channels. */
    W_POOL_VALUES, /* [channels, hidden] */
    W_POOL_GATES,  /* likewise */
    W_POOL_BIAS,   /* table [ratio, channels] */
    W_POOL_NORM,   /* vector [key_dim] */

    /* The indexer, which selects entries. Its keys are compressed as those are, by the first four. */
    W_INDEX_K, /* [index.dim or twice that, hidden] */
    W_INDEX_GATES,
    W_INDEX_BIAS,
    W_INDEX_NORM,      /* vector [index.dim] */
    W_INDEX_NORM_BIAS, /* MLA: likewise; the norm then subtracts the mean */
    W_INDEX_Q,         /* [index.heads * index.dim, q_rank], or from hidden in GQA */
    W_INDEX_Q_NORM,    /* GQA: vector [index.dim], for each head */
    W_INDEX_WEIGHTS,   /* not in GQA: [index.heads, hidden] */

    /* Gated DeltaNet, in place of attention. The first six give the parts of a row; see kernels/gated_delta_net.h. */
    W_DELTA_QKV,           /* [delta_channels, hidden] */
    W_DELTA_GATES,         /* [value_heads * value_dim, hidden] */
    W_DELTA_BY_HEAD,       /* those two as one, in their place */
    W_DELTA_RATES,         /* [value_heads, hidden] */
    W_DELTA_DECAYS,        /* likewise; in KDA, [value_heads * key_dim, decay_rank] */
    W_DELTA_RATES_BY_HEAD, /* those two as one, in their place */
    W_DELTA_TAPS,          /* table [taps, delta_channels], the oldest input's first */
    W_DELTA_DECAY_BIAS,    /* vector [value_heads * delta_decays] */
    W_DELTA_DECAY_SCALE,   /* vector [value_heads] */
    W_DELTA_NORM,          /* vector [value_dim] */
    /* KDA may have W_Q, W_K and W_V in place of W_DELTA_QKV, and these three in place of W_DELTA_TAPS. */
    W_DELTA_Q_TAPS,
    W_DELTA_K_TAPS,
    W_DELTA_V_TAPS,
    W_DELTA_DECAY_A, /* KDA: [decay_rank, hidden], the input of W_DELTA_DECAYS */
    W_DELTA_GATE_A,  /* if gate_rank: [gate_rank, hidden], and W_DELTA_GATES takes that */

    W_FFN_NORM, /* vector [hidden] */
    W_FFN_MIX,  /* as W_ATTENTION_MIX */
    W_FFN_MIX_BIAS,
    W_FFN_MIX_SCALE,
    W_FFN_GATED_NORM,
    W_FFN_GATED_DOWN,
    W_FFN_GATED_UP,
    W_FFN_INJECT,
    W_GATE,          /* a dense layer's MLP, or an expert layer's shared experts as one: [width, hidden] */
    W_UP,            /* [width, hidden] */
    W_DOWN,          /* [hidden, width] */
    W_SHARED_GATE,   /* optional, F32: [1, hidden]. Its sigmoid multiplies the shared experts */
    W_ROUTER,        /* [experts, hidden], always F32 in memory; present in expert layers only */
    W_ROUTER_BIAS,   /* optional vector [experts], added to the scores for the choice alone */
    W_ROUTER_TABLE,  /* optional table [vocabulary, top_k]: each token's experts, in place of a choice */
    W_LOGIT_BIAS,    /* optional vector [experts], added to the router's logits */
    W_POST_FFN_NORM, /* optional vector [hidden]: for the block's result, before it joins the residual stream */
    /* Optional vectors [hidden], all three or none, with W_POST_FFN_NORM. The MLP then runs beside the experts. */
    W_EXPERTS_NORM,      /* for the experts' input, in place of W_FFN_NORM */
    W_POST_EXPERTS_NORM, /* for the sum of the experts */
    W_POST_MLP_NORM,     /* for the MLP's result */
    W_ROUTER_NORM,      /* optional vector [hidden]: the router's input has its own RMSNorm, and is over sqrt(hidden) */
    W_EXPERT_SCALES,    /* optional vector [experts], which multiplies the mixing weights */
    W_LAYER_SCALE,      /* optional vector [1], which multiplies the residual stream after the layer */
    W_EXPERT_GATE,      /* [experts][width, hidden] */
    W_EXPERT_UP,        /* [experts][width, hidden] */
    W_EXPERT_DOWN,      /* [experts][hidden, width] */
    W_EXPERT_GATE_BIAS, /* optional: a vector for each expert */
    W_EXPERT_UP_BIAS,
    W_EXPERT_DOWN_BIAS,

    /* A layer with an n-gram table; see ngram_tables.h. `embedding` is the table's rows for one token, side by side. */
    W_NGRAM_TABLE,      /* a part of the table, which is not among a description's weights */
    W_NGRAM_KEYS,       /* [streams * hidden, embedding], and then the rows of W_NGRAM_VALUE where that is absent */
    W_NGRAM_VALUE,      /* [hidden, embedding] */
    W_NGRAM_KEY_NORM,   /* table [streams, hidden]; absent where W_NGRAM_QUERY_NORM is the product of the two */
    W_NGRAM_QUERY_NORM, /* likewise, for the residual streams */
    W_NGRAM_CONV_NORM,  /* PLE: likewise, for the convolution's input */
    W_NGRAM_TAPS,       /* PLE: table [taps, streams * hidden], the oldest input's first */
    ROLE_COUNT
};

/* The table that has the convolution of queries, keys or values. */
static inline enum role delta_taps_role(const struct delta_shape *shape, int part) {
    static const enum role separate[DELTA_PARTS] = {W_DELTA_Q_TAPS, W_DELTA_K_TAPS, W_DELTA_V_TAPS};
    return shape->separate_taps ? separate[part] : W_DELTA_TAPS;
}

enum { EXPERT_MATRICES = 3, EXPERT_WEIGHTS = 6 };

/* A routed expert's weights, in the order that a GPU's slot has them: the matrices, and then any biases. */
static inline enum role expert_role(int index) {
    static const enum role roles[EXPERT_WEIGHTS] = {W_EXPERT_GATE,      W_EXPERT_UP,      W_EXPERT_DOWN,
                                                    W_EXPERT_GATE_BIAS, W_EXPERT_UP_BIAS, W_EXPERT_DOWN_BIAS};
    return roles[index];
}

struct weight;

/* Gate, up and down, and then their biases or NULL. */
struct mlp_weights {
    const struct weight *of[EXPERT_WEIGHTS];
};

/* Of a layer's dense MLP or shared expert, and of its routed experts. `of` has the layer's weights by role. */
static inline struct mlp_weights dense_mlp_weights(const struct weight *const *of) {
    return (struct mlp_weights){{of[W_GATE], of[W_UP], of[W_DOWN]}};
}

static inline struct mlp_weights routed_mlp_weights(const struct weight *const *of) {
    struct mlp_weights weights;
    for (int i = 0; i < EXPERT_WEIGHTS; i++) weights.of[i] = of[expert_role(i)];
    return weights;
}

/* The roles that join a block to the residual stream. A layer has those of its kind; see enum residual_kind. */
struct mix_roles {
    enum role norm;
    enum role matrix, bias, scales;
    enum role gated_norm, down, up, inject;
};

#define ATTENTION_MIX_ROLES                                                                                            \
    ((struct mix_roles){W_ATTENTION_NORM, W_ATTENTION_MIX, W_ATTENTION_MIX_BIAS, W_ATTENTION_MIX_SCALE,                \
                        W_ATTENTION_GATED_NORM, W_ATTENTION_GATED_DOWN, W_ATTENTION_GATED_UP, W_ATTENTION_INJECT})
#define FFN_MIX_ROLES                                                                                                  \
    ((struct mix_roles){W_FFN_NORM, W_FFN_MIX, W_FFN_MIX_BIAS, W_FFN_MIX_SCALE, W_FFN_GATED_NORM, W_FFN_GATED_DOWN,    \
                        W_FFN_GATED_UP, W_FFN_INJECT})
/* A head only reads, and has ROLE_COUNT for `inject`. No MTP layer has mHC. */
#define OUTPUT_MIX_ROLES                                                                                               \
    ((struct mix_roles){W_OUTPUT_NORM, W_OUTPUT_MIX, W_OUTPUT_MIX_BIAS, W_OUTPUT_MIX_SCALE, W_OUTPUT_GATED_NORM,       \
                        W_OUTPUT_GATED_DOWN, W_OUTPUT_GATED_UP, ROLE_COUNT})
#define MTP_OUTPUT_MIX_ROLES                                                                                           \
    ((struct mix_roles){W_MTP_OUTPUT_NORM, ROLE_COUNT, ROLE_COUNT, ROLE_COUNT, W_MTP_GATED_NORM, W_MTP_GATED_DOWN,     \
                        W_MTP_GATED_UP, ROLE_COUNT})

struct convolution_roles {
    enum role norm, bases, projection;
};

/* For the attention's roles, or the MLP's. */
static inline struct convolution_roles convolution_roles_of(struct mix_roles block) {
    if (block.norm == W_FFN_NORM) return (struct convolution_roles){W_FFN_CONV_NORM, W_FFN_CONV_BASES, W_FFN_CONV};
    return (struct convolution_roles){W_ATTENTION_CONV_NORM, W_ATTENTION_CONV_BASES, W_ATTENTION_CONV};
}
