/* The CUDA backend's private buffers. */
#pragma once

#include "daemon/placement/workspace.h"
#include "kernels/cuda/types.h"

struct gpu_scratch {
    int64_t step_bytes;
    void *step; /* the pass's tokens, positions and page tables */

    struct gpu_inputs inputs, intermediates;
    struct gpu_inputs permuted; /* for act-order and few tokens. Many lie in expert_outputs, which down writes later */
    float *stream_gates;        /* of gated residual streams: [slice][streams][hidden] */
    float *router_parts;        /* [few tokens][GPU_ROUTER_PARTS][experts] */
    int64_t round_rows;         /* pairs of a token and an expert that are computed together */
    float *gates, *ups;         /* of an MLP's tokens, or of a round */
    float *expert_outputs;      /* [round_rows][hidden] */
    float *split_sums;          /* of a GEMM that is split along K */
    int64_t split_floats;
    struct gpu_groups groups;
    struct gpu_expert *experts; /* [layers + 1][experts]; the last are those being streamed */
    unsigned long long *counts; /* [layers][experts] */

    float *scores; /* the indexer's: [score_rows][score_stride] */
    int64_t span_floats, span_rows;
    float *span_outputs, *span_log_sums; /* attention's results for spans of the keys: [span_floats] and [span_rows] */
    struct gpu_expansion expansion;
};

void gpu_take_scratch(struct arena *arena, const struct description *description, const struct capacity *capacity,
                      struct gpu_scratch *scratch);

/* Of the activations and these. */
int64_t gpu_workspace_bytes(const struct description *description, const struct capacity *capacity);
