/* A GPU's memory beyond its weights and workspace is one pool, for KV pages, prefill's staging and cached experts.
 *
 * The engine's thread calls these between passes. */
#pragma once

#include "daemon/model/model.h"

/* Before a pass: its KV pages take VRAM, and cached experts fill what is left. The pages stay until they are released.
 * Which experts are then cached depends only on how many pages are in use, and on any loan. */
bool pool_prepare(struct model *model, const struct batch_sequence *sequences, int count, struct error *error);

struct vram_loan {
    char *memory; /* aligned as weights are */
    int64_t bytes;
};

/* Lends `wanted` bytes, or all that can be spared, which is at least the plan's `staging`. That drops cached experts,
 * and then moves KV pages to RAM. A GPU has one loan at a time, which may last for several passes. */
bool pool_borrow(struct model *model, int gpu, int64_t wanted, struct vram_loan *loan, struct error *error);
/* No queued work may still use the loan. Experts come back in the next pool_prepare. */
void pool_give_back(struct model *model, int gpu);
