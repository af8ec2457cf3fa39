/* Sparse attention's indexer: scores for tokens' KV entries on the tensor cores, and then their top-k. */
#include <initializer_list>

#include "kernels/cuda/contracts.h"
#include "kernels/cuda/key_tile.cuh"
#include "kernels/cuda/mma.cuh"

namespace {
constexpr int SIDE = 16, WARPS = 4, THREADS = WARPS * WARP, KEYS = WARPS * SIDE;
constexpr int NARROW = GPU_INDEX_VALUES / 2, STEP_COLS = 32;
constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS, SCORES_AT_ONCE = 8;

/* A row is one head of one token. A warp scans for `tokens` tokens from `first` on, which each have `1 << rows_log`
 * rows. Rows past the heads or the tokens are zeros. */
struct ScanRows {
    int first, tokens, rows_log;

    DEVICE_FUNCTION int token(int row) const {
        return first + (row >> rows_log);
    }

    DEVICE_FUNCTION int head(int row) const {
        return row & ((1 << rows_log) - 1);
    }

    DEVICE_FUNCTION bool has_token(int row) const {
        return row >> rows_log < tokens;
    }

    /* Otherwise it would work out every row's address ahead of the loop over keys, and run out of registers. */
    DEVICE_FUNCTION void hide_from_compiler() {
        asm volatile("" : "+r"(rows_log));
    }
};

/* `list` counts among all tokens' lists. */
DEVICE_FUNCTION float *scores_of(const gpu_selection &job, int64_t list) {
    return job.scores + list * job.score_stride;
}

/* A value of a query, after RMSNorm's weights and RoPE. */
DEVICE_FUNCTION float rotated_value(const gpu_selection &job, const float *head, const float *cos_sin, int col) {
    auto value = [&](int i) { return head[i] * (job.query_norm ? job.query_norm[i] : 1); };
    int at = col - job.first_rotated, pairs = job.rope_dims / 2;
    bool rotates = at >= 0 && at < job.rope_dims, interleaved = job.shape.interleaved;
    bool second = interleaved ? at % 2 : at >= pairs;
    int pair = interleaved ? at / 2 : at - second * pairs, distance = !rotates ? 0 : interleaved ? 1 : pairs;
    float cosine = rotates ? cos_sin[pair] : 1, sine = rotates ? cos_sin[pairs + pair] : 0;
    return value(col) * cosine + value(second ? col - distance : col + distance) * (second ? sine : -sine);
}

/* The whole block writes `count` rows of queries in FP16, with zeros up to the pitch's padding. */
DEVICE_FUNCTION void stage_queries(const gpu_selection &job, ScanRows rows, int count, __half *to, int pitch) {
    constexpr int LANES = 8;
    int lane = thread_index() % LANES;
#pragma unroll 1
    for (int row = thread_index() / LANES; row < count; row += THREADS / LANES) {
        int dim = rows.has_token(row) && rows.head(row) < job.shape.heads ? job.shape.dim : 0;
        int64_t token = dim ? rows.token(row) : 0;
        const float *query = job.queries + (token * job.shape.heads + rows.head(row)) * dim;
        const float *cos_sin = job.step.cos_sin + token * job.cos_sin_stride;
        float factor = 1;
        if (job.query_norm) {
            float squares = 0;
            in_batches<8>(
                lane, dim, LANES, [&](int col) { return query[col]; },
                [&](int /*col*/, float value) { squares += value * value; });
            factor =
                rsqrtf(__fdividef(over_lanes(squares, LANES, Sum()), static_cast<float>(job.shape.dim)) + job.epsilon);
        }
        __half *own = to + int64_t{row} * pitch;
        in_batches<4>(
            lane, dim, LANES, [&](int col) { return rotated_value(job, query, cos_sin, col); },
            [&](int col, float value) { own[col] = __float2half_rn(within_half(factor * value)); });
        for (int col = dim + lane * TILE_PIECE; col < pitch - TILE_PIECE; col += LANES * TILE_PIECE)
            as<uint4>(own + col) = make_uint4(0, 0, 0, 0);
    }
}

/* A warp's ROWS queries of up to VALUES values, as mma_f16's B. They are in the order that leaves a lane the products
 * of OWN consecutive rows, with each of two keys. */
template <int ROWS, int VALUES>
struct WarpQueries {
    static constexpr int OWN = ROWS / 4;
    uint32_t pairs[VALUES / STEP_COLS][ROWS / 8][4];
    float weights[OWN], products[ROWS / 8][4];

