/* The kernel that reads a tap for a drafter. */
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/tap.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `norm` has the joint norm's weights, for all taps, or is NULL. */
void gpu_read_tap(struct gpu_queue *queue, const struct tap_rows *tap, const float *norm);

#ifdef __cplusplus
}
#endif
