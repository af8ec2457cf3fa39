/* Attention and Gated DeltaNet for a few sequences with unequal numbers of tokens. The kernels read those numbers on
 * the GPU, so one launch, and so one graph, serves every mix of so many sequences and tokens. */
#pragma once

#include "kernels/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { GPU_RAGGED_RUNS = 32 };

struct gpu_ragged_runs {
    const int32_t *start; /* [runs + 1], rising, and part of the step. Run r begins at token start[r] - start[0] */
    int runs, tokens;
};

/* Both ignore the job's `runs` and `run_tokens`. The attention is dense. */
void gpu_attend_ragged(struct gpu_queue *queue, const struct gpu_attention *job, struct gpu_ragged_runs runs);
void gpu_gated_delta_net_ragged(struct gpu_queue *queue, const struct gpu_gdn_operands *job,
                                struct gpu_ragged_runs runs);

#ifdef __cplusplus
}
#endif