    static DEVICE_FUNCTION int own_row(int i) {
        return thread_index() % 4 * OWN + i;
    }

    DEVICE_FUNCTION void load(const gpu_selection &job, ScanRows rows, const __half *staged, int pitch) {
        int lane = thread_index() % WARP;
        const __half *own = staged + ((lane % 8 / 2 * OWN + lane % 2) * pitch + lane / 8 * 8);
#pragma unroll
        for (int col = 0; col < VALUES; col += STEP_COLS)
#pragma unroll
            for (int tile = 0; tile < ROWS / 8; tile++)
                if (col < job.shape.dim) load_matrices(pairs[col / STEP_COLS][tile], own + (2 * tile * pitch + col));
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            int row = own_row(i);
            bool weighs = job.weights && rows.has_token(row) && rows.head(row) < job.shape.heads;
            weights[i] = weighs ? job.weights[rows.token(row) * job.weight_stride + rows.head(row)] : 1;
        }
    }

    DEVICE_FUNCTION void multiply(const __half *keys, int dim) {
#pragma unroll
        for (auto &tile : products) tile[0] = tile[1] = tile[2] = tile[3] = 0;
#pragma unroll
        for (int col = 0; col < VALUES; col += STEP_COLS) {
            if (col >= dim) break;
#pragma unroll
            for (int step = 0; step < 2; step++) {
                uint32_t a[4];
                load_matrices(a, keys + (col + step * SIDE));
#pragma unroll
                for (int tile = 0; tile < ROWS / 8; tile++) {
                    const uint32_t(&b)[4] = pairs[col / STEP_COLS][tile];
                    mma_f16(products[tile], a, b[step ? 2 : 0], b[step ? 3 : 1]);
                }
            }
        }
    }

    DEVICE_FUNCTION float product(int i, int key) const {
        return products[i / 2][2 * key + i % 2];
    }

    /* This lane's keys are `entry` and the eighth after it. A token's rows may go on in the next lanes. */
    DEVICE_FUNCTION void write_sums(const gpu_selection &job, ScanRows rows, int entry, int end) const {
        int lanes = (1 << rows.rows_log) / OWN;
        float sums[2] = {};
#pragma unroll
        for (int i = 0; i < OWN; i++) {
#pragma unroll
            for (int key = 0; key < 2; key++) sums[key] += weights[i] * max(product(i, key), 0.0F);
            if (i + 1 < OWN && rows.head(i + 1)) continue;
#pragma unroll
            for (int key = 0; key < 2; key++) {
                if (i + 1 == OWN) sums[key] = over_lanes(sums[key], lanes, Sum());
                if (!rows.head(own_row(i) + 1) && rows.has_token(own_row(i)) && entry + 8 * key < end)
                    scores_of(job, rows.token(own_row(i)))[entry + 8 * key] = sums[key];
                sums[key] = 0;
            }
        }
    }

