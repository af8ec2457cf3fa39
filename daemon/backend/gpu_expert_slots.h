/* A GPU's operations for the experts that it caches. */
#pragma once

#include "daemon/backend/backend.h"

/* An offset counts among the GPU's weights. */
struct gpu_expert_slots {
    /* Queues the copy of an expert from the store, beside the kernels. No queued kernel may use the slot. */
    void (*upload)(struct backend *backend, int layer, int expert, int64_t offset);
    /* Ends a batch of uploads. The next two are about the latest batch: the first does not wait for it. */
    void (*end_uploads)(struct backend *backend);
    bool (*uploads_are_done)(struct backend *backend);
    void (*await_uploads)(struct backend *backend);

    /* Between passes: queues the expert table's changes for the GPU's copy of it. */
    void (*update_table)(struct backend *backend);

    /* Whether kernels can read all of the store by now. */
    bool (*reads_store)(struct backend *backend);
    /* Once for a layer whose misses the GPU is to fetch. Returns how many it can in one pass of a few tokens. */
    int (*open_misses)(struct backend *backend, int layer);
};
