/* Flash attention over the paged KV cache, on the tensor cores, for GQA, MLA's latent and sparse attention alike.
 *
 * The heads that share a KV head, over a run's tokens, are the rows of one matmul. A block takes 16 to 64 rows through
 * one span of the keys with an online softmax. */
#include <float.h>
#include <mma.h>

#include "kernels/cuda/contracts.h"
#include "kernels/cuda/key_tile.cuh"
#include "kernels/cuda/spans.cuh"

namespace wmma = nvcuda::wmma;

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
constexpr int THREADS = TILE_THREADS, WARPS = THREADS / WARP, SIDE = 16, MAX_SUMS = 8, MAX_SCORES = 2;

using Sums = wmma::fragment<wmma::accumulator, SIDE, SIDE, SIDE, float>;
using Left = wmma::fragment<wmma::matrix_a, SIDE, SIDE, SIDE, __half, wmma::row_major>;

/* A block's shape, and its shared memory: pitches in elements, and places in bytes. The queries are at 0. */
struct Tiling {
    int rows, keys, spans;
    int tiles_log;              /* of rows / SIDE; a division would take some 30 instructions */
    int key_bytes, value_bytes; /* of a row in the KV cache */
    int key_pitch, value_pitch, score_pitch, weight_pitch;
    int keys_at, values_at, scores_at, weights_at, factors_at, bytes;
};

Tiling make_tiling(const gpu_heads &heads, int rows, int keys) {
    HeadShape shape(heads);
    Tiling t = {};
    t.rows = rows;
    t.keys = keys;
    t.tiles_log = __builtin_ctz(rows / SIDE);
    t.key_bytes = cache_row_bytes(heads.cache_type, shape.key);
    t.value_bytes = cache_row_bytes(heads.cache_type, shape.stored - shape.key);
    t.key_pitch = static_cast<int>(round_up(shape.key, SIDE)) + 8;
    t.value_pitch = shape.has_values() ? static_cast<int>(round_up(shape.value, SIDE)) + 8 : t.key_pitch;
    t.score_pitch = keys + 4;
    t.weight_pitch = keys + 8;
    t.keys_at = 2 * rows * t.key_pitch;
    t.values_at = t.keys_at + (shape.has_values() ? 2 * keys * t.key_pitch : 0);
    t.scores_at = t.values_at + 2 * keys * t.value_pitch;
    t.weights_at = t.scores_at + 4 * rows * t.score_pitch;
    /* At the end each warp passes its sums through a square at the start. */
    t.factors_at = static_cast<int>(max64(t.weights_at + 2 * rows * t.weight_pitch, int64_t{4} * WARPS * SIDE * SIDE));
    t.bytes = t.factors_at + 4 * rows * SIDE;
    return t;
}

/* This thread's rows of a tile of keys. They are null past the block's last key. */
struct TileRows {
    CacheSlot slot[TILE_SHARE];
};

struct Block {
    const gpu_attention &job;
    const Tiling &tiling;
    HeadShape shape;
    int group, kv_head, first_token, first_row, rows;
    const int32_t *pages;
    /* The threads of one row of scores each keep the row's largest score and its own part of the sum. */
    float largest, total;
    Sums sums[MAX_SUMS];

    template <typename T>
    static DEVICE_FUNCTION T *shared(int at, int row, int pitch, int col) {
        return &as<T>(dynamic_shared + at) + (row * pitch + col);
    }

    /* Among all tokens' heads. Rows past the last repeat it, and are not stored. */
    DEVICE_FUNCTION int head_row(int row) const {
        row = first_row + min(row, rows - 1);
        return (first_token + row / group) * job.heads.heads + kv_head * group + row % group;
    }

    DEVICE_FUNCTION int row_lanes() const {
        return THREADS / SIDE >> tiling.tiles_log;
    }

    DEVICE_FUNCTION int own_row() const {
        return (thread_index() << tiling.tiles_log) / (THREADS / SIDE);
    }

