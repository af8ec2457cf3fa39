/* The disk tier's cache: slots for experts, in a class for each size, and the choice of which expert to evict. */
#pragma once

#include "daemon/store/expert_table.h"

enum { NO_EXPERT = -1 };

struct cache_slot {
    uint8_t *bytes;
    int32_t expert;  /* its index in [layers][experts] */
    bool wanted;     /* by the layer that is running */
    bool filling;    /* its reads are not over */
    bool prefetched; /* it was read ahead, and has not been wanted yet */
};

struct slot_class {
    int64_t slot_bytes, experts; /* of the disk's, those of this size */
    int count;
    struct cache_slot *slots;
};

struct expert_cache {
    const struct description *description;
    struct expert_table *table;
    int count;
    struct slot_class *all;       /* at most [layers] */
    struct slot_class **of_layer; /* NULL for a layer with no expert on disk */
    struct cache_slot **of_expert;
    float *use; /* [layers][experts]: the part of its layer's recent tokens that chose each */
    uint8_t *memory;
    int64_t memory_bytes;
};

/* Memory is taken as the slots are first filled. Call expert_cache_free either way. */
bool expert_cache_init(struct expert_cache *expert_cache, struct expert_table *table, struct error *error);
void expert_cache_free(struct expert_cache *expert_cache);

/* Of `tokens`, counts [experts] have chosen each of a layer's experts. */
void expert_cache_note_use(struct expert_cache *expert_cache, int layer, const int32_t *counts, int tokens);

/* An empty slot, or that of the least used expert. NULL if all are wanted or filling. */
struct cache_slot *expert_cache_take(struct expert_cache *expert_cache, int layer, int expert);
void expert_cache_vacate(struct expert_cache *expert_cache, struct cache_slot *slot);
