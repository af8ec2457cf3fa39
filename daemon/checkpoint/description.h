/* One description of a model, whatever its family and file type: its sizes, its choices, and where its weights are. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "daemon/checkpoint/drafting.h"
#include "daemon/checkpoint/roles.h"
#include "daemon/checkpoint/source.h"
#include "kernels/gated_delta_net.h"
#include "kernels/gating.h"
#include "kernels/hyper_connections.h"
#include "kernels/indexer.h"
#include "kernels/routing.h"

/* What becomes of a vector's values on their way from the file. */
enum value_change { CHANGE_NOTHING, CHANGE_ADD_ONE, CHANGE_TO_MINUS_EXP, CHANGE_INVERT };

static inline void change_values(enum value_change change, float *values, int64_t count) {
    for (int64_t i = 0; change && i < count; i++)
        values[i] = change == CHANGE_ADD_ONE  ? values[i] + 1
                    : change == CHANGE_INVERT ? 1 / values[i]
                                              : -expf(values[i]);
}

struct weight {
    int index; /* in description.weights */
    enum role role;
    int layer;   /* -1 for the embedding, the output norm and the head */
    bool vector; /* or a table: held as plain F32 values, not as panels */
    enum value_change change;
    enum weight_type type; /* in memory. Where a source has another type, or is transposed, it is converted at load */
    int64_t count, rows, cols;
    bool scaled, permuted;  /* its matrices have a global scale, or act-order; see kernels/formats/trailer.h */
    struct source *sources; /* [count] */
    char *name;             /* in the file, for messages */
    bool drafts;            /* it is from description.drafter's files */
    struct {
        int64_t first, cols;
    } window; /* of a tap: only these columns are placed. All 0 otherwise */
};

static inline int64_t weight_placed_cols(const struct weight *weight) {
    return weight->window.cols ? weight->window.cols : weight->cols;
}

/* The floats in a token's row of head weights. */
static inline int64_t indexer_weight_stride(const struct indexer_shape *shape) {
    return ((int64_t)shape->heads + 7) / 8 * 8;
}

/* Dynamic scaling begins only past the model's context. */
enum rope_type { ROPE_DEFAULT, ROPE_LINEAR, ROPE_YARN, ROPE_LLAMA3, ROPE_DYNAMIC };

/* The settings that a RoPE was made from, for writing them to another file. */
struct rope_recipe {
    enum rope_type type;
    double base, factor, mscale_all_dim;
    int64_t context;                               /* before scaling extends it */
    double original_context, beta_fast, beta_slow; /* YaRN */
    bool truncates;
};

/* RoPE: pair i of a head is rotated by position * frequencies[i], and multiplied by `amplitude`. */
struct rope {
    int dims;           /* rotated values: the first of a GQA head, the last of any other */
    bool interleaved;   /* pair i is (2i, 2i + 1), not (i, i + dims / 2) */
    float *frequencies; /* [dims / 2], with any scaling applied; 0 leaves a pair as it is */
    float amplitude;
    struct rope_recipe recipe;
    int offset; /* of its cos and sin, among a token's */
    int period; /* 1, or the tokens in an entry of compressed KV: the entry's last token gets the first one's angles */
};

enum { MAX_ROPES = 8 }; /* half for a model, and half for its drafter */

/* How a layer mixes its tokens. Compressed attention has one head of keys, which are also its values: those of a
 * sliding window, and entries that each compress several tokens. */
enum mixer_kind { MIXER_GQA, MIXER_MLA, MIXER_COMPRESSED, MIXER_GATED_DELTA_NET, MIXER_KINDS };

struct mixer_config {
    enum mixer_kind kind;
    int heads, kv_heads;     /* kv_heads is 1 except in GQA */
    int key_dim, value_dim;  /* of a head; for MLA, before absorption */
    float scale;             /* multiplies the scores, YaRN's part included */
    int window;              /* a token sees only so many keys; 0 for all */
    const struct rope *rope; /* in description.ropes */
    bool joins_features;     /* EAGLE-3's first layer: its input is activations.joined, and twice as wide */
    bool bidirectional;      /* a block drafter's: a token also sees the later ones of its block */

    /* GQA */
    bool gated_heads;      /* each query is followed by a gate, whose sigmoid multiplies that head's result */
    bool values_from_keys; /* there is no W_V: a value is its key before that head's RMSNorm and RoPE */
    bool value_norm;       /* each value goes through an RMSNorm without weights */

    /* MLA and compressed attention */
    int q_rank, kv_rank;            /* q_rank may be 0 in MLA, and kv_rank is MLA's alone */
    int output_groups, output_rank; /* compressed */

