/* What a machine's rates (struct rates, in plan.h) are until they are measured, and the times that follow from them. */
#pragma once

#include "daemon/placement/plan.h"

/* Attention on the CPU uses the instructions that matmuls of this type do. */
#define CPU_ATTENTION_TYPE TYPE_BF16

/* What a copy to a GPU costs beside its bytes. */
#define COPY_SECONDS 5e-6

/* A desktop with 16 cores and two channels of DDR5, whose GPUs are RTX 4090s on PCIe 4.0 x16. */
struct rates rates_assumed(void);

static inline bool rates_are_measured(const struct rates *rates, int device) {
    return device == DEVICE_HOST ? rates->cpu_measured : rates->gpu[device].measured;
}

/* The types whose rates on the CPU a model's times depend on. */
void rates_mark_types(const struct description *d, bool types[TYPE_ID_LIMIT]);

/* Seconds that a device takes for `tokens` rows through one matrix of a weight that it has. */
double rates_seconds(const struct rates *rates, int device, const struct weight *weight, double tokens);

/* Likewise on all of the CPU's threads. */
double rates_cpu_seconds(const struct rates *rates, const struct weight *weight, double tokens);

/* Likewise through one routed expert of a layer. 0 for no tokens. */
double rates_cpu_expert_seconds(const struct rates *rates, const struct description *d, int layer, double tokens);

/* Likewise on a GPU that has the weights. */
double rates_gpu_seconds(const struct gpu_rates *rates, const struct weight *weight, double tokens);
double rates_gpu_expert_seconds(const struct gpu_rates *rates, const struct description *d, int layer, double tokens);
