/* The KV cache and the activations that a forward pass needs on any device. Each backend adds scratch of its own. */
#pragma once

#include "daemon/checkpoint/ngram_tables.h"
#include "daemon/placement/plan.h"
#include "kernels/arithmetic.h"

/* The pinned memory that a host with GPUs needs for messages between devices, and for logits. */
int64_t workspace_transfer_bytes(const struct description *description, const struct capacity *capacity, int gpus);
/* Of those, the mailboxes of one chunk. */
int64_t workspace_mailbox_bytes(const struct description *description, const struct capacity *capacity, int gpus);
/* A request to another host, and its answer. */
int64_t workspace_exchange_bytes(const struct description *description, const struct capacity *capacity);

/* Hands out consecutive buffers. One without a base only counts. */
struct arena {
    char *base;
    int64_t used;
};

void *arena_take(struct arena *arena, int64_t bytes);

/* For floats and int32s. */
static inline void *take_words(struct arena *arena, int64_t count) {
    return arena_take(arena, 4 * count);
}

/* The largest value of an expression in `l`, over a description's layers. */
#define LARGEST(d, expression)                                                                                         \
    __extension__({                                                                                                    \
        int64_t largest = 0;                                                                                           \
        for (const struct layer *l = (d)->layer; l < (d)->layer + description_all_layers(d); l++)                      \
            largest = max64(largest, expression);                                                                      \
        largest;                                                                                                       \
    })

/* The bytes in a page of one layer's cache: for each KV head, 64 rows of keys and then 64 of values. Values may have
 * no bytes. */
struct page_shape {
    int64_t key, value, head, page;
};

/* What one layer remembers of its sequences. A part that it lacks has no bytes. */
struct layer_cache {
    enum cache_type type;
    int kv_heads, key_dim, value_dim; /* where pages have no values, a value is the start of its key */
    int window;                       /* a token sees only so many keys; 0 for all */
    bool in_window_pool;              /* `keys` is in the windows' pool of pages */
    struct page_shape page;
    uint8_t *keys;       /* pages, as above */
    uint8_t *entries;    /* compressed attention: pages of entries_in_page keys */
    uint8_t *index;      /* likewise the index's keys, which are always F16 */
    float *index_inputs; /* pages of a row of needs.index_inputs for each token; NULL without those */
    float *states;       /* [capacity.states][state_floats]; a drafter has one more for each sequence */
    int64_t state_floats;
};

/* It has `entries` and `index` only if it is its own entries_layer(). */
struct layer_cache workspace_take_cache(struct arena *arena, const struct description *description,
                                        const struct plan *plan, int layer);
/* Likewise, but the parts in the KV pool's pages are those of one page, and come from `frame`. */
struct layer_cache workspace_take_framed_cache(struct arena *arena, struct arena *frame,
                                               const struct description *description, const struct plan *plan,
                                               int layer);
/* With so many of the KV pool's pages. */
int64_t workspace_cache_bytes(const struct description *description, const struct capacity *capacity, int layer,
                              bool with_entries, int pages);
/* What the layer takes of a frame. */
int64_t workspace_page_bytes(const struct description *description, const struct capacity *capacity, int layer,
                             bool with_entries);

/* For each of a GPU's KV pages in RAM; see kernels/cuda/kv_staging.h. */
static inline int staging_mark_words(const struct description *d) {
    return 1 + PAGE_TOKENS / 32 * (int)LARGEST(d, l->mixer.selects ? indexer_lists(&l->mixer.index) : 0);
}

/* The table of a GPU's page map, and then those marks. */
static inline int64_t page_map_bytes(const struct description *d, const struct capacity *capacity) {
    return round_up(4L * capacity->pages * (1 + staging_mark_words(d)), POOL_ALIGNMENT);
}

/* What one layer leaves for later ones beside the residual stream, with a row for each token. */
enum handoff {
    HANDOFF_SELECTION,
    HANDOFF_CANDIDATES,
    HANDOFF_ENTRIES,
    HANDOFF_STREAM_MIX,
    HANDOFF_FEATURES,
    HANDOFF_TAP_SQUARES,
    HANDOFFS
};

/* The sizes that buffers are made for. */
struct extents {
    int64_t slice;         /* tokens that go through attention together */
    int64_t latent_rows;   /* of those, how many attend in MLA's latent space together */
    int64_t logit_rows;    /* outputs that go through the head together */
    int64_t routed_stride; /* floats in a row of activations.moe.routed */
    int64_t widest_input;  /* of a projection that takes a whole chunk */
    int64_t mtp_rows;      /* that go through the MTP layer's projection together; a token has one for each stream */
    int64_t experts;       /* the most that a layer has */
    int64_t mlp_width, expert_width;
    int64_t heads;                    /* the most that a layer has */
    int64_t page_tables;              /* entries in the page tables of one pass */
    int64_t output_input;             /* values that W_O or W_O_GROUPS takes for one token */
    int64_t score_rows, score_stride; /* of the indexer's scores: a row has all of a token's lists */
    int64_t message;                  /* floats that a token adds to a message between devices */
    int64_t handoff[HANDOFFS];        /* words in a token's row; 0 for a kind that no layer hands on */
};

/* The model with the larger of its own sizes and its drafter's, which buffers are made for. It owns nothing. */
struct description workspace_bounds(const struct description *description);

/* Where a layer's experts begin in a backend's tables of addresses and counts. A row that is no layer's follows the
 * model's, and then come the drafter's, which have another length. The second is their end, of workspace_bounds. */
