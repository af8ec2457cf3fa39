/* MLA for a long run: heads' keys and values are expanded from the cached latents, and flash attention reads those.
 *
 * The scratch holds a group of the heads for a part of the keys, so its size does not depend on the context. */
#include "kernels/cuda/contracts.h"
#include "kernels/cuda/key_tile.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/spans.cuh"
#include "kernels/cuda/weights.cuh"

namespace {
constexpr int SIDE = 16, THREADS = 256, HEIGHT = THREADS / WARP * SIDE, KEYS = SIDE, STEP_COLS = 64;

/* One matrix for each head, on its way to FP16. */
struct HeadMatrices {
    gpu_target from;
    int64_t head_bytes;
    int cols;
    bool transposes;
    uint16_t *to;
    int64_t head_values;
};

struct DecodedRow {
    const HeadMatrices &job;
    int row, head;

    template <typename Unit>
    DEVICE_FUNCTION void run() const {
        const uint8_t *matrix = static_cast<const uint8_t *>(job.from.panels) + head * job.head_bytes;
        float scale = global_scale(job.from, matrix);
        uint16_t *to = job.to + head * job.head_values;
        for (int index = 0; index < job.cols / Unit::VALUES; index++) {
            Unit unit;
            unit.load(job.from.type, matrix + row / PANEL_HEIGHT * job.from.panel_bytes, index, row % PANEL_HEIGHT);
#pragma unroll
            for (int piece = 0; piece < Unit::VALUES / PIECE; piece++) {
                float v[PIECE];
                decode_piece(unit, piece, v);
                auto pair = [&](int i) { return two_halves(v[i] * scale, v[i + 1] * scale); };
                int col = piece_column<Unit>(index, piece);
                if (!job.transposes) as<uint4>(to + (row * job.cols + col)) = {pair(0), pair(2), pair(4), pair(6)};
#pragma unroll
                for (int i = 0; i < PIECE; i++)
                    if (job.transposes) to[(col + i) * job.from.rows + row] = pair(i & -2) >> i % 2 * 16;
            }
        }
    }
};

/* The grid is rows by heads. A thread takes a row. */
template <bool OWN>
__global__ void __launch_bounds__(HEIGHT, 2) decode_heads(const __grid_constant__ HeadMatrices job) {
    await_earlier_kernels();
    DecodedRow work = {job, static_cast<int>(blockIdx.x) * HEIGHT + thread_index(), static_cast<int>(blockIdx.y)};
    if (work.row < job.from.rows) with_unit<1, OWN>(job.from.type, work);
}

struct Expansion {
    gpu_heads latents;
    const uint16_t *weights; /* [heads][plain + values][latent_dim] */
    int plain, values;       /* the widths of a key before its RoPE part, and of a value */
    int first_key, end_key, keys_each;
    uint16_t *rows; /* see AttentionJob::expanded */
};

/* A warp's 16 rows of a head's weights, as mma_f16's B. They are in the order that leaves a lane four consecutive
 * outputs of each key. */
struct WarpWeights {
    uint32_t pairs[GPU_ENTRY_VALUES / 8][2];

    DEVICE_FUNCTION void load(const uint16_t *weights, int first_row, int rows, int cols) {
        int lane = thread_index() % WARP;
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
            int row = min(first_row + lane / 8 * 4 + 2 * tile + lane / 4 % 2, rows - 1);
            const uint16_t *own = weights + (row * cols + lane % 4 * 2);
#pragma unroll
            for (int col = 0; col < GPU_ENTRY_VALUES; col += 8)
                pairs[col / 8][tile] = col < cols ? as<const uint32_t>(own + col) : 0;
        }
    }

