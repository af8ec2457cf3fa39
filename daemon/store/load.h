/* Fills the store and the GPUs from a checkpoint's files, as a plan says. */
#pragma once

#include <stdatomic.h>

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/placement/workers.h"
#include "daemon/store/store.h"

/* The most memory that a load takes beside the store, whatever the model and the number of workers. */
enum { LOAD_OVERHEAD_BYTES = 256 << 20 };

struct load_progress {
    int64_t bytes_done, bytes_total; /* of the files */
    double seconds;                  /* since the start */
    double bytes_per_second;
    double seconds_left;
};

struct load {
    const struct checkpoint *checkpoint;
    const struct description *description;
    const struct plan *plan;
    const struct workers *workers; /* the load starts threads of its own, on these workers' nodes */
    struct store *store;
    bool gpus_only; /* the store is full already */

    void *context; /* for both callbacks */
    /* As model_upload; called from several threads at once. May be NULL if the plan has no GPU. */
    bool (*upload)(void *context, int device, int64_t offset, const void *bytes, int64_t size, struct error *error);
    /* Optional. Called on the caller's thread at the start, about five times a second, and at the end. */
    void (*progress)(void *context, const struct load_progress *progress);
    /* Optional. Once another thread sets it, the load fails as soon as the reads in flight are over. */
    const atomic_bool *cancel;
};

bool load_weights(const struct load *load, struct error *error);
