/* GEMM: matmuls for many tokens, on the tensor cores: int8 for quantised weights, and FP16 for the others.
 *
 * A block takes 128 rows and a tile of 32 or 128 tokens through the columns, a stage at a time. The weights of the next
 * stages are on their way to the L2 cache, and while one block unpacks, the SM's other blocks multiply. A matmul with
 * too few blocks to occupy the GPU is split along K, and a second kernel adds its parts in a fixed order. */
#include "kernels/cuda/contracts.h"
#include "kernels/cuda/gemm_stage.cuh"
#include "kernels/cuda/matmul_grid.cuh"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {
/* Up to MAX_BAND tiles of tokens are neighbours in the grid, so that they read their weights from VRAM once. */
constexpr int MAX_BAND = 8, STAGES_AHEAD = 4, MAX_SPLITS = 16, MIN_SPLIT_COLS = 256;

/* The grid is a band's tiles * row blocks * bands, by heads, by splits. */
struct Schedule {
    int band, row_blocks, splits, split_cols;
    int stage_bytes[GPU_TARGETS]; /* of a panel */
};

/* A small tile waits for memory, so more blocks serve it better. Two scales and a codebook leave no room for three. */
constexpr int blocks_per_multiprocessor(int parts, int tokens) {
    return tokens == GPU_LARGE_TILE || parts == 2 ? 2 : 3;
}

/* What a block works on. It stays in shared memory, since registers are short. */
struct alignas(16) Work {
    const uint8_t *panels; /* these and the next two begin at the block's first row */
    const float *bias;
    float *out; /* of its first token */
    int64_t stride;
    int panel_bytes, stage_bytes, rows, tokens;
    weight_type type;
    float scale;

    /* Each warp does its own panel. */
    template <int DEPTH>
    DEVICE_FUNCTION void prefetch(int thread, unsigned col, int end_col) const {
        if (thread / WARP * PANEL_HEIGHT >= rows || static_cast<int>(col) + DEPTH > end_col) return;
#pragma unroll 1
        for (int at = thread % WARP * LINE_BYTES; at < stage_bytes; at += WARP * LINE_BYTES)
            prefetch_weights(panels + (thread / WARP * panel_bytes + col / DEPTH * stage_bytes + at));
    }
};

/* A codebook follows it. */
template <int PARTS, int OFFSETS, int TOKENS>
struct BlockShared {
    GemmShared<PARTS, OFFSETS, TOKENS> tile;
    Work work;
};

/* Fills the block's work and its tokens' rows of input. Returns false if it has no tile. With splits,
 * a target's `out` is [tokens][heads][splits][rows]. */
DEVICE_FUNCTION bool find_work(const gpu_matmul &matmul, const Schedule &schedule, int tile_tokens, Work &work,
                               int *input_row) {
    const int x = static_cast<int>(blockIdx.x), head = static_cast<int>(blockIdx.y),
              split = static_cast<int>(blockIdx.z);
    const int index = x / schedule.band / schedule.row_blocks * schedule.band + x % schedule.band;
    const TargetRows rows = find_target(matmul, x / schedule.band % schedule.row_blocks, GEMM_ROWS);
    const gpu_target &target = matmul.target[rows.target];
    gpu_tile tile = {0, index * tile_tokens, min(tile_tokens, matmul.tokens - index * tile_tokens)};
    const uint8_t *matrix = static_cast<const uint8_t *>(target.panels) + head * matmul.head_bytes;
    const float *bias = head ? nullptr : target.bias;
    if (matmul.choices.experts ? index >= matmul.groups.totals[1] : tile.rows <= 0) return false;
    if (matmul.choices.experts) {
        tile = matmul.groups.tiles[index];
        const void *const *weights = matmul.choices.experts[tile.expert].weights + matmul.first_matrix + rows.target;
        matrix = static_cast<const uint8_t *>(weights[0]);
        bias = static_cast<const float *>(weights[GPU_MATRICES]);
    }
    if (thread_index() < tile.rows) {
        const int own = tile.first_row + thread_index();
        const bool gathers = matmul.choices.experts && matmul.first_matrix != GPU_DOWN && !matmul.permuted;
        input_row[thread_index()] =
            gathers ? matmul.groups.token_of[own] : target.first_input + own * matmul.heads + head;
    }
    const int64_t offset =
        schedule.splits > 1 ? int64_t{head * schedule.splits + split} * target.rows : head * matmul.head_stride;
    if (thread_index() == 0)
        work = {matrix + rows.first / PANEL_HEIGHT * target.panel_bytes,
                bias ? bias + rows.first : nullptr,
                target.out + tile.first_row * target.stride + offset + rows.first,
                target.stride,
                static_cast<int>(target.panel_bytes),
                schedule.stage_bytes[rows.target],
                target.rows - rows.first,
                tile.rows,
                target.type,
                global_scale(target, matrix)};
    return true;
}

