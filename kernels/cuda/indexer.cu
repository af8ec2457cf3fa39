/* Sparse attention's indexer: scores for tokens' KV entries on the tensor cores, and then their top-k. */
#include <mma.h>

#include "kernels/cuda/contracts.h"
#include "kernels/cuda/launch.cuh"

namespace wmma = nvcuda::wmma;

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
constexpr int SIDE = 16, WARPS = 4, THREADS = WARPS * WARP, KEYS = WARPS * SIDE;
constexpr int NARROW = GPU_INDEX_VALUES / 2;
constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;

/* A row is one head of one token. Zeros fill each row, and the rows, up to a multiple of SIDE. */
template <int VALUES>
struct IndexerShared {
    /* Wide heads take half the rows, to stay within every GPU's shared memory. */
    static constexpr int PITCH = VALUES + 8, ROWS = GPU_INDEX_HEADS * NARROW / VALUES;
    __half queries[ROWS][PITCH], keys[KEYS][PITCH];
    float products[WARPS][SIDE][SIDE]; /* keys by rows */
    float weights[GPU_INDEX_HEADS];
};

/* A block scans for `tokens` tokens, which each have `rows` rows: a power of two, or a multiple of SIDE. */
struct ScanTiling {
    int tokens, rows;
};

DEVICE_FUNCTION int entries_to_scan(const gpu_selection &job, int64_t token) {
    return indexer_scan_count(&job.shape, job.ratio, job.step.position[token]);
}

/* `list` counts among all tokens' lists. */
DEVICE_FUNCTION float *scores_of(const gpu_selection &job, int64_t list) {
    return job.scores + list * job.score_stride;
}

/* A value of a query, after RMSNorm's weights and RoPE. */
DEVICE_FUNCTION float rotated_value(const gpu_selection &job, const float *head, const float *cos_sin, int col) {
    auto value = [&](int i) { return job.query_norm ? head[i] * job.query_norm[i] : head[i]; };
    int at = col - job.first_rotated, pairs = job.rope_dims / 2;
    if (at < 0 || at >= job.rope_dims) return value(col);
    bool interleaved = job.shape.interleaved, second = interleaved ? at % 2 : at >= pairs;
    int pair = interleaved ? at / 2 : at % pairs, distance = interleaved ? 1 : pairs;
    return value(col) * cos_sin[pair] +
           (second ? value(col - distance) : -value(col + distance)) * cos_sin[pairs + pair];
}

DEVICE_FUNCTION float norm_factor(const gpu_selection &job, const float *query) {
    float squares = 0;
    for (int col = thread_index() % WARP; col < job.shape.dim; col += WARP) squares += query[col] * query[col];
    return rsqrtf(over_lanes(squares, WARP, Sum()) / static_cast<float>(job.shape.dim) + job.epsilon);
}

/* `tiling` has the tokens of this block. */
template <typename Shared>
DEVICE_FUNCTION void load_queries(const gpu_selection &job, ScanTiling tiling, int64_t first_token, int width,
                                  Shared &shared) {
    for (int row = thread_index() / WARP; row < ((tiling.tokens * tiling.rows + SIDE - 1) & -SIDE); row += WARPS) {
        int head = row % tiling.rows;
        bool real = head < job.shape.heads && row / tiling.rows < tiling.tokens;
        int64_t token = first_token + (real ? row / tiling.rows : 0);
        const float *query = job.queries + (token * job.shape.heads + (real ? head : 0)) * job.shape.dim;
        const float *cos_sin = job.step.cos_sin + token * job.cos_sin_stride;
        float factor = job.query_norm ? norm_factor(job, query) : 1;
        for (int col = thread_index() % WARP; col < width; col += WARP)
            shared.queries[row][col] = __float2half_rn(
                real && col < job.shape.dim ? within_half(factor * rotated_value(job, query, cos_sin, col)) : 0);
        if (thread_index() % WARP == 0)
            shared.weights[row] = !real ? 0 : job.weights ? job.weights[token * job.weight_stride + head] : 1;
    }
}