    DEVICE_FUNCTION int own_lane() const {
        return thread_index() & (row_lanes() - 1);
    }

    /* A warp has one tile of rows, and every few tiles of columns. */
    DEVICE_FUNCTION int warp_row() const {
        return thread_index() / WARP * SIDE & (tiling.rows - 1);
    }

    DEVICE_FUNCTION int warp_col(int i) const {
        return (thread_index() / WARP >> tiling.tiles_log) * SIDE + i * (WARPS * SIDE >> tiling.tiles_log);
    }

    DEVICE_FUNCTION void load_queries(int64_t head) const {
        const gpu_heads &h = job.heads;
        const float *latent = job.out + head * h.latent_dim, *rest = head_query(h, head) + (h.key_dim - shape.key);
        in_batches<6>(
            4 * own_lane(), tiling.key_pitch - 8, 4 * row_lanes(),
            [&](int col) { return as<const float4>((col < h.latent_dim ? latent : rest) + min(col, shape.key - 4)); },
            [&](int col, float4 v) {
                v = col < shape.key ? v * job.scale : make_float4(0, 0, 0, 0);
                as<uint2>(shared<__half>(0, own_row(), tiling.key_pitch, col)) = make_uint2(
                    two_halves(within_half(v.x), within_half(v.y)), two_halves(within_half(v.z), within_half(v.w)));
            });
    }

    static DEVICE_FUNCTION int key_row(int i) {
        return thread_index() / TILE_LANES + i * TILE_STRIDE;
    }

    DEVICE_FUNCTION key_list_token list_token() const {
        const gpu_step &step = job.heads.step;
        return {step.position[first_token], pages, step.window_pages + (pages - step.pages),
                job.selected + list_selection_at(&job.lists, first_token, job.heads.kv_heads, kv_head)};
    }

    DEVICE_FUNCTION CacheSlot listed_slot(int key) const {
        key_list_token token = list_token();
        if (job.lists.block) return cache_slot(job.heads, pages, kv_head, list_position(&job.lists, &token, key));
        return {const_cast<uint8_t *>(key_list_row(&job.lists, &token, key, &job.heads.step.page_map)), nullptr};
    }

    /* Finds the tile's rows, and starts them towards the L2 cache. */
    template <bool SPARSE>
    DEVICE_FUNCTION TileRows find_tile(int key, int end_key) const {
        TileRows tile = {};
        int count = min(tiling.keys, end_key - key);
        if (count <= 0) return tile;
        CacheSlot first = SPARSE ? CacheSlot{} : cache_slot(job.heads, pages, kv_head, key);
        if (!SPARSE) {
            prefetch_bytes(first.key, count * tiling.key_bytes, THREADS);
            prefetch_bytes(first.value, count * tiling.value_bytes, THREADS);
        }
#pragma unroll
        for (int i = 0; i < TILE_SHARE; i++) {
            int64_t row = key_row(i);
            if (row >= count) break;
            tile.slot[i] = SPARSE
                               ? listed_slot(key + key_row(i))
                               : CacheSlot{first.key + row * tiling.key_bytes, first.value + row * tiling.value_bytes};
            if (SPARSE) prefetch_bytes(tile.slot[i].key, tiling.key_bytes, TILE_LANES);
            if (SPARSE) prefetch_bytes(tile.slot[i].value, tiling.value_bytes, TILE_LANES);
        }
        return tile;
    }

    template <cache_type TYPE>
    DEVICE_FUNCTION void start_tile(const TileRows &tile) const {
#pragma unroll
        for (int i = 0; i < TILE_SHARE; i++) {
            if (key_row(i) >= tiling.keys) break;
            start_row<TYPE>(tile.slot[i].key, shape.key,
                            shared<__half>(tiling.keys_at, key_row(i), tiling.key_pitch, 0), tiling.key_pitch - 8);
            if (shape.has_values())
                start_row<TYPE>(tile.slot[i].value, shape.value,
                                shared<__half>(tiling.values_at, key_row(i), tiling.value_pitch, 0),
                                tiling.value_pitch - 8);
        }
    }