template <int PARTS, int OFFSETS, int TOKENS>
DEVICE_FUNCTION void store_sums(const gpu_matmul &matmul, BlockShared<PARTS, OFFSETS, TOKENS> &shared,
                                const WarpSums<PARTS, OFFSETS, TOKENS> &sums) {
    constexpr int AT_ONCE = GemmShared<PARTS, OFFSETS, TOKENS>::SUMMED_TOKENS;
    const Work work = shared.work;
    const int thread = gemm_thread(), row = thread % GEMM_ROWS;
    const float bias = work.bias && row < work.rows ? work.bias[row] : 0;
#pragma unroll
    for (int first = 0; first < TOKENS; first += AT_ONCE) {
        if (first >= work.tokens) return;
        if (first) __syncthreads();
        sums.share(shared.tile, first);
        __syncthreads();
        in_batches<4>(
            first + thread / GEMM_ROWS, row < work.rows ? min(work.tokens, first + AT_ONCE) : 0,
            GEMM_THREADS / GEMM_ROWS,
            [&](int t) {
                return make_float2(matmul.add ? work.out[t * work.stride + row] : 0,
                                   PARTS ? 1 : matmul.inputs.factors[shared.tile.input_row[t]]);
            },
            [&](int t, float2 loaded) {
                const float before = loaded.x, sum = shared.tile.sums[t - first][row] * (work.scale * loaded.y);
                work.out[t * work.stride + row] = before + matmul.scale * (sum + bias);
            });
    }
}

template <int PARTS, int OFFSETS, int TOKENS>
__global__ void __launch_bounds__(GEMM_THREADS, blocks_per_multiprocessor(PARTS, TOKENS))
    gemm(const __grid_constant__ gpu_matmul matmul, const __grid_constant__ Schedule schedule) {
    using OwnStage = Stage<PARTS, OFFSETS, TOKENS>;
    constexpr int DEPTH = OwnStage::DEPTH;
    auto &shared = as<BlockShared<PARTS, OFFSETS, TOKENS>>(dynamic_shared);
    const Work &work = shared.work;
    uint32_t *codebook = &as<uint32_t>(&shared + 1);
    await_earlier_kernels();
    if (!find_work(matmul, schedule, TOKENS, shared.work, shared.tile.input_row)) return;
    const int first_col = static_cast<int>(blockIdx.z) * schedule.split_cols;
    const int end_col = min(first_col + schedule.split_cols, matmul.cols);
    if (thread_index() == 0) shared.tile.bias = make_int4(BIAS_BITS, BIAS_BITS, BIAS_BITS, BIAS_BITS);
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < STAGES_AHEAD; i++) work.prefetch<DEPTH>(gemm_thread(), first_col + i * DEPTH, end_col);
    if (PARTS && !OFFSETS && layout_has_codebook(work.type)) {
        share_codebook(work.type, codebook);
        __syncthreads();
    }

    WarpSums<PARTS, OFFSETS, TOKENS> sums;
    for (int col = first_col; col < end_col; col += DEPTH) {
        const OwnStage stage = {shared.tile, col, matmul.cols};
        const int panel = stage.thread / WARP;
        stage.start_inputs(matmul.inputs, work.tokens);
        work.prefetch<DEPTH>(stage.thread, col + STAGES_AHEAD * DEPTH, end_col);
        if (panel * PANEL_HEIGHT < work.rows)
            stage.unpack_weights(work.type, work.panels + int64_t{panel} * work.panel_bytes, codebook);
        stage.await_inputs();
        __syncthreads();
        sums.add_stage(shared.tile, (min(DEPTH, end_col - col) + OwnStage::SLICE - 1) / OwnStage::SLICE, work.rows,
                       work.tokens);
        __syncthreads();
    }
    store_sums(matmul, shared, sums);
}

struct SplitSums {
    const float *of[GPU_TARGETS]; /* [tokens][heads][splits][rows] */
    int splits;
};

/* The grid is rows by heads by tokens. */
__global__ void __launch_bounds__(GEMM_ROWS, 4)
    add_splits(const __grid_constant__ gpu_matmul matmul, const __grid_constant__ SplitSums parts) {
    const TargetRows rows = find_target(matmul, static_cast<int>(blockIdx.x), GEMM_ROWS);
    const gpu_target &target = matmul.target[rows.target];
    const int row = rows.first + thread_index();
    const int64_t head = blockIdx.y, token = blockIdx.z;
    await_earlier_kernels();
    if (row >= target.rows) return;
    const float *own = parts.of[rows.target] + (token * matmul.heads + head) * parts.splits * target.rows + row;
    float *out = target.out + token * target.stride + head * matmul.head_stride + row;
    float before = matmul.add ? *out : 0, sum = target.bias && !head ? target.bias[row] : 0;
    in_batches<8>(
        0, parts.splits, 1, [&](int split) { return own[int64_t{split} * target.rows]; },
        [&](int /*split*/, float part) { sum += part; });
    *out = before + matmul.scale * sum;
}

