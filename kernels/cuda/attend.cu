/* Attention over the paged cache, on the tensor cores, for GQA, MLA's latent and lists of keys alike.
 *
 * The heads that share a KV head, over a run's tokens, are the rows of one product. A block takes 16 to 64 rows through
 * one span of the keys with an online softmax. Spans give a card enough blocks in decode, and are merged after. */
#include <mma.h>

#include "kernels/cuda/cache.cuh"

namespace wmma = nvcuda::wmma;

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
constexpr int WARPS = 8, THREADS = WARPS * WARP, SIDE = 16, MOST_SUMS = 8, MOST_SPANS = 128;

using Sums = wmma::fragment<wmma::accumulator, SIDE, SIDE, SIDE, float>;
using Left = wmma::fragment<wmma::matrix_a, SIDE, SIDE, SIDE, __half, wmma::row_major>;

/* A block's shape, and its shared memory: pitches in elements, and places in bytes. The queries are at 0. */
struct Tiling {
    int rows, keys, spans;
    int key_pitch, value_pitch, score_pitch, weight_pitch;
    int keys_at, values_at, scores_at, weights_at, factors_at, bytes;
};

Tiling make_tiling(const gpu_heads &heads, int rows, int keys) {
    HeadShape shape(heads);
    Tiling t = {};
    t.rows = rows;
    t.keys = keys;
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

struct Block {
    const gpu_attention &job;
    const Tiling &tiling;
    HeadShape shape;
    int group, kv_head, first_token, first_row, rows;
    /* The threads of one row of scores each keep the row's largest score and its own part of the sum. */
    float largest, total;
    Sums sums[MOST_SUMS];

    template <typename T>
    static DEVICE_FUNCTION T *shared(int at, int row, int pitch, int col) {
        return &as<T>(dynamic_shared + at) + (row * pitch + col);
    }

    /* Among all tokens' heads. */
    DEVICE_FUNCTION int64_t head_row(int row) const {
        row += first_row;
        return int64_t{first_token + row / group} * job.heads.heads + (kv_head * group + row % group);
    }

    DEVICE_FUNCTION int row_lanes() const {
        return THREADS / tiling.rows;
    }

    /* A warp has one tile of rows, and every few tiles of columns. */
    DEVICE_FUNCTION int warp_row() const {
        return thread_index() / WARP * SIDE & (tiling.rows - 1);
    }

    DEVICE_FUNCTION int warp_col(int i) const {
        return (thread_index() / WARP + i * WARPS) * SIDE / tiling.rows * SIDE;
    }

    DEVICE_FUNCTION void load_queries() const {
        const gpu_heads &h = job.heads;
        int row = thread_index() / row_lanes();
        int64_t own = head_row(row);
#pragma unroll 4
        for (int col = thread_index() % row_lanes() * 4; col < tiling.key_pitch - 8; col += row_lanes() * 4) {
            float4 v = make_float4(0, 0, 0, 0);
            if (row < rows && col < h.latent_dim)
                v = as<const float4>(job.out + own * h.latent_dim + col);
            else if (row < rows && col < shape.key)
                v = as<const float4>(head_query(h, own) + (h.key_dim - shape.key + col));
            v = v * job.scale;
            as<uint2>(shared<__half>(0, row, tiling.key_pitch, col)) = make_uint2(
                two_halves(within_half(v.x), within_half(v.y)), two_halves(within_half(v.z), within_half(v.w)));
        }
    }

    static DEVICE_FUNCTION uint4 widen_piece(const uint8_t *row, int width, int col) {
        uint2 levels = as<const uint2>(row + col);
        float scale =
            __uint_as_float(static_cast<uint32_t>((&as<const uint16_t>(row + width))[col / CACHE_GROUP]) << 16);
        auto value = [&](uint32_t word, int byte) {
            return within_half(scale * (byte_value(word ^ 0x80808080, byte) - 128));
        };
        auto pair = [&](uint32_t word, int byte) { return two_halves(value(word, byte), value(word, byte + 1)); };
        return make_uint4(pair(levels.x, 0), pair(levels.x, 2), pair(levels.y, 0), pair(levels.y, 2));
    }

    /* The row of a tile of keys that this thread helps to load. */
    DEVICE_FUNCTION int key_row() const {
        return thread_index() / (THREADS / tiling.keys);
    }

    DEVICE_FUNCTION const uint8_t *listed(int key) const {
        const gpu_step &step = job.heads.step;
        listing_token token = {step.position[first_token], step.pages + step.first_page[first_token],
                               step.window_pages + step.first_page[first_token],
                               job.selected + int64_t{first_token} * job.lists.top_k};
        return listed_key(&job.lists, &token, key);
    }

    /* `from` is this thread's row. Those past `count` become zeros. */
    template <cache_type TYPE>
    DEVICE_FUNCTION void load_rows(const uint8_t *from, int width, int count, int at, int pitch) const {
        constexpr int AT_ONCE = 4;
        int lanes = THREADS / tiling.keys, row = key_row();
        for (int first = thread_index() % lanes * 8; first < pitch - 8; first += AT_ONCE * lanes * 8) {
            uint4 pieces[AT_ONCE] = {};
#pragma unroll
            for (int i = 0, col = first; i < AT_ONCE; i++, col += lanes * 8)
                if (row < count && col < width)
                    pieces[i] =
                        TYPE == CACHE_F16 ? as<const uint4>(from + int64_t{2} * col) : widen_piece(from, width, col);
#pragma unroll
            for (int i = 0, col = first; i < AT_ONCE; i++, col += lanes * 8)
                if (col < pitch - 8) as<uint4>(shared<__half>(at, row, pitch, col)) = pieces[i];
        }
    }

    DEVICE_FUNCTION void score() const {
        for (int i = 0; warp_col(i) < tiling.keys; i++) {
            Sums scores;
            wmma::fill_fragment(scores, 0);
#pragma unroll 4
            for (int k = 0; k < shape.key; k += SIDE) {
                Left queries;
                wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, wmma::col_major> keys;
                wmma::load_matrix_sync(queries, shared<__half>(0, warp_row(), tiling.key_pitch, k), tiling.key_pitch);
                wmma::load_matrix_sync(keys, shared<__half>(tiling.keys_at, warp_col(i), tiling.key_pitch, k),
                                       tiling.key_pitch);
                wmma::mma_sync(scores, queries, keys, scores);
            }
            wmma::store_matrix_sync(shared<float>(tiling.scores_at, warp_row(), tiling.score_pitch, warp_col(i)),
                                    scores, tiling.score_pitch, wmma::mem_row_major);
        }
    }

    /* A fragment does not tell which rows its elements are in, so each row's factor is laid out as one too. */
    DEVICE_FUNCTION void set_factor(float factor) const {
        for (int col = thread_index() % row_lanes(); col < SIDE; col += row_lanes())
            *shared<float>(tiling.factors_at, thread_index() / row_lanes(), SIDE, col) = factor;
    }

    DEVICE_FUNCTION void apply_factors() {
        Sums factors;
        wmma::load_matrix_sync(factors, shared<float>(tiling.factors_at, warp_row(), SIDE, 0), SIDE,
                               wmma::mem_row_major);
#pragma unroll
        for (auto &sum : sums)
#pragma unroll
            for (int e = 0; e < Sums::num_elements; e++) sum.x[e] *= factors.x[e];
    }

    /* This thread's row sees the tile's keys from `hidden` up to `seen`. */
    DEVICE_FUNCTION void soften(int hidden, int seen) {
        int lanes = row_lanes(), row = thread_index() / lanes, first = thread_index() % lanes;
        const float *scores = shared<float>(tiling.scores_at, row, tiling.score_pitch, 0);
        float peak = largest;
        for (int k = first; k < min(seen, tiling.keys); k += lanes) peak = k < hidden ? peak : max(peak, scores[k]);
        peak = over_lanes(peak, lanes, Maximum());
        float factor = peak == largest ? 1 : __expf(largest - peak);
        largest = peak;
        total *= factor;
        for (int k = first; k < tiling.keys; k += lanes) {
            __half weight = __float2half_rn(k >= hidden && k < seen ? __expf(scores[k] - peak) : 0);
            *shared<__half>(tiling.weights_at, row, tiling.weight_pitch, k) = weight;
            total += __half2float(weight);
        }
        set_factor(factor);
    }

    DEVICE_FUNCTION void add_values() {
        apply_factors();
        for (int k = 0; k < tiling.keys; k += SIDE) {
            Left weights;
            wmma::load_matrix_sync(weights, shared<__half>(tiling.weights_at, warp_row(), tiling.weight_pitch, k),
                                   tiling.weight_pitch);
#pragma unroll
            for (int i = 0; i < MOST_SUMS; i++) {
                if (warp_col(i) >= shape.value) break;
                wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, wmma::row_major> values;
                wmma::load_matrix_sync(values, shared<__half>(tiling.values_at, k, tiling.value_pitch, warp_col(i)),
                                       tiling.value_pitch);
                wmma::mma_sync(sums[i], weights, values, sums[i]);
            }
        }
    }

    DEVICE_FUNCTION void store(int span) {
        total = over_lanes(total, row_lanes(), Sum());
        set_factor(total == 0 ? 0 : 1 / total);
        if (tiling.spans > 1 && thread_index() % row_lanes() == 0 && thread_index() / row_lanes() < rows)
            job.span_log_sums[head_row(thread_index() / row_lanes()) * tiling.spans + span] = largest + logf(total);
        __syncthreads();
        apply_factors();
        int lane = thread_index() % WARP, row = warp_row() + lane / 2, col = lane % 2 * 8;
        float *square = shared<float>(0, thread_index() / WARP, SIDE * SIDE, 0),
              *own = square + (lane / 2 * SIDE + col);
        float *out =
            (tiling.spans > 1 ? job.span_outputs : job.out) + (head_row(row) * tiling.spans + span) * shape.value + col;
#pragma unroll
        for (int i = 0; i < MOST_SUMS; i++) {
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

/* A token stands at the end of its list. */
DEVICE_FUNCTION int position_of(const gpu_attention &job, int64_t token) {
    int position = job.heads.step.position[token];
    return job.lists.row_bytes ? list_length(&job.lists, position) - 1 : position;
}

DEVICE_FUNCTION int first_seen(const gpu_attention &job, int position) {
    return job.window ? max(0, position + 1 - job.window) : 0;
}

/* The keys that a run sees, from the start of a tile. Each span but the last has `length` of them. */
struct Spans {
    int first, end, length;

    DEVICE_FUNCTION Spans(const gpu_attention &job, const Tiling &tiling, int position)
        : first(first_seen(job, position) & -tiling.keys), end(position + job.run_tokens),
          length(((end - first + tiling.spans - 1) / tiling.spans + tiling.keys - 1) & -tiling.keys) {
    }
};

/* The grid is rows by (KV heads by spans) by runs. The last rows see the most keys, and go first. */
template <cache_type TYPE>
__global__ void __launch_bounds__(THREADS, 2)
    attend(const __grid_constant__ gpu_attention job, const __grid_constant__ Tiling tiling) {
    await_earlier_kernels();
    const gpu_heads &h = job.heads;
    int group = h.heads / h.kv_heads, first_row = static_cast<int>(gridDim.x - 1 - blockIdx.x) * tiling.rows;
    int first_token = static_cast<int>(blockIdx.z) * job.run_tokens, span = static_cast<int>(blockIdx.y) % tiling.spans;
    int rows = min(tiling.rows, job.run_tokens * group - first_row), position = position_of(job, first_token);
    Spans spans(job, tiling, position);
    int first_key = spans.first + span * spans.length;
    if (first_key >= spans.end) return;
    int end_key = min(first_key + spans.length, position + (first_row + rows - 1) / group + 1);
    first_key = max(first_key, first_seen(job, position + first_row / group) & -tiling.keys);

    Block block = {job,         tiling,    HeadShape(h), group,     static_cast<int>(blockIdx.y) / tiling.spans,
                   first_token, first_row, rows,         -INFINITY, 0,
                   {}};
    int own_row = thread_index() / block.row_lanes(), own_position = position + (first_row + own_row) / group;
    int own_first = first_seen(job, own_position), own_end = min(end_key, own_position + 1);
    if (job.sinks && span == 0) {
        block.largest = job.sinks[block.head_row(own_row) % h.heads];
        block.total = thread_index() % block.row_lanes() == 0 ? 1 : 0;
    }
#pragma unroll
    for (auto &sum : block.sums) wmma::fill_fragment(sum, 0);
    if (first_key < end_key) block.load_queries();
    for (int key = first_key; key < end_key; key += tiling.keys) {
        int own_key = min(key + block.key_row(), end_key - 1);
        CacheSlot slot = job.lists.row_bytes ? CacheSlot{} : cache_slot(h, first_token, block.kv_head, own_key);
        block.load_rows<TYPE>(job.lists.row_bytes ? block.listed(own_key) : slot.key, block.shape.key, end_key - key,
                              tiling.keys_at, tiling.key_pitch);
        if (block.shape.has_values())
            block.load_rows<TYPE>(slot.value, block.shape.value, end_key - key, tiling.values_at, tiling.value_pitch);
        __syncthreads();
        block.score();
        __syncthreads();
        block.soften(own_first - key, own_end - key);
        __syncthreads();
        block.add_values();
        __syncthreads();
    }
    block.store(span);
}

/* A block is one head of one token. */
__global__ void merge_spans(const __grid_constant__ gpu_attention job, const __grid_constant__ Tiling tiling) {
    __shared__ float weights[MOST_SPANS], warp_peaks[WARP], warp_sums[WARP];
    await_earlier_kernels();
    int64_t row = blockIdx.x, width = HeadShape(job.heads).value;
    Spans keys(job, tiling, position_of(job, row / job.heads.heads / job.run_tokens * job.run_tokens));
    int spans = (keys.end - keys.first - 1) / keys.length + 1;
    float log_sum = thread_index() < spans ? job.span_log_sums[row * tiling.spans + thread_index()] : -INFINITY;
    float weight = weights[thread_index()] = __expf(log_sum - over_block(log_sum, warp_peaks, -INFINITY, Maximum()));
    float total = over_block(weight, warp_sums, 0.0F, Sum());
    int64_t col = int64_t{blockIdx.y} * MOST_SPANS + thread_index();
    if (col >= width) return;
    float sum = 0;
#pragma unroll 16
    for (int span = 0; span < spans; span++)
        sum += job.span_outputs[(row * tiling.spans + span) * width + col] * weights[span];
    job.out[row * width + col] = sum / total;
}

/* As many rows as there are, and as the warps' sums and shared memory can hold. */
Tiling choose_tiling(const gpu_queue &queue, const gpu_attention &job) {
    int64_t value_tiles = ceil_div(HeadShape(job.heads).value, SIDE);
    int wanted = job.run_tokens * job.heads.heads / job.heads.kv_heads, rows = SIDE;
    while (rows < min64(wanted, 64) && 2 * value_tiles * rows / SIDE <= int64_t{WARPS} * MOST_SUMS &&
           make_tiling(job.heads, 2 * rows, CACHE_PAGE / 2).bytes <= queue.shared_bytes)
        rows *= 2;
    Tiling whole_page = make_tiling(job.heads, rows, CACHE_PAGE);
    return whole_page.bytes <= queue.shared_bytes ? whole_page : make_tiling(job.heads, rows, CACHE_PAGE / 2);
}
} // namespace

void open_attend(gpu_queue *queue) {
    for (int bytes = 0; bytes < 2; bytes++)
        gpu_note(queue, cudaFuncSetAttribute(bytes ? attend<CACHE_Q8> : attend<CACHE_F16>,
                                             cudaFuncAttributeMaxDynamicSharedMemorySize, queue->shared_bytes));
}

void gpu_attend(gpu_queue *queue, const gpu_attention *job) {
    const gpu_heads &h = job->heads;
    Tiling tiling = choose_tiling(*queue, *job);
    int64_t row_blocks = ceil_div(job->run_tokens * h.heads / h.kv_heads, tiling.rows);
    int64_t rows = int64_t{job->runs} * job->run_tokens * h.heads;
    int64_t resident = int64_t{queue->multiprocessors} * (2 * tiling.bytes < queue->shared_bytes ? 2 : 1);
    int64_t filling = resident / (row_blocks * h.kv_heads * job->runs);
    if (job->window) filling = min64(filling, ceil_div(job->window, tiling.keys) + 1);
    tiling.spans = static_cast<int>(max64(1, min64(min64(filling, MOST_SPANS), job->span_rows / rows)));
    launch(queue, h.cache_type == CACHE_Q8 ? attend<CACHE_Q8> : attend<CACHE_F16>,
           dim3(row_blocks, h.kv_heads * tiling.spans, job->runs), THREADS, tiling.bytes, *job, tiling);
    if (tiling.spans > 1)
        launch(queue, merge_spans, dim3(rows, ceil_div(HeadShape(h).value, MOST_SPANS)), MOST_SPANS, 0, *job, tiling);
}