    /* Sparse and compressed attention */
    int ratio;                     /* tokens for each entry, which has one key in the indexer; otherwise 0 */
    bool selects;                  /* by its own indexer, or else as the last layer with one did */
    struct indexer_shape index;    /* with `selects` */
    const struct rope *entry_rope; /* with `ratio` */

    /* Compressed attention, in DeepSeek-V4.1 */
    bool plain_queries;  /* they have no RMSNorm after W_Q */
    bool shares_entries; /* its entries and its indexer's keys are those that layer `kv_source` makes */
    int kv_source;       /* this layer or an earlier one */

    struct delta_shape delta; /* Gated DeltaNet, which reads nothing else here */
};

/* The values that one token adds to the layer's KV cache. */
static inline int64_t mixer_cache_width(const struct mixer_config *m) {
    if (m->kind == MIXER_MLA) return (int64_t)m->kv_rank + m->rope->dims;
    if (m->kind == MIXER_COMPRESSED) return m->key_dim;
    return (int64_t)m->kv_heads * (m->key_dim + m->value_dim);
}

/* The values that W_Q gives for one head. */
static inline int mixer_query_width(const struct mixer_config *m) {
    return m->gated_heads ? m->key_dim + m->value_dim : m->key_dim;
}

/* The memory that a layer's mixer needs, as its file in mixers/ works it out. */
struct mixer_needs {
    int kv_heads, key_dim, value_dim; /* of a token's rows in the KV cache; all 0 without one */
    bool separate_values;             /* otherwise a value is the start of its key */
    int entry_dim, index_dim;         /* of a compressed entry and of an indexer's key, if the layer stores them */
    int index_inputs;     /* floats for each token, where the indexer keeps its inputs in place of a state */
    int64_t state_floats; /* for each sequence */
    bool wide;            /* its buffers are large, so fewer tokens go through it together */

    /* Floats for each token, in the members of struct mixer_buffers that have these names. */
    int64_t query_latent, query, key_value, latent, attended, grouped, compressor, index_keys, delta_rows;
};

/* How a layer's blocks read the residual stream, and write to it. */
enum residual_kind {
    RESIDUAL_ADD,       /* one stream, to which a block adds */
    RESIDUAL_MHC,       /* description.streams, as in kernels/hyper_connections.h */
    RESIDUAL_GATED,     /* likewise, as in kernels/gated_residual.h. A block has no input norm of its own */
    RESIDUAL_CONVOLVED, /* DFlash2's: one stream, with a convolution before each block and one after it */
};

/* One layer's configuration and weights. Which weights it has tells its norms, and its kind of feed-forward block. */
struct layer {
    struct mixer_config mixer;
    struct mixer_needs needs;
    enum residual_kind residual;         /* only an MTP layer's may differ from the others' */
    struct gating gating;                /* the activation of its MLP and experts */
    const struct weight *of[ROLE_COUNT]; /* by role; NULL where absent */
    /* It is description.drafter's. Its KV cache is then in the pages of full attention, whatever its window, and any
     * experts stay with its router, outside the expert table. */
    bool drafts;
};

static inline bool layer_is_recurrent(const struct layer *layer) {
    return layer->mixer.kind == MIXER_GATED_DELTA_NET;
}

struct description {
    char *name;                /* for people */
    const char *family;        /* as in config.json's model_type */
    const char *architecture;  /* as in GGUF */
    const char *chat_template; /* optional: the family's, for files that have none */
    const char *draft_path;    /* optional: the checkpoint's, which outlives this */
    int layers;                /* without any MTP layer */
    int mtp_layers;            /* MTP layers after those, where the checkpoint's scope has them */
    int64_t hidden, vocabulary;
    int64_t context; /* the model's own limit */
    float norm_epsilon;

    int rope_count;
    struct rope *ropes; /* [MAX_ROPES]; the first is the one that --rope-scaling changes */
    struct streams streams;
    struct ngram_tables *ngram; /* NULL without PLE or Engram */

    struct routing routing;
    float embedding_scale, residual_scale, logit_scale; /* multipliers, 1 in most families */
    float logit_cap; /* soft-capping: logits become cap * tanh(logit / cap); 0 for none */

    int weight_count;
    struct weight *weights;
    struct {
        const struct weight *of[ROLE_COUNT];
    } global;            /* the weights outside the layers */
    struct layer *layer; /* [description_all_layers] */

    /* Optional, and in place of MTP layers: the model as a drafter's pass sees it. That has the drafter's sizes,
     * choices and `global`, which may point to this one's embedding and head. It shares this one's `layer` and `ropes`,
     * and its `layers` is where its own end, which follow this one's. Its weights are among this one's. */
    struct description *drafter;
    struct draft_config drafting; /* of such a one. An MTP layer may have `ids` here */
};