struct Variant {
    void (*kernel)(gpu_matmul, Schedule);
    int parts, offsets, tokens, depth, shared_bytes; /* without the codebook */
};

template <int PARTS, int OFFSETS, int TOKENS>
constexpr Variant VARIANT = {gemm<PARTS, OFFSETS, TOKENS>,
                             PARTS,
                             OFFSETS,
                             TOKENS,
                             Stage<PARTS, OFFSETS, TOKENS>::DEPTH,
                             sizeof(BlockShared<PARTS, OFFSETS, TOKENS>)};

#define BOTH_TILES(parts, offsets) VARIANT<parts, offsets, GPU_SMALL_TILE>, VARIANT<parts, offsets, GPU_LARGE_TILE>
constexpr Variant VARIANTS[] = {BOTH_TILES(0, 0), BOTH_TILES(1, 0), BOTH_TILES(1, 1), BOTH_TILES(1, 2),
                                BOTH_TILES(2, 0)};

const Variant *variant_for(weight_type type, int tile_tokens) {
    const Variant *v = VARIANTS;
    while (v->parts != slice_parts(type) || v->offsets != slice_offsets(type) || v->tokens != tile_tokens) v++;
    return v;
}

/* As many as still let all blocks run at once. An expert is never split, so its bits do not depend on its round. */
int count_splits(const gpu_queue &queue, const gpu_matmul &matmul, const Variant &variant, int64_t blocks) {
    if (matmul.choices.experts) return 1;
    int64_t outputs = 0;
    for (int i = 0; i < matmul.targets; i++) outputs += int64_t{matmul.tokens} * matmul.heads * matmul.target[i].rows;
    const int64_t room = int64_t{queue.multiprocessors} * blocks_per_multiprocessor(variant.parts, variant.tokens);
    const int64_t max = min64(min64(MAX_SPLITS, matmul.cols / MIN_SPLIT_COLS), matmul.split_floats / outputs);
    return static_cast<int>(max64(min64(room / blocks, max), 1));
}

void launch_variant(gpu_queue *queue, const gpu_matmul &matmul, const Variant &variant) {
    const int64_t tiles = matmul.choices.experts ? matmul.max_tiles : ceil_div(matmul.tokens, variant.tokens);
    const int64_t bands = ceil_div(tiles, MAX_BAND), row_blocks = target_blocks(matmul, GEMM_ROWS);
    Schedule schedule = {};
    schedule.band = static_cast<int>(ceil_div(tiles, bands));
    schedule.row_blocks = static_cast<int>(row_blocks);
    const int wanted = count_splits(*queue, matmul, variant, tiles * row_blocks * matmul.heads);
    schedule.split_cols = static_cast<int>(round_up(ceil_div(matmul.cols, wanted), WIDE_VALUES));
    schedule.splits = static_cast<int>(ceil_div(matmul.cols, schedule.split_cols));

    gpu_matmul first = matmul;
    SplitSums parts = {{}, schedule.splits};
    float *unused = matmul.split_sums;
    int64_t codebook = 0;
    for (int i = 0; i < matmul.targets; i++) {
        gpu_target &target = first.target[i];
        schedule.stage_bytes[i] =
            static_cast<int>(layout_block_bytes(target.type) * variant.depth / max64(layout_values(target.type), 1));
        codebook = max64(codebook, codebook_words(target.type));
        if (schedule.splits == 1) continue;
        parts.of[i] = target.out = unused;
        target.stride = int64_t{matmul.heads} * schedule.splits * target.rows;
        target.bias = nullptr;
        first.add = false;
        first.scale = 1;
        unused += matmul.tokens * target.stride;
    }
    launch(queue, variant.kernel, dim3(schedule.band * row_blocks * bands, matmul.heads, schedule.splits), GEMM_THREADS,
           variant.shared_bytes + 4 * codebook, first, schedule);
    if (schedule.splits > 1)
        launch(queue, add_splits, dim3(row_blocks, matmul.heads, matmul.tokens), GEMM_ROWS, 0, matmul, parts);
}
} // namespace

void open_gemm(gpu_queue *queue) {
    for (const Variant &variant : VARIANTS)
        gpu_note(queue, cudaFuncSetAttribute(variant.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             variant.shared_bytes + 4 * MAX_CODEBOOK_WORDS));
}

void gpu_gemm(gpu_queue *queue, const gpu_matmul *matmul) {
    GPU_ENFORCE(gpu_matmul_violation(matmul));
    const int tile_tokens = matmul->choices.experts            ? gpu_expert_tile(&matmul->choices)
                            : matmul->tokens <= GPU_SMALL_TILE ? GPU_SMALL_TILE
                                                               : GPU_LARGE_TILE;
    for_each_variant(
        *matmul, [&](weight_type type) { return variant_for(type, tile_tokens); },
        [&](const gpu_matmul &part, const Variant *variant) { launch_variant(queue, part, *variant); });
}
