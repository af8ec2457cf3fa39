/* Dispatch and combine around the experts' matmuls: sorts (token, expert) pairs by expert, and mixes the outputs. */
#include "kernels/cuda/contracts.h"
#include "kernels/cuda/launch.cuh"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
constexpr int MAX_GROUP_THREADS = 1024;

/* The sum over this lane and those below it. */
DEVICE_FUNCTION int running_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        int below = __shfl_up_sync(ALL_LANES, value, distance);
        if (thread_index() % WARP >= distance) value += below;
    }
    return value;
}

/* One warp turns each expert's number of rows into its first row, and lists the tiles. */
DEVICE_FUNCTION void list_tiles(int *counts, int experts, int tile, const gpu_groups &groups) {
    const int share = (experts + WARP - 1) / WARP, first = thread_index() * share, end = min(first + share, experts);
    int rows = 0, tiles = 0;
    for (int e = first; e < end; e++) rows += counts[e], tiles += (counts[e] + tile - 1) / tile;
    rows = running_sum(rows) - rows;
    tiles = running_sum(tiles) - tiles;
    for (int e = first; e < end; e++) {
        const int count = counts[e];
        for (int done = 0; done < count; done += tile)
            groups.tiles[tiles++] = {e, rows + done, min(tile, count - done)};
        counts[e] = rows;
        rows += count;
    }
    if (thread_index() == WARP - 1) groups.totals[0] = rows, groups.totals[1] = tiles;
}

/* One block. The order of an expert's rows varies, but no result depends on it. */
__global__ void __launch_bounds__(MAX_GROUP_THREADS) group(gpu_choices choices, gpu_groups groups, int tile) {
    await_earlier_kernels();
    int *ends = &as<int>(dynamic_shared), *in_round = ends + choices.expert_count;
    for (int e = thread_index(); e < choices.expert_count; e += block_threads()) {
        ends[e] = 0;
        in_round[e] = choices.experts[e].round == choices.round;
    }
    __syncthreads();
    auto for_each_pair = [&](auto use) {
        in_batches<8>(
            thread_index(), choices.tokens * choices.top_k, block_threads(),
            [&](int pair) { return choices.chosen[pair / choices.top_k * choices.stride + pair % choices.top_k]; },
            use);
    };
    for_each_pair([&](int /*pair*/, int expert) {
        if (in_round[expert]) atomicAdd(&ends[expert], 1);
    });
    __syncthreads();
    if (thread_index() < WARP) list_tiles(ends, choices.expert_count, tile, groups);
    __syncthreads();
    for_each_pair([&](int pair, int expert) {
        int row = groups.row_of[pair] = in_round[expert] ? atomicAdd(&ends[expert], 1) : -1;
        if (row >= 0) groups.token_of[row] = pair / choices.top_k;
    });
}

/* The compiler reads a batch's shares in wide loads, so there is room for whole batches. */
constexpr int AT_ONCE = 8;

struct Share {
    int row; /* -1 if the expert is not in the round */
    float mix;
};

/* The grid is tokens by columns. */
__global__ void combine(gpu_choices choices, const int32_t *row_of, const float *outputs, int width, float scale,
                        float *out, bool add) {
    int token = static_cast<int>(blockIdx.x),
        col = 4 * (static_cast<int>(blockIdx.y) * block_threads() + thread_index());
    Share *shares = &as<Share>(dynamic_shared);
#pragma unroll 1
    for (int place = thread_index(); place < choices.top_k; place += block_threads()) {
        int pair = token * choices.top_k + place;
        int row = row_of ? settled(row_of + pair) : expert_of(choices, token, place) < 0 ? -1 : pair;
        shares[place] = {row, settled(choices.mix + token * choices.stride + place)};
    }
    __syncthreads();
    bool changes = !add;
#pragma unroll 1
    for (int place = 0; place < choices.top_k; place++) changes |= shares[place].row >= 0;
    admit_next_kernel();
    await_earlier_kernels();
    if (col >= width || !changes) return;
    float4 zeros = make_float4(0, 0, 0, 0), sum = zeros, &to = as<float4>(out + int64_t{token} * width + col);
    float4 before = add ? to : zeros;
    in_batches<AT_ONCE>(
        0, choices.top_k, 1,
        [&](int place) {
            int64_t row = shares[place].row;
            return row >= 0 ? as<const float4>(outputs + row * width + col) : zeros;
        },
        [&](int place, float4 output) { sum = sum + output * shares[place].mix; });
    to = before + sum * scale;
}
} // namespace

void gpu_group(gpu_queue *queue, const gpu_choices *choices, const gpu_groups *groups) {
    GPU_ENFORCE(gpu_choices_violation(choices));
    launch(queue, group, dim3(1), min64(round_up(int64_t{choices->tokens} * choices->top_k, WARP), MAX_GROUP_THREADS),
           int64_t{8} * choices->expert_count, *choices, *groups, gpu_expert_tile(choices));
}

void gpu_combine(gpu_queue *queue, const gpu_choices *choices, const int32_t *row_of, const float *outputs, int width,
                 float scale, float *out, bool add) {
    GPU_ENFORCE(gpu_choices_violation(choices));
    GPU_ENFORCE(gpu_rows_violation(out, choices->tokens, width));
    int64_t threads = min64(round_up(width / 4, WARP), 128);
    launch(queue, combine, dim3(choices->tokens, ceil_div(width / 4, threads)), threads,
           int64_t{sizeof(Share)} * round_up(choices->top_k, AT_ONCE), *choices, row_of, outputs, width, scale, out,
           add);
}
