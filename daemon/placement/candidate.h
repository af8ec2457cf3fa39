/* A candidate plan, for one capacity (context, chunk and KV cache size). The planner makes several, and keeps the best.
 */
#pragma once

#include "daemon/placement/layout.h"
#include "daemon/placement/planner.h"

struct ranked_expert {
    int layer, expert;
    double share; /* of its layer's routing */
};

struct layer_bytes {
    int64_t attention, feed_forward, expert; /* on a GPU */
    int64_t staged_expert;                   /* in the staging buffer, when it is streamed from the host */
};

struct candidate {
    /* The same for every attempt. */
    const struct problem *problem;
    struct layer_bytes *bytes; /* [layers] */
    int64_t expert_count;
    struct ranked_expert *ranking; /* [expert_count], most used first */

    struct plan plan;          /* without pieces */
    uint8_t *homes;            /* [layers][experts] */
    uint8_t *cached;           /* likewise: the GPU whose pool has a copy; DEVICE_HOST for none */
    int64_t room[MAX_DEVICES]; /* what each GPU still has; negative if the pins overfill it */
    int64_t dense_on_host;     /* bytes of attention, feed-forward and head weights that found no room on a GPU */
    int64_t page_tables;       /* what each GPU keeps to map the store, if that is pinned for streaming */
    int64_t experts_on_host;   /* how many */
    bool offloading;           /* problem.offloading, except while a refusal tries whether --offload disk would help */

    /* Of each GPU's POOL_PARTS, so many hold what RAM has no copy of. Up to as many again go from KV pages to experts.
     */
    int fixed_parts;
    bool may_spill;       /* KV pages may lie in RAM. Otherwise all parts are fixed */
    int reserved_pages;   /* the KV pages that the split of the dense weights leaves room for */
    int64_t optional_ram; /* what the host would save if all parts were fixed */
};

enum {
    POOL_PARTS = 8,
    MAX_STAGING = 1 << 30,           /* that is kept from experts which live on a GPU alone */
    BYTES_FOR_TABLE_BYTE = 4096 / 8, /* a GPU has an entry of 8 bytes for each 4 KiB that is pinned, huge pages too */
};

/* A tight candidate gives up speed for host memory: it streams nothing, and puts experts wherever they fit. */
enum packing_goal { PACK_FOR_SPEED, PACK_TIGHT };

bool candidate_create(struct candidate *candidate, const struct problem *problem, struct error *error);
void candidate_free(struct candidate *candidate);

/* Places everything, and counts each device's bytes, whether or not they fit. */
void candidate_fill(struct candidate *candidate, struct capacity capacity, enum packing_goal packing);

/* The steps of candidate_fill. Each takes from candidate.room. */
void candidate_place_dense(struct candidate *candidate);
/* pools.c. The first calls candidate_place_dense, and the second the steps of experts.c up to candidate_cache_experts.
 */
void candidate_split_layers(struct candidate *candidate);
void candidate_divide_gpus(struct candidate *candidate);
/* Counts each GPU's pool among its weights and its KV cache, once all else is known. */
void candidate_count_pools(struct candidate *candidate);

/* experts.c, in their order. */
void candidate_rank_experts(struct candidate *candidate);
/* Chooses the experts that live on a GPU alone. */
void candidate_fix_experts(struct candidate *candidate, enum packing_goal packing);
bool candidate_wants_streaming(const struct candidate *candidate, int gpu);
void candidate_choose_streaming(struct candidate *candidate);
/* Chooses those that the pools have a copy of. */
void candidate_cache_experts(struct candidate *candidate);
/* Gives a slot to each of them that the store holds, from the pool's end down. */
void candidate_assign_slots(struct candidate *candidate);

/* What the split of the dense weights sets aside for a layer's KV cache and states. */
int64_t candidate_cache_bytes(const struct candidate *candidate, int layer, bool with_entries);

/* Lays the weights out, and counts the host's bytes. */
void candidate_count_host(struct candidate *candidate);
/* The RAM that the daemon may take, whatever --ram says of the weights. */
int64_t candidate_host_memory(const struct candidate *candidate);

/* The last step: decides whether each expert that is on no GPU is held in RAM, by another host or on disk. */
void candidate_choose_holders(struct candidate *candidate);

/* Host memory beside the weights, the KV cache and the workspace. */
enum {
    PROCESS_BYTES = 64 << 20,
    LOADER_BYTES = 256 << 20, /* at most; a small model touches only its own size of the buffers */
};

/* What a follower must be able to hold. */
static inline struct capacity follower_capacity(int chunk) {
    return (struct capacity){.context = 1, .chunk = chunk, .sequences = 1};
}

/* The first limit that a candidate breaks. */
struct shortfall {
    enum { SHORT_OF_NOTHING, SHORT_OF_VRAM, SHORT_OF_RAM_OPTION, SHORT_OF_CGROUP, SHORT_OF_MEMORY, SHORT_OF_NODE } kind;
    int where; /* the GPU */
    int64_t need, supply;
};

struct shortfall candidate_shortfall(const struct candidate *candidate);

/* Fills the candidate with pools as large as RAM allows, or tightly if only that fits. False if nothing does. */
bool candidate_fit(struct candidate *candidate, struct capacity capacity);

/* Keeps the capacity, and fixes so many parts of the GPUs that the store has this size, if that fits. */
void candidate_match_store(struct candidate *candidate, int64_t bytes);

/* For a candidate that does not fit: says what it needs and what there is. */
void candidate_state_shortfall(const struct candidate *candidate, struct error *out);

/* Likewise, and which options would make it fit. The candidate is left as it was. */
void candidate_explain(struct candidate *candidate, struct error *error);