    /* With no branch between the STEPS, one's loads overlap another's matmuls. */
    template <int STEPS, int COUNT>
    DEVICE_FUNCTION void add_scores(Sums (&scores)[COUNT], int first) const {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            int k = first + step * SIDE;
            Left queries;
            wmma::load_matrix_sync(queries, shared<__half>(0, warp_row(), tiling.key_pitch, k), tiling.key_pitch);
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, wmma::col_major> keys;
                wmma::load_matrix_sync(keys, shared<__half>(tiling.keys_at, warp_col(i), tiling.key_pitch, k),
                                       tiling.key_pitch);
                wmma::mma_sync(scores[i], queries, keys, scores[i]);
            }
        }
    }

    /* The warp's COUNT tiles of scores share their queries. */
    template <int COUNT>
    DEVICE_FUNCTION void score() const {
        constexpr int STEPS = 4;
        Sums scores[COUNT];
#pragma unroll
        for (auto &tile : scores) wmma::fill_fragment(tile, 0);
        int k = 0;
#pragma unroll 1
        for (; k + STEPS * SIDE <= shape.key; k += STEPS * SIDE) add_scores<STEPS>(scores, k);
#pragma unroll 1
        for (; k < shape.key; k += SIDE) add_scores<1>(scores, k);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            wmma::store_matrix_sync(shared<float>(tiling.scores_at, warp_row(), tiling.score_pitch, warp_col(i)),
                                    scores[i], tiling.score_pitch, wmma::mem_row_major);
    }

    /* A fragment does not tell which rows its elements are in, so each row's factor is laid out as one too. */
    DEVICE_FUNCTION void set_factor(float factor) const {
        if (own_lane() < SIDE / 4)
            as<float4>(shared<float>(tiling.factors_at, own_row(), SIDE, 4 * own_lane())) =
                make_float4(factor, factor, factor, factor);
    }

    template <int COUNT>
    DEVICE_FUNCTION void apply_factors() {
        Sums factors;
        wmma::load_matrix_sync(factors, shared<float>(tiling.factors_at, warp_row(), SIDE, 0), SIDE,
                               wmma::mem_row_major);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
#pragma unroll
            for (int e = 0; e < Sums::num_elements; e++) sums[i].x[e] *= factors.x[e];
    }

    /* This thread's row sees the tile's keys from `hidden` up to `seen`. */
    DEVICE_FUNCTION void soften(int hidden, int seen) {
        auto for_each_four = [&](auto use) {
#pragma unroll 1
            for (int k = 4 * own_lane(); k < tiling.keys; k += 4 * row_lanes()) {
                float4 v = as<const float4>(shared<float>(tiling.scores_at, own_row(), tiling.score_pitch, k));
                auto masked = [&](float score, int i) { return k + i >= hidden && k + i < seen ? score : -INFINITY; };
                use(k, make_float4(masked(v.x, 0), masked(v.y, 1), masked(v.z, 2), masked(v.w, 3)));
            }
        };
        float peak = largest;
        for_each_four([&](int /*k*/, float4 v) { peak = max(max(peak, max(v.x, v.y)), max(v.z, v.w)); });
        peak = over_lanes(peak, row_lanes(), Maximum());
        float factor = __expf(largest - peak);
        largest = peak;
        total *= factor;
        for_each_four([&](int k, float4 v) {
            uint2 weights = make_uint2(two_halves(__expf(v.x - peak), __expf(v.y - peak)),
                                       two_halves(__expf(v.z - peak), __expf(v.w - peak)));
            as<uint2>(shared<__half>(tiling.weights_at, own_row(), tiling.weight_pitch, k)) = weights;
            total += half_value(weights.x) + half_value(weights.x >> 16) +
                     (half_value(weights.y) + half_value(weights.y >> 16));
        });
        set_factor(factor);
    }

    /* Tiles past the values' end repeat the last, and are not stored. */
    template <int COUNT = MAX_SUMS>
    DEVICE_FUNCTION void add_values() {
        if constexpr (COUNT > 1)
            if (warp_col(COUNT / 2) >= shape.value) return add_values<COUNT / 2>();
        apply_factors<COUNT>();
#pragma unroll 1
        for (int k = 0; k < tiling.keys; k += SIDE) {
            Left weights;
            wmma::load_matrix_sync(weights, shared<__half>(tiling.weights_at, warp_row(), tiling.weight_pitch, k),
                                   tiling.weight_pitch);
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                int col = min(warp_col(i), (shape.value - 1) & -SIDE);
                wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, wmma::row_major> values;
                wmma::load_matrix_sync(values, shared<__half>(tiling.values_at, k, tiling.value_pitch, col),
                                       tiling.value_pitch);
                wmma::mma_sync(sums[i], weights, values, sums[i]);
            }
        }
    }

    DEVICE_FUNCTION void store(int64_t head, int span) {
        total = over_lanes(total, row_lanes(), Sum());
        set_factor(total == 0 ? 0 : __fdividef(1, total));
        if (tiling.spans > 1 && own_lane() == 0 && own_row() < rows)
            job.span_log_sums[head * tiling.spans + span] = largest + __logf(total);
        __syncthreads();
        apply_factors<MAX_SUMS>();
        int lane = thread_index() % WARP, row = warp_row() + lane / 2, col = lane % 2 * 8;
        float *square = shared<float>(0, thread_index() / WARP, SIDE * SIDE, 0),
              *own = square + (lane / 2 * SIDE + col);
        float *out = (tiling.spans > 1 ? job.span_outputs : job.out) +
                     (int64_t{head_row(row)} * tiling.spans + span) * shape.value + col;
#pragma unroll
        for (int i = 0; i < MAX_SUMS; i++) {
            if (warp_col(i) >= shape.value) break;
            wmma::store_matrix_sync(square, sums[i], SIDE, wmma::mem_row_major);
            __syncwarp();
            if (row < rows && warp_col(i) + col < shape.value) {
                as<float4>(out + warp_col(i)) = as<float4>(own);
                as<float4>(out + warp_col(i) + 4) = as<float4>(own + 4);
            }
            __syncwarp();
        }
    }
};

