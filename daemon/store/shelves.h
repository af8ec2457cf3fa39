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

struct shelf {
    int64_t place_bytes, experts; /* of the disk's, those of this size */
    int count;
    struct place *places;
};

struct shelves {
    const struct description *description;
    int count;
    struct shelf *all;       /* at most [layers] */
    struct shelf **of_layer; /* NULL for a layer with no expert on disk */
    struct place **of_expert;
    float *use; /* [layers][experts]: the part of its layer's recent tokens that chose each */
    uint8_t *memory;
    int64_t memory_bytes;
};

/* Memory is taken as the places are first filled. Call shelves_free either way. */
bool shelves_init(struct shelves *shelves, const struct description *description, const struct plan *plan,
                  struct error *error);
void shelves_free(struct shelves *shelves);

/* Of `tokens`, counts [experts] have chosen each of a layer's experts. */
void shelves_note_use(struct shelves *shelves, int layer, const int32_t *counts, int tokens);

/* An empty place, or that of the least used expert. NULL if all are wanted or filling. */
struct place *shelves_take(struct shelves *shelves, int layer, int expert);
void shelves_vacate(struct shelves *shelves, struct place *place);
