/* A layer's network and experts on their way through the CPU's two steps. */
#pragma once

#include "daemon/backend/cpu/state.h"

struct mlp_batch {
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
void mlp_batch_gate_up(struct mlp_batch *f, bool (*is_ready)(struct mlp_batch *f, struct mlp_slice *slice, int shard));

/* Through the down projection: the experts after the last call's, up to `end`. The call that ends with the layer's last
 * expert writes the output. No bit of it depends on where the calls part. */
void mlp_batch_down(struct mlp_batch *f, int end);

/* waves.c. Both steps, for a layer with experts on disk. False if that did not get to its end. */
bool mlp_batch_run_from_disk(struct mlp_batch *f);
