/* Around the experts' products: sorting a round's pairs by expert, and mixing their outputs. */
#include "kernels/cuda/launch.cuh"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
/* One block. The order of an expert's rows varies, but no result depends on it. */
__global__ void group(gpu_choices choices, gpu_groups groups) {
    await_earlier_kernels();
    int *ends = &as<int>(dynamic_shared), pairs = choices.tokens * choices.top_k;
    for (int e = thread_index(); e < choices.expert_count; e += block_threads()) ends[e] = 0;
    __syncthreads();
    for (int pair = thread_index(); pair < pairs; pair += block_threads()) {
        int expert = groups.row_of[pair] = expert_of(choices, pair / choices.top_k, pair % choices.top_k);
        if (expert >= 0) atomicAdd(&ends[expert], 1);
    }
    __syncthreads();
    if (thread_index() == 0) {
        int rows = 0, tiles = 0;
        for (int e = 0; e < choices.expert_count; e++) {
            int count = ends[e];
            for (int first = 0; first < count; first += GPU_TILE_TOKENS)
                groups.tiles[tiles++] = {e, rows + first, min(int{GPU_TILE_TOKENS}, count - first)};
            ends[e] = rows;
            rows += count;
        }
        groups.totals[0] = rows;
        groups.totals[1] = tiles;
    }
    __syncthreads();
    for (int pair = thread_index(); pair < pairs; pair += block_threads()) {
        int expert = groups.row_of[pair];
        if (expert < 0) continue;
        int row = groups.row_of[pair] = atomicAdd(&ends[expert], 1);
        groups.token_of[row] = pair / choices.top_k;
    }
}

/* The grid is tokens by columns. */
__global__ void combine(gpu_choices choices, const int32_t *row_of, const float *outputs, int width, float scale,
                        float *out, bool add) {
    await_earlier_kernels();
    int token = static_cast<int>(blockIdx.x),
        col = 4 * (static_cast<int>(blockIdx.y) * block_threads() + thread_index());
    int *rows = &as<int>(dynamic_shared);
    for (int place = thread_index(); place < choices.top_k; place += block_threads()) {
        int pair = token * choices.top_k + place;
        rows[place] = row_of ? row_of[pair] : expert_of(choices, token, place) < 0 ? -1 : pair;
    }
    __syncthreads();
    if (col >= width) return;
    float4 sum = make_float4(0, 0, 0, 0), &to = as<float4>(out + int64_t{token} * width + col);
    bool any = false;
#pragma unroll 8
    for (int place = 0; place < choices.top_k; place++) {
        int64_t row = rows[place];
        any |= row >= 0;
        float4 output = row >= 0 ? as<const float4>(outputs + row * width + col) : make_float4(0, 0, 0, 0);
        sum = sum + output * choices.mix[token * choices.stride + place];
    }
    if (!add)
        to = sum * scale;
    else if (any)
        to = to + sum * scale;
}
} // namespace

void gpu_group(gpu_queue *queue, const gpu_choices *choices, const gpu_groups *groups) {
    launch(queue, group, dim3(1), min64(round_up(int64_t{choices->tokens} * choices->top_k, WARP), 1024),
           int64_t{4} * choices->expert_count, *choices, *groups);
}

void gpu_combine(gpu_queue *queue, const gpu_choices *choices, const int32_t *row_of, const float *outputs, int width,
                 float scale, float *out, bool add) {
    int64_t threads = min64(round_up(width / 4, WARP), 128);
    launch(queue, combine, dim3(choices->tokens, ceil_div(width / 4, threads)), threads, int64_t{4} * choices->top_k,
           *choices, row_of, outputs, width, scale, out, add);
}