    /* With `per_head`: the largest product in each group of keys. A warp's tokens have consecutive positions. */
    DEVICE_FUNCTION void write_groups(const gpu_selection &job, ScanRows rows, int entry, int position) const {
        int group = indexer_score_group(&job.shape), index = entry / group;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            int row = own_row(i), last = position + (row >> rows.rows_log);
            float first = entry <= last ? product(i, 0) : -INFINITY,
                  second = entry + 8 <= last ? product(i, 1) : -INFINITY;
            if (group == SIDE) first = max(first, second);
#pragma unroll 1
            for (int distance = 4; distance < 4 * min(group, 8); distance *= 2) {
                first = max(first, __shfl_xor_sync(ALL_LANES, first, distance));
                if (group < SIDE) second = max(second, __shfl_xor_sync(ALL_LANES, second, distance));
            }
            if (entry & (group - 1) || !rows.has_token(row) || rows.head(row) >= job.shape.heads) continue;
            float *scores = scores_of(job, rows.token(row) * job.shape.heads + rows.head(row));
            if (entry <= last) scores[index] = first;
            if (group < SIDE && entry + 8 <= last) scores[index + (8 >> (__ffs(group) - 1))] = second;
        }
    }
};

/* The grid is tokens by parts of the entries. The queries stay in registers while the keys pass. With job.shared each
 * warp has tokens of its own, and otherwise the block has one token and each warp a part of every tile. */
template <int ROWS, int VALUES, int BLOCKS>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    scan(const __grid_constant__ gpu_selection job, const __grid_constant__ TileLayout layout, int rows_log) {
    await_earlier_kernels();
    int warp = thread_index() / WARP, sets = job.shared ? WARPS : 1, each = job.shared ? ROWS >> rows_log : 1;
    int token = static_cast<int>(blockIdx.x) * sets * each, parts = static_cast<int>(gridDim.y);
    int position = job.step.position[min(token + sets * each, job.tokens) - 1];
    int count = indexer_scan_count(&job.shape, job.ratio, position);
    int length = ((count + parts - 1) / parts + KEYS - 1) & -KEYS, first = static_cast<int>(blockIdx.y) * length;
    if (first >= count) return;
    const int32_t *pages = job.step.pages + job.step.first_page[token];
    const int32_t *candidates = indexer_reads_candidates(&job.shape, job.ratio, position)
                                    ? job.candidates + int64_t{token} * job.shape.candidates.top_k
                                    : nullptr;
    auto tiles = key_tiles<THREADS, KEYS, VALUES>(layout, first, min(first + length, count), [&](int index) {
        int entry = candidate_entry(candidates, job.shape.candidates.size, index);
        int64_t offset = entry_offset(job.ratio, pages, entry, layout.key.cached_bytes, &job.step.page_map);
        return CacheSlot{const_cast<uint8_t *>(job.keys) + offset, nullptr};
    });
    tiles.look_up(first);

    auto rows_of = [&](int set) {
        return ScanRows{token + set * each, min(each, job.tokens - token - set * each), rows_log};
    };
    ScanRows rows = rows_of(warp % sets);
    WarpQueries<ROWS, VALUES> queries;
#pragma unroll 1
    for (int set = 0; set < sets && rows_of(set).tokens > 0; set++) {
        if (set) __syncthreads();
        stage_queries(job, rows_of(set), ROWS, tiles.buffer(0), layout.key.pitch);
        __syncthreads();
        if (set == warp % sets) queries.load(job, rows, tiles.buffer(0), layout.key.pitch);
    }
    position = rows.tokens > 0 ? job.step.position[rows.first] : 0;
    tiles.begin();
    for (int key = first; key < tiles.end; key += KEYS) {
        const __half *tile = rows_first(tiles.take(key), layout.key.pitch);
#pragma unroll 1
        for (int k = warp / sets * SIDE; rows.tokens > 0 && k < KEYS && key + k < tiles.end; k += KEYS / sets) {
            int entry = key + k + thread_index() % WARP / 4;
            queries.multiply(tile + int64_t{k} * layout.key.pitch, job.shape.dim);
            rows.hide_from_compiler();
            if (job.shape.per_head)
                queries.write_groups(job, rows, entry, position);
            else
                queries.write_sums(job, rows, entry, tiles.end);
        }
    }
}

struct ScanKernel {
    void (*function)(gpu_selection, TileLayout, int);
    int rows, blocks;
};

