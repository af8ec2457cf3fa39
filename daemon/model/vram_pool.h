/* A GPU's memory beyond its weights and workspace is one pool. From its start it has the KV pages in use, then any loan
 * for prefill's staging, and then cached experts.
 *
 * How it is divided depends only on the number of pages in use and on the loan, never on earlier requests. CPU and GPU
 * round differently, so that is what keeps replies repeatable where the experts are the plan's. Otherwise vram_cache.h
 * chooses them. The engine's thread calls these, between passes. */
#pragma once

#include "daemon/model/model.h"

struct vram_pool {
    int64_t loan_start, loan_bytes;
    int64_t first_slot; /* cached experts may lie from this offset on */
    int draft_passes;   /* for which KV pages may still be staged for drafts */
    bool due;           /* it is to be divided again before the next pass */
};

/* Takes the KV pages' pinned RAM. */
bool vram_pool_create(struct model *model, struct error *error);
void vram_pool_destroy(struct model *model);
/* Once, when all weights are in place: fills the slots with the plan's experts. */
bool vram_pool_start(struct model *model, struct error *error);

/* Names the sequences of a pass. Their KV pages take VRAM before it runs, and keep it until model_release_page.
 * For a prefill, the expert table then says what would be cached without a loan. */
void vram_pool_prepare(struct model *model, const struct batch_sequence *sequences, int count);
/* Before a long pass goes on, after other passes. */
void vram_pool_resume_prefill(struct model *model);
/* Makes the moves that are due. Every pass begins with it. */
bool vram_pool_settle(struct model *model, struct error *error);

struct vram_loan {
    char *memory; /* aligned as weights are */
    int64_t bytes;
};

/* Lends `wanted` bytes, or all that can be spared, which is at least the plan's `staging`. That drops cached experts,
 * and then moves KV pages to RAM. A GPU has one loan at a time, which may last for several passes. */
bool vram_pool_borrow(struct model *model, int gpu, int64_t wanted, struct vram_loan *loan, struct error *error);
/* No queued work may still use the loan. Experts come back after the next vram_pool_prepare. */
void vram_pool_give_back(struct model *model, int gpu);

/* expert_moves.c. Drops the cached experts that lie before `offset` among the GPU's weights. */
void experts_drop_before(struct model *model, int gpu, int64_t offset);
/* Gives the plan's experts their slots from `first_slot` on. The least used lie first. */
void experts_fill_as_planned(struct model *model, int gpu, int64_t first_slot);
/* Makes the uploads that the table has as due, and waits for them. Then it queues its changes for the GPUs. */
void experts_sync(struct model *model);
