/* The time that the parts of one layer take at a plan's rates, on the devices that it gives them. */
#pragma once

#include "daemon/checkpoint/role_table.h"
#include "daemon/placement/plan.h"

/* A layer's launches and small kernels, as on an H100; its barriers on a CPU; and a round trip between devices. */
#define GPU_LAYER_SECONDS 30e-6
#define CPU_LAYER_SECONDS 20e-6
#define ROUND_TRIP_SECONDS 10e-6

/* Consecutive tokens of one sequence. */
struct layer_span {
    int tokens, chunks;
    double depth; /* their mean position */
};

/* The matmuls of PART_ATTENTION or PART_FEED_FORWARD. */
double layer_dense_seconds(const struct plan *plan, const struct description *d, int layer, enum part part,
                           struct layer_span span);

/* Attention itself, with any indexer's scan, or the recurrence of linear attention. */
double layer_mixing_seconds(const struct plan *plan, const struct description *d, int layer, struct layer_span span);

/* What a token at this depth reads of the layer's KV cache. */
double layer_kv_bytes(const struct plan *plan, const struct description *d, int layer, double depth);
