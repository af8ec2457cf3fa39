/* What a GPU does with KV pages that move between its pool and pinned RAM (see kernels/page_map.h). Only a GPU whose
 * plan has `frame_bytes` takes these. They run between passes, unless they say otherwise. */
#pragma once

#include "daemon/backend/backend.h"

/* What KV pages may take, from the pool's start. */
struct kv_room {
    int64_t bytes;
    bool for_prefill; /* if some pages stay in RAM, a part is kept to stage a layer of them */
    bool for_drafts;  /* likewise, if that pays for passes with a few tokens of a sequence */
};

struct kv_page_operations {
    /* RAM for any GPU, which the module's `unpin` frees. NULL if the driver will not pin so much. */
    void *(*pin_slots)(int64_t bytes);
    /* Once. `slots` is plan_kv_ram_bytes of that, and outlives the backend. */
    bool (*create)(struct backend *backend, void *slots, struct error *error);
    /* A pass will read these pages, and write those from `first_written` on. They are in use until released. Returns
     * how many are. */
    int (*use)(struct backend *backend, const int32_t *pages, int count, int first_written);
    /* Where the last `place` has put the staging; NULL for none. */
    const void *(*staging)(struct backend *backend);
    /* Unless it is `kept`, its contents are lost at the next `place`. */
    void (*release)(struct backend *backend, int32_t page, bool kept);
    void (*copy)(struct backend *backend, int32_t from, int32_t to);
    /* The page is about to get new contents, through `lock_page`. */
    void (*expect)(struct backend *backend, int32_t page);
    /* For one other thread, at any time: where the page's frame or slot is. No page moves until `unlock_page`. */
    char *(*lock_page)(struct backend *backend, int32_t page);
    void (*unlock_page)(struct backend *backend);
    /* Moves the pages in use to frames, as far as there is room. Others stay only in fixed frames. Sets `used` to the
     * bytes that this takes, which are all of the room if some do not fit, and waits for the copies. */
    bool (*place)(struct backend *backend, struct kv_room room, int64_t *used, struct error *error);

    /* In a pass, around a layer's token mixer, in which all but the last `attending` tokens only store their keys. With
     * one token for each sequence, its kernels read and write the pages in RAM where they are. With more, what they
     * read is staged in VRAM, where it stays until another layer's takes its place. */
    void (*begin_layer)(struct backend *backend, const struct step *step, int layer, int attending);
    void (*end_layer)(struct backend *backend);
};