/* The grid is rows by (KV heads by spans) by runs. The last rows see the most keys, and go first. */
template <cache_type TYPE, bool SPARSE>
__global__ void __launch_bounds__(THREADS, 2)
    attend(const __grid_constant__ gpu_attention job, const __grid_constant__ Tiling tiling) {
    const gpu_heads &h = job.heads;
    int group = h.heads / h.kv_heads, first_row = static_cast<int>(gridDim.x - 1 - blockIdx.x) * tiling.rows;
    int first_token = static_cast<int>(blockIdx.z) * job.run_tokens, span = static_cast<int>(blockIdx.y) % tiling.spans;
    int rows = min(tiling.rows, job.run_tokens * group - first_row), position = position_of(job, first_token);
    Block block = {job,
                   tiling,
                   HeadShape(h),
                   group,
                   static_cast<int>(blockIdx.y) / tiling.spans,
                   first_token,
                   first_row,
                   rows,
                   token_pages(h, first_token),
                   -FLT_MAX,
                   0,
                   {}};
    Spans spans(job, {tiling.spans, tiling.keys}, position);
    int key = spans.first + span * spans.length;
    if (key >= spans.end) return await_earlier_kernels();
    int end_key = min(key + spans.length, position + (first_row + rows - 1) / group + 1);
    key = max(key, first_seen(job, position + first_row / group) & -tiling.keys);
    int head = block.head_row(block.own_row()), own_position = position + (first_row + block.own_row()) / group;
    int own_first = first_seen(job, own_position), own_end = min(end_key, own_position + 1);
    if (job.sinks && span == 0) {
        float sink = job.sinks[head % h.heads];
        block.largest = sink < -FLT_MAX ? -FLT_MAX : sink; /* NaN stays NaN */
        block.total = block.own_lane() == 0 ? 1 : 0;
    }

    /* The previous kernel may still be writing the indexer's selection. */
    if (SPARSE) {
        await_earlier_kernels();
        key_list_token token = block.list_token();
        own_end = end_key = min(end_key, list_length(&job.lists, &token));
    }
    TileRows tile = block.find_tile<SPARSE>(key, end_key);
    if (!SPARSE) await_earlier_kernels();
#pragma unroll
    for (auto &sum : block.sums) wmma::fill_fragment(sum, 0);
    for (int first_key = key; key < end_key; key += tiling.keys) {
        block.start_tile<TYPE>(tile);
        if (key == first_key) block.load_queries(head);
        tile = block.find_tile<SPARSE>(key + tiling.keys, end_key);
        finish_rows(TYPE);
        __syncthreads();
        if (block.warp_col(1) < tiling.keys)
            block.score<MAX_SCORES>();
        else if (block.warp_col(0) < tiling.keys)
            block.score<1>();
        __syncthreads();
        block.soften(own_first - key, own_end - key);
        __syncthreads();
        block.add_values();
        __syncthreads();
    }
    block.store(head, span);
}