    /* Gives this lane's outputs for its two keys. Odd and even steps have sums of their own, which need not wait for
     * each other. */
    DEVICE_FUNCTION void multiply(const __half *latents, int cols, uint2 (&outputs)[2]) const {
        float sums[2][2][4] = {};
#pragma unroll
        for (int first = 0; first < GPU_ENTRY_VALUES; first += STEP_COLS) {
            if (first >= cols) break;
#pragma unroll
            for (int col = first; col < first + STEP_COLS; col += SIDE) {
                uint32_t a[4];
                load_matrices(a, latents + col);
                mma_f16(sums[col / SIDE % 2][0], a, pairs[col / 8][0], pairs[col / 8 + 1][0]);
                mma_f16(sums[col / SIDE % 2][1], a, pairs[col / 8][1], pairs[col / 8 + 1][1]);
            }
        }
        auto sum = [&](int tile, int i) { return within_half(sums[0][tile][i] + sums[1][tile][i]); };
#pragma unroll
        for (int r = 0; r < 2; r++)
            outputs[r] = {two_halves(sum(0, 2 * r), sum(0, 2 * r + 1)), two_halves(sum(1, 2 * r), sum(1, 2 * r + 1))};
    }
};

/* The grid is HEIGHT rows of the weights by heads by keys. The weights stay in registers while the latents pass. */
__global__ void __launch_bounds__(THREADS, 1)
    expand_latents(const __grid_constant__ Expansion job, const __grid_constant__ TileLayout layout) {
    const gpu_heads &h = job.latents;
    int first = job.first_key + static_cast<int>(blockIdx.z) * job.keys_each;
    int end = min(first + job.keys_each, job.end_key), outputs = job.plain + job.values, width = outputs + h.rope_dims;
    const int32_t *pages = token_pages(h, 0);
    auto tiles = key_tiles<THREADS, KEYS, MAX_KEY_VALUES>(layout, first, end,
                                                          [&](int key) { return cache_slot(h, pages, 0, key); });
    tiles.look_up(first);
    await_earlier_kernels();
    tiles.begin();

    int lane = thread_index() % WARP, row = static_cast<int>(blockIdx.x) * HEIGHT + thread_index() / WARP * SIDE;
    int output = row + lane % 4 * 4, col = output < job.plain ? output : output + h.rope_dims;
    WarpWeights weights;
    weights.load(job.weights + int64_t{blockIdx.y} * outputs * h.latent_dim, row, outputs, h.latent_dim);
    for (int key = first; key < end; key += KEYS) {
        const __half *tile = tiles.take(key);
        uint16_t *to = job.rows + (int64_t{blockIdx.y} * (job.end_key - job.first_key) + (key - job.first_key)) * width;
        /* Every head's key ends with the cached RoPE part. */
        int own = thread_index() / SIDE;
#pragma unroll 1
        for (int at = lane % SIDE * TILE_PIECE; blockIdx.x == 0 && key + own < end && at < h.rope_dims;
             at += SIDE * TILE_PIECE)
            as<uint4>(to + (own * width + job.plain + at)) =
                as<const uint4>(tile + (own * layout.key.pitch + h.latent_dim + at));
        if (row >= outputs) continue;
        uint2 results[2];
        weights.multiply(rows_first(tile, layout.key.pitch), h.latent_dim, results);
#pragma unroll
        for (int r = 0; r < 2; r++)
            if (output < outputs && key + lane / 4 + 8 * r < end)
                as<uint2>(to + ((lane / 4 + 8 * r) * width + col)) = results[r];
    }
}

void decode_weights(gpu_queue *queue, const gpu_expanded_attention &job) {
    const gpu_heads &h = job.attention.heads;
    int plain = h.key_dim - h.rope_dims;
    int64_t head_values = int64_t{plain + job.value_up.rows} * h.latent_dim;
    uint16_t *keys = job.scratch.weights, *values = keys + int64_t{plain} * h.latent_dim;
    const HeadMatrices both[] = {{job.key_absorb, job.key_absorb_bytes, plain, true, keys, head_values},
                                 {job.value_up, job.value_up_bytes, h.latent_dim, false, values, head_values}};
    for (const HeadMatrices &matrices : both)
        launch(queue, has_own_unit(matrices.from.type) ? decode_heads<true> : decode_heads<false>,
               dim3(ceil_div(matrices.from.rows, HEIGHT), h.heads), HEIGHT, 0, matrices);
}

