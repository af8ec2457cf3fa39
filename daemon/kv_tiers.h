/* Sets the KV cache's tiers up for a model, with what systemd has kept of an earlier daemon's. */
#pragma once

#include "daemon/checkpoint/opened_files.h"
#include "daemon/engine/kv_cache/tiers/tiers.h"
#include "daemon/store/fd_store.h"

/* All that these point to outlives the tiers. */
struct kv_tiers_setup {
    const struct description *description;
    const struct plan *plan;
    const struct opened_files *files;
    uint64_t files_digest;      /* see fd_store_digest_files */
    const char *isa;            /* the name of the CPU's kernels */
    struct model *const *model; /* which may be made later */
    struct disk_tier *disk;     /* or NULL */
    bool uses_ram;              /* beyond the pool, and beyond this process */
    bool lasting;               /* systemd can keep them */
};

struct kv_tiers {
    int inherited[KEPT_FILES]; /* descriptors, or -1 */
    struct kv_identity identity;
    struct kept_memory pool; /* for model_setup.host_cache, if the pool is in RAM and lasting. The catalogue follows */
    struct ram_tier ram;
    struct tiers *tiers; /* NULL if there are none */
    struct model *const *model;
};

#define KV_TIERS_NONE                                                                                                  \
    {                                                                                                                  \
        .inherited = { -1, -1, -1 }                                                                                    \
    }

/* The memory that the inherited files take. */
int64_t kv_tiers_inherited_bytes(const struct kv_tiers *kv);
/* Has systemd let go of those that have not been adopted. */
void kv_tiers_release_inherited(struct kv_tiers *kv);

/* Before any thread is pinned. It adopts or releases the inherited files. */
bool kv_tiers_open(struct kv_tiers *kv, const struct kv_tiers_setup *setup, struct error *error);
/* Once the model is made. Page faults can cost a restore more than its disk, so as much of a pool in RAM as the tiers
 * could fill is populated meanwhile. */
void kv_tiers_expect_restores(const struct kv_tiers *kv);
/* After the weights, which come first if the unit lets systemd keep only one file. */
void kv_tiers_hand_over(const struct kv_tiers *kv);
/* After tiers_destroy and model_destroy. */
void kv_tiers_close(struct kv_tiers *kv);