/* The warp's keys by SIDE rows. */
template <typename Shared>
DEVICE_FUNCTION void multiply(Shared &shared, int row, int width) {
    int warp = thread_index() / WARP;
    wmma::fragment<wmma::accumulator, SIDE, SIDE, SIDE, float> products;
    wmma::fill_fragment(products, 0);
    for (int col = 0; col < width; col += SIDE) {
        wmma::fragment<wmma::matrix_a, SIDE, SIDE, SIDE, __half, wmma::row_major> keys;
        wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, wmma::col_major> queries;
        wmma::load_matrix_sync(keys, &shared.keys[warp * SIDE][col], Shared::PITCH);
        wmma::load_matrix_sync(queries, &shared.queries[row][col], Shared::PITCH);
        wmma::mma_sync(products, keys, queries, products);
    }
    wmma::store_matrix_sync(shared.products[warp][0], products, SIDE, wmma::mem_row_major);
    __syncwarp();
}

/* With `per_head`: a lane writes the largest product of each group of the warp's keys, for one of SIDE rows. */
DEVICE_FUNCTION void write_groups(const gpu_selection &job, ScanTiling tiling, int64_t first_token, int first_row,
                                  int first_entry, const float (*products)[SIDE]) {
    int lane = thread_index() % WARP, row = first_row + lane, head = row % tiling.rows;
    if (lane >= SIDE || head >= job.shape.heads || row / tiling.rows >= tiling.tokens) return;
    int64_t token = first_token + row / tiling.rows;
    int group = indexer_score_group(&job.shape), seen = min(SIDE, job.step.position[token] + 1 - first_entry);
    float *scores = scores_of(job, token * job.shape.heads + head) + first_entry / group;
    for (int first = 0; first < seen; first += group) {
        float best = -INFINITY;
        for (int k = first; k < min(first + group, seen); k++) best = max(best, products[k][lane]);
        *scores++ = best;
    }
}

/* The grid is parts of the entries by tiles of tokens. A warp takes SIDE keys at a time, and two lanes each of those.
 */
