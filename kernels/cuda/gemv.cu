/* GEMV: matmuls for a few tokens, which are bound by reading the weights once.
 *
 * Four lanes cover a panel's line, so a warp reads eight units at a time. Up to eight warps share a panel's columns. */
#include "kernels/cuda/contracts.h"
#include "kernels/cuda/matmul_grid.cuh"
#include "kernels/cuda/panel_sums.cuh"

namespace {
constexpr int WARPS = 8, ROWS = GEMV_ROWS, WARP_UNITS = WARP / LINE_LANES;

/* A block takes one token, or SOME_TOKENS, or MANY_TOKENS of a prompt through a matrix that must stay in FP32. */
constexpr int SOME_TOKENS = 4, MANY_TOKENS = 16;

/* Leaves in each lane the warp's sum for row lane % 4 * 4 + lane / 8. Each exchange halves the values that a lane has.
 */
DEVICE_FUNCTION float sum_over_warp(const float (&sums)[ROWS], int lane) {
    bool upper = lane & 16, odd = lane & 8;
    float first = (upper ? sums[2] : sums[0]) + __shfl_xor_sync(ALL_LANES, upper ? sums[0] : sums[2], 16);
    float second = (upper ? sums[3] : sums[1]) + __shfl_xor_sync(ALL_LANES, upper ? sums[1] : sums[3], 16);
    float sum = (odd ? second : first) + __shfl_xor_sync(ALL_LANES, odd ? first : second, 8);
    return sum + __shfl_xor_sync(ALL_LANES, sum, 4);
}

/* It waits in shared memory, since registers are short. */
struct Output {
    float *out;
    const float *bias;
    float scale;
    int first_row;
};

/* The grid is rows by (heads or pairs) by tokens. With SOME_TOKENS, tokens come first: blocks that read the same
 * weights then run together, and VRAM is read once. */
template <int TOKENS, bool OWN>
__global__ void __launch_bounds__(WARPS *WARP, TOKENS == 1 ? 2 : 1)
    gemv(const __grid_constant__ gpu_matmul matmul, int sharing_log) {
    __shared__ float of_warps[TOKENS][WARPS][PANEL_HEIGHT];
    __shared__ Output output;
    int lane = thread_index() % WARP, warp = thread_index() / WARP, sharing = 1 << sharing_log;
    int height = (block_threads() / WARP >> sharing_log) * PANEL_HEIGHT, batch = static_cast<int>(blockIdx.y);
    TargetRows rows = find_target(matmul, static_cast<int>(TOKENS == SOME_TOKENS ? blockIdx.z : blockIdx.x), height);
    const gpu_target &target = matmul.target[rows.target];

    int first_token = static_cast<int>(TOKENS == SOME_TOKENS ? blockIdx.x : blockIdx.z) * TOKENS;
    PanelSums<TOKENS> work = {matmul,
                              target.type,
                              nullptr,
                              (warp & (sharing - 1)) * WARP_UNITS + lane / LINE_LANES,
                              sharing * WARP_UNITS,
                              first_token,
                              min(TOKENS, matmul.tokens - first_token),
                              batch,
                              {},
                              matmul.choices.experts && !matmul.choices_settled};
    const uint8_t *panels = nullptr;
    const float *bias = batch ? nullptr : target.bias;
    float *out = target.out;
    if (matmul.choices.experts) {
        if (work.awaited) await_earlier_kernels();
        int token = batch / matmul.choices.top_k,
            expert = expert_of(matmul.choices, token, batch % matmul.choices.top_k);
        if (expert < 0) {
            if (!work.awaited) await_earlier_kernels();
            return;
        }
        const void *const *weights = matmul.choices.experts[expert].weights + matmul.first_matrix + rows.target;
        panels = static_cast<const uint8_t *>(weights[0]);
        bias = static_cast<const float *>(weights[GPU_MATRICES]);
        work.first_token = matmul.first_matrix == GPU_DOWN || matmul.permuted ? batch : token;
        work.head = 0;
        out += batch * target.stride;
    } else {
        panels = static_cast<const uint8_t *>(target.panels) + batch * matmul.head_bytes;
        out += first_token * target.stride + batch * matmul.head_stride;
    }
    work.first_token += target.first_input;
    int panel = rows.first / PANEL_HEIGHT + (warp >> sharing_log);
    if (panel * PANEL_HEIGHT < target.rows) work.panel = panels + panel * target.panel_bytes;
    if (thread_index() == 0) output = {out, bias, 1, rows.first};
    __syncthreads();
    if (thread_index() == 0) output.scale = global_scale(target, panels); /* the others do not wait for this load */
    if constexpr (TOKENS == MANY_TOKENS)
        work.template run<FloatUnit<TYPE_F32, ROWS>>();
    else if constexpr (OWN)
        with_own_unit<ROWS>(target.type, work);
    else
        work.run_other_type();

    /* What the sums are added to is on its way while they are gathered. */
    out = output.out, bias = output.bias;
    int within = thread_index(), row = output.first_row + within;
    bool writes = within < height && row < target.rows;
    float offset = writes && bias ? bias[row] : 0, before[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        before[t] = writes && matmul.add && t < work.tokens ? out[t * target.stride + row] : 0;
        float sum = sum_over_warp(work.sums[t], lane);
        if (!(lane & 4)) of_warps[t][warp][lane % LINE_LANES * ROWS + lane / 8] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        if (!writes || t >= work.tokens) return;
        float sum = offset;
#pragma unroll
        for (int w = 0; w < WARPS; w++)
            if (w < sharing)
                sum += output.scale * of_warps[t][within / PANEL_HEIGHT * sharing + w][within % PANEL_HEIGHT];
        out[t * target.stride + row] = before[t] + matmul.scale * sum;
    }
}

template <int TOKENS, bool OWN>
void launch_gemv(gpu_queue *queue, const gpu_matmul *matmul) {
    constexpr int BUSY_WARPS = 32;
    int units = matmul->cols / unit_values(matmul->target[0].type);
    int batches = matmul->choices.experts ? matmul->choices.tokens * matmul->choices.top_k : matmul->heads;
    int64_t token_blocks = ceil_div(matmul->tokens, TOKENS);
    int64_t panels = target_blocks(*matmul, PANEL_HEIGHT) * batches * token_blocks;
    int sharing_log = 0;
    while (1 << sharing_log < WARPS && WARP_UNITS << sharing_log < units &&
           panels << sharing_log < int64_t{BUSY_WARPS} * queue->multiprocessors)
        sharing_log++;
    int64_t warps = max64(1 << sharing_log, 4);
    int64_t row_blocks = target_blocks(*matmul, static_cast<int>(warps >> sharing_log) * PANEL_HEIGHT);
    dim3 grid =
        TOKENS == SOME_TOKENS ? dim3(token_blocks, batches, row_blocks) : dim3(row_blocks, batches, token_blocks);
    launch(queue, gemv<TOKENS, OWN>, grid, warps * WARP, 0, *matmul, sharing_log);
}
} // namespace

void gpu_gemv(gpu_queue *queue, const gpu_matmul *matmul) {
    GPU_ENFORCE(gpu_matmul_violation(matmul));
    for_each_variant(*matmul, has_own_unit, [&](const gpu_matmul &part, bool own) {
        if (part.tokens > 4 * MANY_TOKENS && part.targets == 1 && part.target[0].type == TYPE_F32)
            launch_gemv<MANY_TOKENS, true>(queue, &part);
        else if (part.tokens > 1)
            (own ? launch_gemv<SOME_TOKENS, true> : launch_gemv<SOME_TOKENS, false>)(queue, &part);
        else
            (own ? launch_gemv<1, true> : launch_gemv<1, false>)(queue, &part);
    });
}
