/* Where a GPU's KV pages are now: each in a frame of its pool, or in a slot of pinned RAM. A page that moves to a frame
 * keeps its slot until another page needs that, so it may go back without a copy. */
#pragma once

#include <pthread.h>

#include "daemon/backend/cuda/cuda.h"
#include "kernels/cuda/kv_staging.h"

enum { NO_PAGE = -1, NO_SLOT = -1, NO_LAYER = -1 };

struct kv_page_state {
    int32_t slot;
    bool used;      /* by a sequence that has not ended */
    bool empty;     /* no row of it is wanted */
    bool read_only; /* in the latest pass that used it */
    bool saved;     /* it has a frame, and its slot has the same bytes */
};

/* For one KV slot in RAM: what the copy engine has staged, and what it is to copy next. */
struct copied_slot {
    uint32_t stamp;
    enum staged_level due;
};

struct kv_frames {
    const struct device_plan *plan;
    int pages, used_pages, slots;
    int frames; /* all have a page. There are never fewer than the plan's `fixed_frames` */
    char *vram, *ram;
    int32_t *place;              /* [pages]: the host's copy of the page map's table */
    int32_t *page_in;            /* [frames] */
    struct kv_page_state *state; /* [pages] */
    int32_t *page_in_slot;       /* [slots] */
    int next_slot;
    /* Written while pages move, and read while another thread copies one. The writer goes first, as a pass waits. */
    pthread_rwlock_t moving;

    bool changed; /* since the pages were placed */
    struct kv_room room;

    char *staging; /* after the frames: one layer's part of each slot; NULL for none */
    int staged_layer;
    struct gpu_kv_staging staged;      /* the latest layer's. With round 0, the marks are yet to be cleared */
    struct copied_slot *copied;        /* [slots] */
    bool stages_selected, writes_back; /* in the layer that is being queued */
};

static inline char *kv_slot_address(const struct kv_frames *kv, int32_t slot) {
    return kv->ram + slot * kv->plan->frame_bytes;
}

/* Points the page map's slots at RAM. */
static inline void kv_map_ram(struct cuda *cuda) {
    cuda->page_map.slot_offset = (intptr_t)cuda->kv->ram - (intptr_t)cuda->kv->vram;
    cuda->page_map.slot_bytes = cuda->kv->plan->frame_bytes;
}

/* Whether each token reads keys of its own: sparse attention's selection, or compressed KV entries. */
static inline bool mixer_has_key_lists(const struct mixer_config *m) {
    return m->selects || m->ratio;
}

/* kv_staging.c */
void cuda_begin_kv_layer(struct backend *backend, const struct step *step, int layer, int attending);
void cuda_end_kv_layer(struct backend *backend);
