/* The order in which a long pass takes its chunks through the layers. Every device's thread follows the same order, and
 * waits only for what comes earlier in it. */
#pragma once

#include "daemon/placement/plan.h"

/* One half of a layer, for one chunk. The first ends when the routed rows have gone to the experts' devices, and the
 * second when their results have joined the residual stream. */
struct wave_item {
    int layer, chunk;
    bool second;
    int time, rank; /* what the order is sorted by */
};

/* Fills items [2 * chunks * (end_layer - first_layer)]. In a layer, chunk c's second half follows the first half of
 * chunk c + lag[layer]. A device ends one of its layers before it begins the next, but for some turns of two layers.
 * Those go through the chunks together, so that the next GPU can begin. */
void wavefront_order(const struct description *d, const struct plan *plan, int first_layer, int end_layer, int chunks,
                     const int *lag, struct wave_item *items);
