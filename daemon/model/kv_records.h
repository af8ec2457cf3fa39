/* The KV cache's contents as records: plain bytes that do not depend on where in the pool they lie. */
#pragma once

#include "daemon/model/model.h"

/* A record has one place of one pool, in all layers. A page comes first, since the others belong to one. */
enum record_kind { RECORD_PAGE, RECORD_WINDOW, RECORD_DRAFTER_WINDOW, RECORD_STATE, RECORD_KINDS };

static inline int capacity_places(const struct capacity *capacity, enum record_kind kind) {
    return kind == RECORD_PAGE     ? capacity->pages
           : kind == RECORD_WINDOW ? capacity_window_pages(capacity)
           : kind == RECORD_STATE  ? capacity->states
                                   : capacity_drafter_window_pages(capacity);
}

int64_t record_bytes(const struct description *description, const struct plan *plan, enum record_kind kind);

/* Of the pinned memory through which records go to and from the GPUs. */
enum { RECORD_STAGING_BYTES = 2 << 20 };

struct record_copy {
    enum record_kind kind;
    int32_t place;
    char *bytes;
    bool to_pool;
};

/* One other thread may call it, also during a pass that neither writes the place nor reads what this writes. It returns
 * when the copy is done, or false if a GPU has failed. */
bool model_copy_record(struct model *model, struct record_copy copy);

/* Between passes, before a copy to this page. Its rows are then wanted, as if a pass had written them. */
void model_expect_page(struct model *model, int32_t page);

/* Has the kernel back the host's part of a page with memory, in huge pages where it can. It changes no byte, so any
 * thread may call it at any time: for each page in turn, from the first. */
void model_populate_page(struct model *model, int32_t page);