constexpr ScanKernel FEW_ROWS = {scan<SIDE, NARROW, 2>, SIDE, 2},
                     MANY_ROWS = {scan<GPU_INDEX_HEADS, NARROW, 2>, GPU_INDEX_HEADS, 2},
                     WIDE_ROWS = {scan<GPU_INDEX_HEADS / 2, GPU_INDEX_VALUES, 1>, GPU_INDEX_HEADS / 2, 1};

/* A block's time is that of its loads' latency, so several are on their way at once. */
template <typename Use>
DEVICE_FUNCTION void for_each_rank(const float *scores, int first, int end, int stride, Use use) {
    in_batches<SCORES_AT_ONCE>(
        first, end, stride, [&](int i) { return scores[i]; },
        [&](int /*i*/, float score) { use(score_rank(__float_as_uint(score))); });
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
        for_each_rank(scores, thread_index(), count, DIGITS, [&](uint32_t rank) {
            uint32_t front = rank >> shift;
            if (front >> DIGIT_BITS == known.rank) atomicAdd(&tally[front % DIGITS], 1);
        });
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
    for_each_rank(scores, warp * length + lane, end, WARP,
                  [&](uint32_t rank) { above += rank > threshold.rank, level += rank == threshold.rank; });
    above = over_lanes(above, WARP, Sum()), level = over_lanes(level, WARP, Sum());
    if (lane == 0) above_in[warp] = above, level_in[warp] = level;
    __syncthreads();
    above = level = 0;
    for (int earlier = 0; earlier < warp; earlier++) above += above_in[earlier], level += level_in[earlier];
    auto load = [&](int first) { return scores[min(first + lane, end - 1)]; };
    in_batches<SCORES_AT_ONCE>(warp * length, end, WARP, load, [&](int first, float score) {
        int i = first + lane;
        uint32_t rank = score_rank(__float_as_uint(score));
        bool higher = i < end && rank > threshold.rank, equal = i < end && rank == threshold.rank;
        unsigned highers = __ballot_sync(ALL_LANES, higher), equals = __ballot_sync(ALL_LANES, equal),
                 before = (1U << lane) - 1;
        int ties = level + __popc(equals & before);
        if (higher || (equal && ties < threshold.ties))
            selected[above + __popc(highers & before) + min(ties, threshold.ties)] =
                candidate_entry(candidates, block, i);
        above += __popc(highers), level += __popc(equals);
    });
}

/* A block is one list of a token. See cpu_select_entries. */
__global__ void __launch_bounds__(DIGITS, 4) select_entries(const __grid_constant__ gpu_selection job) {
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
    for (const ScanKernel &kernel : {FEW_ROWS, MANY_ROWS, WIDE_ROWS})
        gpu_note(queue, cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             queue->shared_bytes));
}

void gpu_indexer_top_k(gpu_queue *queue, const gpu_selection *job) {
    GPU_ENFORCE(gpu_indexer_violation(job));
    int dim = job->shape.dim, rows_log = 0;
    while (1 << rows_log < job->shape.heads) rows_log++;
    const ScanKernel &kernel = dim > NARROW ? WIDE_ROWS : job->shape.heads <= SIDE ? FEW_ROWS : MANY_ROWS;
    TileLayout layout(CACHE_F16, KEYS, dim, static_cast<int>(round_up(dim, 64)), 0, 0);
    if (layout.bytes > queue->shared_bytes) layout.drop_second_buffer();
    layout.prefetches = !job->shared;
    int64_t blocks = ceil_div(job->tokens, job->shared ? WARPS * kernel.rows >> rows_log : 1),
            entries = job->score_stride * indexer_score_group(&job->shape);
    int64_t parts = min64(ceil_div(entries, KEYS), int64_t{kernel.blocks} * queue->multiprocessors / blocks);
    launch(queue, kernel.function, dim3(blocks, max64(parts, 1)), THREADS, layout.bytes, *job, layout, rows_log);
    launch(queue, select_entries, dim3(job->tokens * indexer_lists(&job->shape)), DIGITS, 0, *job);
}