void expand(gpu_queue *queue, const gpu_expanded_attention &job, int first_head, const AttentionJob &part) {
    /* Loading a block's weights takes about as long as so many keys. */
    constexpr int OVERHEAD_KEYS = 32;
    const gpu_heads &h = job.attention.heads;
    int plain = h.key_dim - h.rope_dims, outputs = plain + job.value_up.rows, width = HeadShape(h).key;
    int64_t row_blocks = ceil_div(outputs, HEIGHT), keys = part.end_key - part.first_key;
    int spans = quickest_spans(row_blocks * part.heads.heads, queue->multiprocessors, keys, OVERHEAD_KEYS, MAX_SPANS);
    int keys_each = static_cast<int>(round_up(ceil_div(keys, spans), KEYS));
    TileLayout layout(h.cache_type, KEYS, width, static_cast<int>(round_up(width, STEP_COLS)), 0, 0);
    launch(queue, expand_latents, dim3(row_blocks, part.heads.heads, ceil_div(keys, keys_each)), THREADS, layout.bytes,
           Expansion{h, job.scratch.weights + int64_t{first_head} * outputs * h.latent_dim, plain, job.value_up.rows,
                     part.first_key, part.end_key, keys_each, job.scratch.rows},
           layout);
}

/* Those heads, as multi-head attention. It lacks its keys. */
AttentionJob group_of_heads(const gpu_expanded_attention &job, int first_head, int heads) {
    AttentionJob group(job.attention);
    gpu_heads &h = group.heads;
    h.heads = h.kv_heads = heads;
    h.value_dim = job.value_up.rows;
    h.latent_dim = 0;
    h.compressed = false;
    h.cache_type = CACHE_F16;
    h.query += int64_t{first_head} * h.key_dim;
    group.out += int64_t{first_head} * h.value_dim;
    if (group.sinks) group.sinks += first_head;
    group.expanded = job.scratch.rows;
    group.log_sums = job.scratch.log_sums;
    return group;
}
} // namespace

void open_expand_latents(gpu_queue *queue) {
    gpu_note(queue,
             cudaFuncSetAttribute(expand_latents, cudaFuncAttributeMaxDynamicSharedMemorySize, queue->shared_bytes));
}

void gpu_attend_expanded(gpu_queue *queue, const gpu_expanded_attention *job) {
    /* Each group reads all latents again, and each part of the keys reads the queries and results again. */
    constexpr int64_t MIN_GROUP = 8;
    GPU_ENFORCE(gpu_expanded_attention_violation(job));
    const gpu_attention &whole = job->attention;
    int first = whole.window ? static_cast<int>(max64(0, job->position + 1 - whole.window)) & -CACHE_PAGE : 0;
    int end = job->position + whole.run_tokens, heads = whole.heads.heads;
    int64_t pages = job->scratch.row_values / (whole.heads.key_dim + job->value_up.rows) / CACHE_PAGE;
    int64_t max = max64(pages / ceil_div(end - first, CACHE_PAGE), min64(pages, MIN_GROUP));
    int group_heads = static_cast<int>(ceil_div(heads, ceil_div(heads, max)));
    int part_keys = static_cast<int>(pages / group_heads * CACHE_PAGE);
    decode_weights(queue, *job);
    for (int head = 0; head < heads; head += group_heads) {
        AttentionJob part = group_of_heads(*job, head, static_cast<int>(min64(group_heads, heads - head)));
        for (part.first_key = first; part.first_key < end; part.first_key += part_keys) {
            part.end_key = static_cast<int>(min64(part.first_key + part_keys, end));
            part.keys = part.end_key - part.first_key;
            expand(queue, *job, head, part);
            launch_attention(queue, part);
            part.resumes = true;
        }
    }
}
