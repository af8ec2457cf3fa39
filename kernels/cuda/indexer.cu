/* The indexer of sparse attention (DSA): scores for a token's KV entries on the tensor cores, and then their top-k. */
#include <mma.h>

#include "kernels/cuda/contracts.h"
#include "kernels/cuda/launch.cuh"

namespace wmma = nvcuda::wmma;

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
constexpr int SIDE = 16, WARPS = 4, THREADS = WARPS * WARP, KEYS = WARPS * SIDE, PITCH = GPU_INDEX_VALUES + 8;
constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;

/* Zeros fill each row, and the rows, up to a multiple of SIDE. */
struct IndexerShared {
    __half queries[GPU_INDEX_HEADS][PITCH], keys[KEYS][PITCH];
    float products[WARPS][SIDE][SIDE]; /* keys by heads */
    float weights[GPU_INDEX_HEADS];
};

/* 0 for a token that sees them all. */
DEVICE_FUNCTION int entries_to_scan(const gpu_selection &job, int64_t token) {
    int count = entry_count(job.ratio, job.step.position[token]);
    return count > job.top_k ? count : 0;
}

DEVICE_FUNCTION float rotated_value(const gpu_selection &job, const float *head, const float *cos_sin, int col) {
    int at = col - job.first_rotated, pairs = job.rope_dims / 2;
    if (at < 0 || at >= job.rope_dims) return head[col];
    bool second = job.interleaved ? at % 2 : at >= pairs;
    int pair = job.interleaved ? at / 2 : at % pairs, distance = job.interleaved ? 1 : pairs;
    return head[col] * cos_sin[pair] + (second ? head[col - distance] : -head[col + distance]) * cos_sin[pairs + pair];
}

DEVICE_FUNCTION void load_queries(const gpu_selection &job, int64_t token, int width, IndexerShared &shared) {
    const float *cos_sin = job.step.cos_sin + token * job.cos_sin_stride;
    for (int head = thread_index() / WARP; head < ((job.heads + SIDE - 1) & -SIDE); head += WARPS) {
        const float *query = job.queries + (token * job.heads + head) * job.dim;
        for (int col = thread_index() % WARP; col < width; col += WARP)
            shared.queries[head][col] = __float2half_rn(
                head < job.heads && col < job.dim ? within_half(rotated_value(job, query, cos_sin, col)) : 0);
        if (thread_index() % WARP == 0)
            shared.weights[head] = head < job.heads ? job.weights[token * job.weight_stride + head] : 0;
    }
}

/* The grid is parts of the entries by tokens. A warp takes SIDE keys at a time, and two lanes each of those. */
__global__ void __launch_bounds__(THREADS) scan(const __grid_constant__ gpu_selection job) {
    await_earlier_kernels();
    IndexerShared &shared = as<IndexerShared>(dynamic_shared);
    int64_t token = blockIdx.y;
    int count = entries_to_scan(job, token), warp = thread_index() / WARP, width = (job.dim + SIDE - 1) & -SIDE;
    int own = thread_index() / 2, half = thread_index() % 2 * 8, start = static_cast<int>(blockIdx.x) * KEYS;
    if (start >= count) return;
    load_queries(job, token, width, shared);
    __syncthreads();
    const int32_t *pages = job.step.pages + job.step.first_page[token];
    for (int entry = start + own; entry - own < count; entry += static_cast<int>(gridDim.x) * KEYS) {
        const uint8_t *key = job.keys + entry_row(job.ratio, pages, min(entry, count - 1)) * 2 * job.dim;
#pragma unroll 8
        for (int col = half; col < width; col += SIDE)
            as<uint4>(&shared.keys[own][col]) = col < job.dim ? as<const uint4>(key + int64_t{2} * col) : uint4{};
        __syncwarp();
        float score = 0;
        for (int head = 0; head < job.heads; head += SIDE) {
            wmma::fragment<wmma::accumulator, SIDE, SIDE, SIDE, float> products;
            wmma::fill_fragment(products, 0);
            for (int col = 0; col < width; col += SIDE) {
                wmma::fragment<wmma::matrix_a, SIDE, SIDE, SIDE, __half, wmma::row_major> keys;
                wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, wmma::col_major> queries;
                wmma::load_matrix_sync(keys, &shared.keys[own & -SIDE][col], PITCH);
                wmma::load_matrix_sync(queries, &shared.queries[head][col], PITCH);
                wmma::mma_sync(products, keys, queries, products);
            }
            wmma::store_matrix_sync(shared.products[warp][0], products, SIDE, wmma::mem_row_major);
            __syncwarp();
            for (int i = half; i < half + 8; i++)
                score += shared.weights[head + i] * max(shared.products[warp][own % SIDE][i], 0.0F);
            __syncwarp();
        }
        score = over_lanes(score, 2, Sum());
        if (!half && entry < count) job.scores[token * job.score_stride + entry] = score;
    }
}