static inline int64_t expert_row(const struct description *d, int layer) {
    if (!d->layer[layer].drafts) return (int64_t)layer * d->routing.experts;
    return (description_all_layers(d) + 1L) * d->routing.experts +
           (int64_t)(layer - d->layers) * d->drafter->routing.experts;
}

static inline int64_t expert_rows_end(const struct description *d) {
    return (description_all_layers(d) + 1L + (d->drafter ? d->drafter->layers - d->layers : 0)) * d->routing.experts;
}

int64_t workspace_slice(const struct description *description, const struct capacity *capacity);
struct extents workspace_extents(const struct description *description, const struct capacity *capacity);

/* The most values that a token gives a matmul of gated residual streams; 0 without those. */
static inline int64_t gated_residual_input(const struct description *d) {
    return d->streams.rank ? d->streams.count * max64(d->hidden, d->streams.rank) : 0;
}

static inline int64_t drafter_row_floats(const struct description *d) {
    return description_has_taps(d) ? d->drafter->hidden : description_mtp_streams(d) * d->hidden;
}

/* What a token mixer's steps hand to each other. Only its file in model/ knows what they hold. */
struct mixer_buffers {
    float *query_latent;  /* [slice][q_rank] */
    float *query;         /* [slice][heads][query width] */
    float *key_value;     /* [slice][cache width]: all keys and then all values, or the latent and its rotated part */
    float *latent;        /* MLA: [latent_rows][heads][kv_rank], the absorbed queries and then attention's results */
    float *attended;      /* [slice][heads][value_dim], or Gated DeltaNet's results */
    float *grouped;       /* [slice][output_groups][output_rank] */
    float *output;        /* [slice][hidden]: what W_O gives, where a norm follows */
    float *delta_rows;    /* [slice][delta_row_floats] */
    float *compressor;    /* [slice][4 * key_dim]: values and gates to compress */
    float *index_keys;    /* [slice][index.dim], or as `compressor` */
    float *index_query;   /* [slice][index.heads][index.dim] */
    float *index_weights; /* [slice][indexer_weight_stride] */
    int32_t *selected; /* [chunk][indexer_lists][index.top_k], rising; only for tokens that have more to choose from */
    int32_t *candidates; /* [chunk][index.candidates.top_k], likewise */
    float *new_entries;  /* [chunk][key_dim + index.dim]: a shared entry and its indexer's key, before RoPE */
};

/* What the steps of an MoE layer, or of a dense MLP, hand to each other. */
struct moe_buffers {
    float *routed;       /* [chunk][routed_stride]: the row after RMSNorm, top_k int32 experts, their mixing weights */
    float *gate_logits;  /* [chunk][experts] */
    float *shared_gates; /* [chunk], before the sigmoid on a GPU and after it on the host */
    float *partial;      /* [chunk][hidden]: this device's share of another's experts */
    float *mlp_output;   /* [chunk][hidden], where an MLP runs beside the experts */
};

/* What the operations of a pass hand to each other, on one device. */
struct activations {
    struct mixer_buffers mixer;
    struct moe_buffers moe;

    float *hidden; /* [chunk][hidden]: the residual stream */
    float *final;  /* with an MTP layer or taps: [chunk][drafter_row_floats], what the last pass has left for drafts */
    float *joined; /* likewise: [mtp_rows][2 * hidden], the input of W_MTP_PROJECTION, of EAGLE-3, or of a W_TAP */
    float *features;    /* [chunk][the drafter's hidden]: the sum of the taps' projections so far */
    float *tap_squares; /* [chunk], for their joint norm */
    float *logits;      /* [logit_rows][vocabulary] */

    float *streams;      /* [chunk][streams][hidden]. With these, `hidden` is a block's input and then its output */
    float *stream_parts; /* [chunk][STREAM_PARTS][1 + stream_logits] */
    float *stream_mix;   /* [chunk][stream_logits] */
    /* Gated residual streams have their injections in the first of those two, and their norms' factors in the second.
     */
    float *stream_low_rank; /* [slice][streams][rank] */

    float *ngram_embeddings; /* [slice][ngram_width] */
    float *ngram_rows;       /* [slice][ngram_row_floats] */

    void *step; /* where a GPU keeps the step of a long pass's chunk between its layers; NULL otherwise */
};

/* A step's ticket, rows, runs and page tables. */
static inline int64_t workspace_step_bytes(const struct description *d, const struct extents *x, int64_t tokens) {
    return 16 +
           4 * (tokens * (7 + description_cos_sin_floats(d)) + (description_has_windows(d) ? 2 : 1) * x->page_tables);
}

static inline float *handoff_rows(const struct activations *a, enum handoff kind) {
    void *const rows[HANDOFFS] = {[HANDOFF_SELECTION] = a->mixer.selected,  [HANDOFF_CANDIDATES] = a->mixer.candidates,
                                  [HANDOFF_ENTRIES] = a->mixer.new_entries, [HANDOFF_STREAM_MIX] = a->stream_mix,
                                  [HANDOFF_FEATURES] = a->features,         [HANDOFF_TAP_SQUARES] = a->tap_squares};
    return rows[kind];
}

/* Only `streams`, `stream_parts` and `stream_mix`. */
void workspace_take_streams(struct arena *arena, const struct description *description, int64_t rows,
                            struct activations *activations);
void workspace_take_activations(struct arena *arena, const struct description *description,
                                const struct capacity *capacity, struct activations *activations);