static inline int description_all_layers(const struct description *d) {
    return d->drafter ? d->drafter->layers : d->layers + d->mtp_layers;
}

static inline enum draft_method description_draft_method(const struct description *d) {
    return d->drafter ? d->drafter->drafting.method : d->mtp_layers ? DRAFT_MTP : DRAFT_NONE;
}

/* The sizes and choices that a layer runs with. */
static inline const struct description *description_of_layer(const struct description *d, int layer) {
    return d->drafter && layer >= d->layers ? d->drafter : d;
}

static inline bool description_has_taps(const struct description *d) {
    return d->drafter && d->drafter->drafting.tap_count;
}

/* Whether every row of a pass goes through all of the last layer, for the drafter's sake. */
static inline bool description_keeps_rows(const struct description *d) {
    return d->mtp_layers || description_has_taps(d);
}

static inline const struct weight *head_weight(const struct description *d) {
    return d->global.of[W_HEAD] ? d->global.of[W_HEAD] : d->global.of[W_EMBEDDING];
}

static inline int64_t mixer_input_width(const struct description *d, const struct mixer_config *m) {
    return m->joins_features ? 2 * d->hidden : d->hidden;
}

static inline int residual_streams(const struct description *d, enum residual_kind kind) {
    return kind == RESIDUAL_ADD || kind == RESIDUAL_CONVOLVED ? 1 : d->streams.count;
}

/* The residual streams of the MTP layer; 0 without one. */
static inline int description_mtp_streams(const struct description *d) {
    return d->mtp_layers ? residual_streams(d, d->layer[d->layers].residual) : 0;
}

static inline const struct mixer_config *layer_mixer(const struct description *d, int layer) {
    return &d->layer[layer].mixer;
}

/* The first layer's that attends, for reports and for file formats that state one shape. */
static inline const struct mixer_config *description_first_attention(const struct description *d) {
    for (int layer = 0; layer < d->layers; layer++)
        if (!layer_is_recurrent(&d->layer[layer])) return layer_mixer(d, layer);
    return layer_mixer(d, 0);
}

/* Likewise for Gated DeltaNet. All 0 in a family without it. */
static inline const struct delta_shape *description_first_delta(const struct description *d) {
    for (int layer = 0; layer < d->layers; layer++)
        if (layer_is_recurrent(&d->layer[layer])) return &layer_mixer(d, layer)->delta;
    return &layer_mixer(d, 0)->delta;
}

/* Likewise for the indexer. All 0 in a family without one. */
static inline const struct indexer_shape *description_first_indexer(const struct description *d) {
    for (int layer = 0; layer < d->layers; layer++)
        if (layer_mixer(d, layer)->selects) return &layer_mixer(d, layer)->index;
    return &layer_mixer(d, 0)->index;
}

/* The widest sliding window; 0 if no layer has one. */
static inline int layers_window(const struct description *d, int first, int end) {
    int window = 0;
    for (int layer = first; layer < end; layer++)
        if (d->layer[layer].mixer.window > window) window = d->layer[layer].mixer.window;
    return window;
}

static inline int description_window(const struct description *d) {
    return layers_window(d, 0, d->layers);
}

static inline int description_drafter_window(const struct description *d) {
    return layers_window(d, d->layers, description_all_layers(d));
}

static inline bool description_has_windows(const struct description *d) {
    return layers_window(d, 0, description_all_layers(d));
}

static inline bool layers_have_state(const struct description *d, int first, int end) {
    for (int layer = first; layer < end; layer++)
        if (d->layer[layer].needs.state_floats) return true;
    return false;
}

/* Whether a sequence has a state beside its pages, in the model or its drafter. That cannot be rolled back. */
static inline bool description_has_state(const struct description *d) {
    return layers_have_state(d, 0, (d->drafter ? d->drafter : d)->layers);
}

/* The most columns of a matrix with act-order; 0 if there is none. */
static inline int64_t description_permuted_cols(const struct description *d) {
    int64_t cols = 0;
    for (int i = 0; i < d->weight_count; i++)
        if (d->weights[i].permuted && d->weights[i].cols > cols) cols = d->weights[i].cols;
    return cols;
}

/* The floats in a token's cos and sin, of all RoPEs. */
static inline int64_t description_cos_sin_floats(const struct description *d) {
    return d->rope_count ? d->ropes[d->rope_count - 1].offset + d->ropes[d->rope_count - 1].dims : 0;
}

/* NULL if two forms of a model of the same shapes compute alike. Otherwise, a setting in which they differ. */
const char *description_difference(const struct description *a, const struct description *b);

/* Takes away any MTP layer or drafter. */
void description_drop_drafter(struct description *description);
void description_free(struct description *description);
