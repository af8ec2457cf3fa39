/* A layer's network and experts on their way through the CPU's two steps. */
#pragma once

#include "daemon/backend/cpu/state.h"

struct feeding {
    struct cpu *cpu;
    const struct feed_forward *job;
    struct inputs inputs;
    /* The scratch that no slice has yet. */
    float *floats;
    uint8_t *encoded;
    atomic_int *unfinished;
    int first, end; /* the experts that descend together, where the network counts as -1 */
};

/* Through gate and up, in any order: those slices that are not marked as risen, and for which `is_ready` holds. That is
 * asked for each shard's slices in turn, and may set their panels. */
void feeding_rise(struct feeding *f, bool (*is_ready)(struct feeding *f, struct network_slice *slice, int shard));

/* Through the down projection: the experts after the last call's, up to `end`. The call that ends with the layer's last
 * expert writes the output. No bit of it depends on where the calls part. */
void feeding_descend(struct feeding *f, int end);

/* waves.c. Both steps, for a layer with experts on disk. False if that did not get to its end. */
bool feeding_run_in_waves(struct feeding *f);
