/* The expert cache in VRAM, when it follows the routing: carries out what cache_policy.h decides.
 *
 * It has the slots that the plan laid out, and starts with the plan's experts in them. An evicted expert leaves the
 * expert table at once. Its successor is uploaded beside the passes, and enters the table before the first pass that
 * begins after that. So what a pass finds in VRAM depends on timing, and its rounding does too. */
#pragma once

#include "daemon/backend/gpu_streaming.h"
#include "daemon/model/model.h"

struct pass;

/* The engine's thread calls these, between passes. All but the first two need `model->vram_cache`. */

/* Leaves `model->vram_cache` NULL if no expert will move. */
bool vram_cache_create(struct model *model, struct error *error);
void vram_cache_destroy(struct model *model);
/* Once, when the plan's experts are in their slots. */
void vram_cache_start(struct model *model);

/* Experts may lie from this offset of the GPU's pool on. Those that move are copied before any later kernel runs. */
void vram_cache_resize(struct model *model, int gpu, int64_t first_slot);
/* Enters the streamed experts that the last pass has kept in the table. Call it before the table is next read. */
void vram_cache_commit(struct model *model);
/* Does most of vram_cache_advance's work ahead. A pass calls it while the GPUs finish, once their threads are done. */
void vram_cache_rank(struct model *model);
/* Enters the uploads that have ended in the table, and with `may_upload` chooses more. It does not wait. */
void vram_cache_advance(struct model *model, bool may_upload);
/* Waits for a GPU's uploads, and enters them. */
void vram_cache_finish_uploads(struct model *model, int gpu);

/* On a GPU's thread, once it has queued its part of a pass. */
void vram_cache_queue_uploads(struct model *model, int gpu);
/* On the layer's streaming GPU, which then notes the layer in place of the host. `pairs` is as count_pairs gives it. */
void vram_cache_note_pairs(const struct pass *pass, int layer, const float *pairs);
/* On the host, when it has the layer's routed rows. */
void vram_cache_note_rows(const struct pass *pass, int layer);
/* On the layer's GPU, after the round's last kernels: copies the experts that deserve it from the staging to slots. */
void vram_cache_keep_streamed(const struct pass *pass, const struct streamed_round *round);
