/* The store outlives the daemon in systemd's descriptor store. A record after the weights tells the next daemon what
 * they are. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/store/store.h"

struct store_record {
    char magic[16];
    uint64_t files, placement; /* digests */
    int64_t weight_bytes;
    int64_t huge;                     /* whether they are in huge pages */
    int64_t expert_slots;             /* so many counts stand between the weights and this */
    int64_t gpu_free_bytes[MAX_GPUS]; /* that each GPU had free */
};

/* The plan followed from those counts and bytes, so planning with them again gives the same one. */
struct inheritance {
    int descriptor; /* -1 for none */
    struct store_record record;
    uint64_t *expert_counts;
};

/* Takes what systemd has passed. Anything that is not a whole store is released. */
void fd_store_inherit(struct inheritance *inheritance);

/* Has systemd let go of it, and frees its memory. It may be called when there is none. */
void fd_store_release(struct inheritance *inheritance, const char *reason);
void fd_store_close(struct inheritance *inheritance);

uint64_t fd_store_digest_files(const struct checkpoint *checkpoint);
/* Of all that decides the store's bytes, given the files. */
uint64_t fd_store_digest_placement(const struct description *description, const struct plan *plan);

/* What a store needs after its weights. */
int64_t fd_store_record_bytes(int64_t expert_slots);

/* Once the store is whole. `record` lacks only what the store itself knows. Without systemd, this does nothing. */
void fd_store_hand_over(const struct store *store, struct store_record record, const uint64_t *expert_counts);