template <int VALUES>
__global__ void __launch_bounds__(THREADS) scan(const __grid_constant__ gpu_selection job, ScanTiling tiling) {
    await_earlier_kernels();
    auto &shared = as<IndexerShared<VALUES>>(dynamic_shared);
    int64_t token = int64_t{blockIdx.y} * tiling.tokens;
    tiling.tokens = min(tiling.tokens, job.tokens - static_cast<int>(token));
    int count = entries_to_scan(job, token + tiling.tokens - 1), dim = job.shape.dim, width = (dim + SIDE - 1) & -SIDE;
    int own = thread_index() / 2, half = thread_index() % 2 * 8, start = static_cast<int>(blockIdx.x) * KEYS;
    if (start >= count) return;
    load_queries(job, tiling, token, width, shared);
    __syncthreads();
    const int32_t *pages = job.step.pages + job.step.first_page[token];
    const int32_t *candidates = indexer_reads_candidates(&job.shape, job.ratio, job.step.position[token])
                                    ? job.candidates + token * job.shape.candidates.top_k
                                    : nullptr;
    const float(*products)[SIDE] = shared.products[thread_index() / WARP];
    for (int entry = start + own; entry - own < count; entry += static_cast<int>(gridDim.x) * KEYS) {
        int listed = candidate_entry(candidates, job.shape.candidates.size, min(entry, count - 1));
        const uint8_t *key = job.keys + entry_offset(job.ratio, pages, listed, int64_t{2} * dim, &job.step.page_map);
#pragma unroll 8
        for (int col = half; col < width; col += SIDE)
            as<uint4>(&shared.keys[own][col]) = col < dim ? as<const uint4>(key + int64_t{2} * col) : uint4{};
        __syncwarp();
        float score = 0;
        /* After a token's last row, both lanes' parts of its score are complete. */
        auto finish = [&](int row, bool writes) {
            if (writes && entry < count && row / tiling.rows < tiling.tokens)
                scores_of(job, token + row / tiling.rows)[entry] = score;
            score = 0;
        };
        for (int row = 0; row < tiling.tokens * tiling.rows; row += SIDE) {
            multiply(shared, row, width);
            if (job.shape.per_head) write_groups(job, tiling, token, row, entry - own % SIDE, products);
            for (int i = half; !job.shape.per_head && i < half + 8; i++) {
                score += shared.weights[row + i] * max(products[own % SIDE][i], 0.0F);
                if (tiling.rows < SIDE && ((i + 1) & (tiling.rows - 1)) == 0) finish(row + i, true);
            }
            if (!job.shape.per_head && tiling.rows >= SIDE && (row + SIDE) % tiling.rows == 0) {
                score = over_lanes(score, 2, Sum());
                finish(row, !half);
            }
            __syncwarp();
        }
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

/* Each warp writes the selected ones among some consecutive scores. With `candidates`, it writes their entries. */
DEVICE_FUNCTION void select_best(const float *scores, int count, int top_k, const int32_t *candidates, int block,
                                 int32_t *selected) {
    constexpr int PARTS = DIGITS / WARP;
    __shared__ int above_in[PARTS], level_in[PARTS];
    int warp = thread_index() / WARP, lane = thread_index() % WARP;
    Threshold threshold = find_threshold(scores, count, top_k);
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
            selected[above + __popc(highers & before) + min(ties, threshold.ties)] =
                candidate_entry(candidates, block, i);
        above += __popc(highers), level += __popc(equals);
    }
}

/* A block is one list of a token. See cpu_select_entries. */
__global__ void __launch_bounds__(DIGITS) select_entries(const __grid_constant__ gpu_selection job) {
    await_earlier_kernels();
    const indexer_shape &shape = job.shape;
    int64_t list = blockIdx.x, token = list / indexer_lists(&shape);
    int position = job.step.position[token];
    block_choice choice = indexer_block_choice(&shape, job.ratio, position);
    if (!choice.scores) return;
    float *scores = scores_of(job, list), *of_blocks = scores + choice.scores;
    int32_t *selected = job.selected + list * shape.top_k;
    int32_t *candidates = shape.candidates.top_k ? job.candidates + token * shape.candidates.top_k : nullptr;
    if (choice.top_k) {
        int blocks = block_choice_blocks(&choice);
        for (int i = thread_index(); i < blocks; i += DIGITS) of_blocks[i] = block_choice_score(&choice, scores, i);
        __syncthreads();
        select_best(of_blocks, blocks, choice.top_k, nullptr, 0, shape.per_head ? selected : candidates);
        __syncthreads();
    }
    if (shape.per_head) return;
    select_best(scores, choice.scores, shape.top_k,
                indexer_reads_candidates(&shape, job.ratio, position) ? candidates : nullptr, shape.candidates.size,
                selected);
}
} // namespace

void open_indexer(gpu_queue *queue) {
    gpu_note(queue, cudaFuncSetAttribute(scan<GPU_INDEX_VALUES>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         sizeof(IndexerShared<GPU_INDEX_VALUES>)));
}

void gpu_indexer_top_k(gpu_queue *queue, const gpu_selection *job) {
    GPU_ENFORCE(gpu_indexer_violation(job));
    int rows = 1;
    while (rows < job->shape.heads) rows += static_cast<int>(min64(rows, SIDE));
    ScanTiling tiling = {job->shared ? gpu_index_heads(job->shape.dim) / rows : 1, rows};
    int64_t tiles = ceil_div(job->tokens, tiling.tokens),
            entries = job->score_stride * indexer_score_group(&job->shape);
    int64_t parts = min64(ceil_div(entries, KEYS), ceil_div(int64_t{4} * queue->multiprocessors, tiles));
    bool narrow = job->shape.dim <= NARROW;
    launch(queue, narrow ? scan<NARROW> : scan<GPU_INDEX_VALUES>, dim3(parts, tiles), THREADS,
           narrow ? sizeof(IndexerShared<NARROW>) : sizeof(IndexerShared<GPU_INDEX_VALUES>), *job, tiling);
    launch(queue, select_entries, dim3(job->tokens * indexer_lists(&job->shape)), DIGITS, 0, *job);
}
