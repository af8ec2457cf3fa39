/* Block drafters: DFlash, DFlash2 and DSpark. */
#pragma once

#include "daemon/model/state.h"

/* block_draft.c. Each does nothing without such a drafter. */
bool block_draft_take_memory(struct model *model, struct error *error);
void block_draft_free_memory(struct model *model);
/* The rows of a block, and the drafts that they give. */
int block_draft_rows(const struct model *model);
int block_draft_count(const struct model *model);
/* The blocks that follow these sequences' one token each. They last until the next call. */
const struct batch_sequence *block_draft_expand(struct model *model, const struct batch_sequence *anchors, int count);

/* `pass->d` is the drafter. The first adds the features in `final` to its KV cache, and the second runs blocks. */
void block_draft_store_context(struct pass *pass);
void block_draft_run(struct pass *pass);

/* block_head.c. As model_draft_logits. */
float *block_head_follow(struct model *model, int output, int32_t previous, float *confidence, struct error *error);

struct block_memory {
    struct batch_sequence *blocks; /* [capacity.sequences] */
    int32_t *tokens;               /* [capacity.chunk] */
    struct step previous_step;     /* of block_head_follow, with this one token and output row */
    int32_t previous, row;
};
