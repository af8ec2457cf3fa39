/* The disk tier's cache: places for experts, on a shelf for each size, and the choice of which expert gives way. */
#pragma once

#include "daemon/placement/plan.h"
#include "proto/support/error.h"

enum { NO_EXPERT = -1 };

struct place {
    uint8_t *bytes;
    int32_t expert; /* its slot in [layers][experts] */
    bool wanted;    /* by the layer that is running */
    bool filling;   /* its reads are not over */
    bool guessed;   /* it was read ahead, and has not been wanted yet */
};

struct slot_class {
    int64_t place_bytes, experts; /* of the disk's, those of this size */
    int count;
    struct place *places;
};

struct expert_cache {
    const struct description *description;
    int count;
    struct slot_class *all;       /* at most [layers] */
    struct slot_class **of_layer; /* NULL for a layer with no expert on disk */
    struct place **of_expert;
    float *use; /* [layers][experts]: the part of its layer's recent tokens that chose each */
    uint8_t *memory;
    int64_t memory_bytes;
};

/* Memory is taken as the places are first filled. Call expert_cache_free either way. */
bool expert_cache_init(struct expert_cache *expert_cache, const struct description *description,
                       const struct plan *plan, struct error *error);
void expert_cache_free(struct expert_cache *expert_cache);

/* Of `tokens`, counts [experts] have chosen each of a layer's experts. */
void expert_cache_note_use(struct expert_cache *expert_cache, int layer, const int32_t *counts, int tokens);

/* An empty place, or that of the least used expert. NULL if all are wanted or filling. */
struct place *expert_cache_take(struct expert_cache *expert_cache, int layer, int expert);
void expert_cache_vacate(struct expert_cache *expert_cache, struct place *place);
