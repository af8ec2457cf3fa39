/* The kernels that only block drafters (DFlash, DSpark) need. */
#pragma once

#include "kernels/block_convolution.h"
#include "kernels/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* As gpu_attend without key lists, where each token also sees the later ones of its run. */
void gpu_attend_bidirectional(struct gpu_queue *queue, const struct gpu_attention *job);

void gpu_convolve_block(struct gpu_queue *queue, const struct block_convolution *job);

#ifdef __cplusplus
}
#endif
