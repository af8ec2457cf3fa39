/* The expert table: which copies of each routed expert exist now, in RAM, on a GPU, on disk or on another host.
 *
 * The plan gives its first contents. Backends, the disk tier and the exchange look experts up here. The model's thread
 * alone changes it: the GPU copies between passes, and the disk tier's RAM copies as its reads end. The CUDA module
 * links only what is inline. */
#pragma once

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
    uint8_t rank;       /* the other host that has it; 0 for none */
    bool on_disk;       /* it is read from the model's files, so a copy in RAM may be evicted during a pass */
};

struct expert_table {
    const struct description *d;
    const struct plan *plan;
    const char *store;            /* the base of the resident weights */
    struct expert_copies *copies; /* [layers][experts] */
    /* [layers]: a bit for each device that takes part in the layer's routed experts. A CUDA graph records the messages
     * between them, so this never changes: a device takes part even while it has no expert of the layer. */
    unsigned *devices;
    unsigned *changed; /* [layers]: a bit for each GPU whose own copy of the table is out of date */
};

/* What these point to outlives the table. Call expert_table_free either way. */
bool expert_table_init(struct expert_table *table, const struct description *description, const struct plan *plan,
                       const void *store, struct error *error);
void expert_table_free(struct expert_table *table);

/* Both record a change between passes, to an expert that is in the store. The GPU must take part in its layer. */
void expert_table_add_gpu_copy(struct expert_table *table, int layer, int expert, int gpu, int64_t offset);
void expert_table_drop_gpu_copy(struct expert_table *table, int layer, int expert);
/* Whether a GPU has gained or lost experts of the layer since the last call. */
bool expert_table_take_change(struct expert_table *table, int layer, int gpu);
/* Likewise whether it has gained this one. */
bool expert_table_take_upload(struct expert_table *table, int layer, int expert, int gpu);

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
