/* The GPUs of this machine, through the CUDA module, which is loaded at run time. */
#pragma once

#include "daemon/placement/plan.h"
#include "proto/support/error.h"

struct gpu_info {
    char name[128];
    int compute_capability; /* 90 for 9.0 */
    int64_t total_bytes;
    int64_t free_bytes; /* with this process's context already made */
};

/* Finds the first `most` usable cards, and returns their number. With none, returns 0 and says why in `reason`: no
 * module, no driver, an old driver, or a card that the module has no code for. */
int gpu_discover(struct gpu_info gpus[MAX_GPUS], int most, struct error *reason);
