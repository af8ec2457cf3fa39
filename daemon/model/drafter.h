/* What the engine knows of the model's drafter: an MTP layer, EAGLE-3, a small model, DFlash or DSpark.
 *
 * A drafter keeps its KV cache in the model's pages. Its `position` and `pages` are its own, and need not be those of
 * the main pass: pages that it has skipped are left out of its table. Its `window_pages` are from a pool of its own. */
#pragma once

#include "daemon/model/model.h"

enum drafter_kind {
    DRAFTER_NONE,
    DRAFTER_AUTOREGRESSIVE, /* a pass for each draft */
    DRAFTER_BLOCK,          /* one pass proposes several */
};

struct drafter {
    enum drafter_kind kind;
    /* Each row is made from the hidden states that the main pass left for its position. In an autoregressive drafter it
     * also takes the token that follows that position. If false, the drafter is a plain model that reads only tokens.
     */
    bool reads_hidden;
    /* It is a plain model with recurrent states. Its passes then name states as model_forward's do, and it has a slot
     * for each sequence's drafts, from capacity.states on. */
    bool has_state;
    /* P-EAGLE. A chained pass reads no tokens and no hidden states, so it may have a row for each further draft. */
    bool parallel;
    int block_rows;   /* of a sequence in a block pass, which writes so many positions of the KV cache */
    int block_drafts; /* the most that one block proposes */
    bool has_confidence;
    int vocabulary;     /* logits in a row */
    const int32_t *ids; /* [vocabulary]: the model's token for each; NULL if they are its first tokens, in order */
};

struct drafter model_drafter(const struct model *model);

/* The time that the model's own passes have spent on the drafter's hidden states since the last call, and that
 * skips_drafter would have saved. With GPUs, an estimate. */
double model_take_upkeep_seconds(struct model *model);

/* Adds rows to the drafter's KV cache, at most capacity.chunk. A block drafter is asked for no outputs.
 *
 * If it reads hidden states, a sequence's are those from row `source` on: of the last model_forward, or, if `chained`,
 * of the last call's outputs. The sources rise and do not overlap, and rows may be left out. */
bool model_draft(struct model *model, const struct batch_sequence *sequences, int count, bool chained,
                 struct error *error);

/* A block drafter's pass. Each sequence has the one token that ends its reply, at the `position` after the drafter's
 * last row, and pages for block_rows positions. `outputs` is the number of drafts wanted, from 1 to block_drafts. The
 * blocks have at most capacity.chunk rows together. */
bool model_draft_block(struct model *model, const struct batch_sequence *sequences, int count, struct error *error);

/* As model_logits, after either of those: [drafter.vocabulary]. Outputs may be skipped. `previous` is the token that
 * the draft will follow, for a sequential head. With has_confidence, `confidence` gets the chance that this draft is
 * accepted if those before it are. */
float *model_draft_logits(struct model *model, int output, int32_t previous, float *confidence, struct error *error);
