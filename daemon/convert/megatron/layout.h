/* Which rank and chunk each of a model's layers goes to. */
#pragma once

#include "daemon/convert/options.h"

enum { SLOT_EMPTY = -1 };

/* A place for a layer in Megatron's model. */
struct layer_slot {
    int rank, chunk; /* of the pipeline */
    int index;       /* within that chunk */
    int layer;       /* of the source, or SLOT_EMPTY */
};

struct megatron_layout {
    const struct description *description;
    const struct megatron_options *options;
    int chunks; /* of each pipeline rank */
    int slot_count;
    struct layer_slot *slots;
};

/* Refuses a split that does not divide, and all else that would lose weights unasked. The caller frees layout->slots
 * either way. */
bool megatron_layout_make(struct megatron_layout *layout, const struct description *description,
                          const struct megatron_options *options, struct error *error);

struct rank {
    int tensor, pipeline, expert;
};

/* tensors.c */
void megatron_lay_out_rank(const struct megatron_layout *layout, struct rank rank, struct output *output);