DEVICE_FUNCTION uint32_t rank_of(const float *scores, int entry) {
    return score_rank(__float_as_uint(scores[entry]));
}

/* The rank of the worst selected score, and how many of those that have it are selected. */
struct Threshold {
    uint32_t rank;
    int ties;
};

/* Digit by digit, with a thread for each value of the digit. */
DEVICE_FUNCTION Threshold find_threshold(const float *scores, int count, int top_k) {
    __shared__ int tally[DIGITS];
    __shared__ Threshold found;
    Threshold known = {0, top_k};
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        tally[thread_index()] = 0;
        __syncthreads();
        for (int i = thread_index(); i < count; i += DIGITS) {
            uint32_t front = rank_of(scores, i) >> shift;
            if (front >> DIGIT_BITS == known.rank) atomicAdd(&tally[front % DIGITS], 1);
        }
        __syncthreads();
        int left = known.ties;
        for (int digit = thread_index() + 1; digit < DIGITS; digit++) left -= tally[digit];
        if (left > 0 && left <= tally[thread_index()]) found = {known.rank << DIGIT_BITS | threadIdx.x, left};
        __syncthreads();
        known = found;
    }
    return known;
}

/* A block is a token. Each warp writes the selected ones among some consecutive entries. */
__global__ void __launch_bounds__(DIGITS) select_best(const __grid_constant__ gpu_selection job) {
    constexpr int PARTS = DIGITS / WARP;
    __shared__ int above_in[PARTS], level_in[PARTS];
    await_earlier_kernels();
    int64_t token = blockIdx.x;
    int count = entries_to_scan(job, token), warp = thread_index() / WARP, lane = thread_index() % WARP;
    if (!count) return;
    const float *scores = job.scores + token * job.score_stride;
    Threshold threshold = find_threshold(scores, count, job.top_k);
    int length = (count + PARTS - 1) / PARTS, end = min(count, (warp + 1) * length), above = 0, level = 0;
    for (int i = warp * length + lane; i < end; i += WARP) {
        above += rank_of(scores, i) > threshold.rank;
        level += rank_of(scores, i) == threshold.rank;
    }
    above = over_lanes(above, WARP, Sum()), level = over_lanes(level, WARP, Sum());
    if (lane == 0) above_in[warp] = above, level_in[warp] = level;
    __syncthreads();
    above = level = 0;
    for (int earlier = 0; earlier < warp; earlier++) above += above_in[earlier], level += level_in[earlier];
    for (int i = warp * length + lane; i - lane < end; i += WARP) {
        bool higher = i < end && rank_of(scores, i) > threshold.rank,
             equal = i < end && rank_of(scores, i) == threshold.rank;
        unsigned highers = __ballot_sync(ALL_LANES, higher), equals = __ballot_sync(ALL_LANES, equal),
                 before = (1U << lane) - 1;
        int ties = level + __popc(equals & before);
        if (higher || (equal && ties < threshold.ties))
            job.selected[token * job.top_k + above + __popc(highers & before) + min(ties, threshold.ties)] = i;
        above += __popc(highers), level += __popc(equals);
    }
}
} // namespace

void gpu_indexer_top_k(gpu_queue *queue, const gpu_selection *job) {
    GPU_ENFORCE(gpu_indexer_violation(job));
    int64_t parts =
        min64(ceil_div(job->score_stride, KEYS), ceil_div(int64_t{4} * queue->multiprocessors, job->tokens));
    launch(queue, scan, dim3(parts, job->tokens), THREADS, sizeof(IndexerShared), *job);
    launch(queue, select_best, dim3(job->tokens), DIGITS, 0, *job);
}
