/* A policy of dispatch for prompts: some of the experts in RAM are streamed to a GPU, and the CPU computes the rest.
 *
 * A GPU's experts come in rounds, layer after layer, through the two halves of staging memory that is borrowed from its
 * pool. A round is copied as soon as a half is free, and is computed for every chunk of the pass before the next. */
#pragma once

#include "daemon/model/state.h"
#include "daemon/placement/expert_split.h"

struct streamed_pass {
    int first_layer, end_layer;
    int tokens, chunks;
    int last_tokens; /* in the last of those layers */
    double depth;    /* the tokens' mean position */
};

/* It does not change while the devices' threads run. */
struct layer_streaming {
    struct split_problem problem; /* its `gpu` is DEVICE_HOST if nothing may be streamed */
    struct expert_split split;
    int32_t *candidates; /* [problem.candidates]; the early ones are the first */
    unsigned devices;    /* a bit for each that has routed experts to compute */
};

/* On the engine's thread, between passes. */
bool streaming_take_memory(struct model *model, struct error *error);
void streaming_free_memory(struct model *model);
/* Borrows each GPU's staging memory for such a pass, and before it `rows_bytes[device]` more, which `rows[device]`
 * gets. Both arrays are optional. */
bool streaming_borrow(struct model *model, const struct streamed_pass *shape, const int64_t *rows_bytes, char **rows,
                      struct error *error);
bool streaming_has_loan(const struct model *model);
/* Makes the moves that are due, and splits the layers. Rounds that are still right stay in the staging memory. */
void streaming_plan(struct model *model, const struct streamed_pass *shape);
void streaming_give_back(struct model *model);

/* NULL if the pass streams none of this layer's experts. */
const struct layer_streaming *streaming_of(const struct pass *pass, int layer);
/* Whether more experts are chosen after the router. */
bool streaming_settles(const struct layer_streaming *layer);
/* Whether some expert is computed only after the attention of all chunks. */
bool streaming_has_rounds(const struct layer_streaming *layer);

/* In a pass, on any device's thread. `pairs` [experts] is what count_pairs gave for the chunk. */

/* On a GPU, queues one in `parts` of the copies that have room. A long queue blocks its thread, so the copies are
 * spread between the kernels. */
void streaming_queue_copies(struct pass *pass, int parts);
/* On the host and the layer's GPU, after the router of a pass of one chunk: adds the busiest experts to the early ones.
 * Both come to the same choice. */
void streaming_settle(struct pass *pass, int layer, const float *pairs);
/* On the host. `cpu_pairs` [rows][top_k] becomes false for the streamed experts' pairs, and true for the others. */
void streaming_mark_pairs(struct pass *pass, int layer, bool *cpu_pairs);
/* On the layer's GPU: whether another round follows the one that is next to run. */
bool streaming_round_follows(struct pass *pass, int layer);
/* Likewise: runs the next round, if there is one, for a chunk. After the last chunk the round is over. */
void streaming_run_round(struct pass *pass, const struct feed_forward *job, const float *pairs, int chunks_left);