auto attend_kernel(cache_type type, bool sparse) {
    if (sparse) return type == CACHE_Q8 ? attend<CACHE_Q8, true> : attend<CACHE_F16, true>;
    return type == CACHE_Q8 ? attend<CACHE_Q8, false> : attend<CACHE_F16, false>;
}

/* As many rows as there are, and as the warps' sums and shared memory can hold. */
Tiling choose_tiling(const gpu_queue &queue, const gpu_attention &job) {
    int64_t value_tiles = ceil_div(HeadShape(job.heads).value, SIDE);
    int wanted = job.run_tokens * job.heads.heads / job.heads.kv_heads, rows = SIDE;
    while (rows < min64(wanted, 64) && 2 * value_tiles * rows / SIDE <= int64_t{WARPS} * MAX_SUMS &&
           make_tiling(job.heads, 2 * rows, CACHE_PAGE / 2).bytes <= queue.shared_bytes)
        rows *= 2;
    int keys = CACHE_PAGE;
    while (keys > SIDE && make_tiling(job.heads, rows, keys).bytes > queue.shared_bytes) keys /= 2;
    return make_tiling(job.heads, rows, keys);
}
} // namespace

void open_attend(gpu_queue *queue) {
    for (int variant = 0; variant < 4; variant++)
        gpu_note(queue, cudaFuncSetAttribute(attend_kernel(variant / 2 ? CACHE_Q8 : CACHE_F16, variant % 2),
                                             cudaFuncAttributeMaxDynamicSharedMemorySize, queue->shared_bytes));
}

void gpu_attend(gpu_queue *queue, const gpu_attention *job) {
    GPU_ENFORCE(gpu_attention_violation(job));
    const gpu_heads &h = job->heads;
    Tiling tiling = choose_tiling(*queue, *job);
    int64_t row_blocks = ceil_div(job->run_tokens * h.heads / h.kv_heads, tiling.rows);
    int64_t rows = int64_t{job->runs} * job->run_tokens * h.heads;
    int64_t resident = int64_t{queue->multiprocessors} * (2 * tiling.bytes < queue->shared_bytes ? 2 : 1);
    int64_t filling = resident / (row_blocks * h.kv_heads * job->runs);
    if (job->window) filling = min64(filling, ceil_div(job->window, tiling.keys) + 1);
    tiling.spans = static_cast<int>(max64(1, min64(min64(filling, MAX_SPANS), job->span_rows / rows)));
    launch(queue, attend_kernel(h.cache_type, job->lists.row_bytes),
           dim3(row_blocks, h.kv_heads * tiling.spans, job->runs), THREADS, tiling.bytes, *job, tiling);
    if (tiling.spans > 1) launch_merge(queue, *job, {tiling.spans, tiling.keys});
}
