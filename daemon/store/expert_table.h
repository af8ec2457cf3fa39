/* The expert table: which copies of each routed expert exist now, in RAM, on a GPU, on disk or on another host.
 *
 * The plan gives its first contents. Backends, the disk tier and the exchange look experts up here. The model's thread
 * alone changes it: the GPU copies between passes, and the disk tier's RAM copies as its reads end. The CUDA module
 * links only what is inline. */
#pragma once

#include <stdatomic.h>

#include "daemon/placement/piece_size.h"
#include "daemon/placement/plan.h"
#include "proto/support/error.h"

struct expert_copies {
    /* The address that the offsets of its pieces (plan_pieces) count from: the store's base, or a slot of the disk
     * tier's cache. NULL if it is not in RAM. */
    const char *ram;
    int64_t gpu_offset; /* of its slot among that GPU's weights; see expert_gpu_bytes */
    uint8_t gpu;        /* the device with a copy; DEVICE_HOST for none */
    bool upload_due;    /* that copy is yet to be made; only between passes */
    bool changed;       /* it is on the table's list of changes */
    uint8_t rank;       /* the other host that has it; 0 for none */
    bool on_disk;       /* it is read from the model's files, so a copy in RAM may be evicted during a pass */
};

/* Any thread may read these. */
struct expert_statistics {
    _Atomic int64_t on_device[MAX_DEVICES]; /* now. The host's are those in the store that no GPU has */
    _Atomic int64_t cached;                 /* now: those of the store that a GPU has too */
    /* Since the start, in passes without prefill: the pairs whose expert is in the store, by whether a GPU had it. */
    _Atomic uint64_t hits, misses;
    _Atomic uint64_t fetched;       /* misses that a GPU read over its link */
    _Atomic uint64_t uploads, kept; /* experts that came to a slot from RAM; from a prompt's staging */
};

struct expert_table {
    const struct description *d;
    const struct plan *plan;
    const char *store;            /* the base of the resident weights */
    struct expert_copies *copies; /* [layers][experts] */
    /* [layers]: a bit for each device that takes part in the layer's routed experts. A CUDA graph records the messages
     * between them, so this never changes: a device takes part even while it has no expert of the layer. */
    unsigned *devices;
    int (*on_device)[MAX_DEVICES]; /* [layers]: how many of its experts each GPU has */
    int32_t *changed;              /* the expert_slot of each expert whose entry in the GPUs' copies is out of date */
    int changed_count;
    bool gpus_read_store; /* their copies have the addresses of the experts that they may fetch */
    struct expert_statistics statistics;
};

/* What these point to outlives the table. Call expert_table_free either way. */
bool expert_table_init(struct expert_table *table, const struct description *description, const struct plan *plan,
                       const void *store, struct error *error);
void expert_table_free(struct expert_table *table);

/* These record a change between passes. `slot` is the expert_slot of an expert that is in the store, and the GPU must
 * take part in its layer. */
void expert_table_add_gpu_copy(struct expert_table *table, int64_t slot, int gpu, int64_t offset, bool upload_due);
void expert_table_drop_gpu_copy(struct expert_table *table, int64_t slot);
/* Sets `gpus_read_store`. */
void expert_table_open_store(struct expert_table *table);
/* Once the GPUs have been told of them, and the uploads that were due are made. */
void expert_table_forget_changes(struct expert_table *table);

/* For the disk tier. `slot` is from expert_slot, and `ram` is NULL once the copy is gone. */
void expert_table_set_ram_copy(struct expert_table *table, int64_t slot, const void *ram);

static inline const struct expert_copies *expert_lookup(const struct expert_table *table, int layer, int expert) {
    return &table->copies[(int64_t)layer * table->d->routing.experts + expert];
}

static inline bool expert_layer_uses(const struct expert_table *table, int layer, int device) {
    return table->devices[layer] >> device & 1;
}

static inline bool expert_is_in_store(const struct expert_copies *copies) {
    return copies->ram && !copies->on_disk;
}

/* A GPU that has a copy computes the expert. Otherwise the host that has it does. */
static inline bool expert_runs_on_cpu(const struct expert_copies *copies) {
    return copies->gpu == DEVICE_HOST && !copies->rank;
}

/* Whether the CPU would compute it with no read from disk. Only such an expert is streamed or deferred. */
static inline bool expert_runs_from_store(const struct expert_copies *copies) {
    return expert_runs_on_cpu(copies) && expert_is_in_store(copies);
}

/* Whether the layer's GPU may read it over its link, in place of the CPU. Rules can forbid that. */
static inline bool expert_may_be_fetched(const struct expert_table *table, int layer, int expert) {
    return table->gpus_read_store && expert_runs_from_store(expert_lookup(table, layer, expert)) &&
           plan_cached_expert(table->plan, table->d, layer, expert).may_be_cached;
}

/* A GPU's slot holds gate, up, down and any biases in that order, each whole and aligned. This is the size of the first
 * `weights` of them, and so the next one's offset; with EXPERT_WEIGHTS, the slot's size. */
static inline int64_t expert_gpu_bytes(const struct description *d, int layer, int weights) {
    int64_t bytes = 0;
    for (int m = 0; m < weights; m++) {
        const struct weight *w = d->layer[layer].of[expert_role(m)];
        if (w) bytes += piece_size(w, w->rows, w->cols);
    }
    return bytes;
}
