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

/* The files that systemd keeps: the store, the KV pool of a host with no GPU, and the KV cache's RAM tier. */
enum kept_file { KEPT_WEIGHTS, KEPT_KV_POOL, KEPT_KV_TIER, KEPT_FILES };

/* Takes what systemd has passed. Anything that is not a whole store is released. The caller gets the other files'
 * descriptors, where there are any. */
void fd_store_inherit(struct inheritance *inheritance, int descriptors[KEPT_FILES]);

/* Whether systemd started this daemon. */
bool fd_store_exists(void);
/* Returns 0, or an errno. */
int fd_store_add(enum kept_file file, int descriptor);
/* Returns once systemd has closed its descriptor. */
void fd_store_remove(enum kept_file file);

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
