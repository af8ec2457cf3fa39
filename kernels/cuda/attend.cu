/* Flash attention over the paged KV cache, on the tensor cores, for GQA, MLA and sparse attention alike.
 *
 * The heads that share a KV head, over a run's tokens, are the rows of one matmul. A block takes 16 to 64 rows through
 * one span of the keys with an online softmax. A warp keeps the queries, scores and sums of 16 rows in registers.
 *
 * Where heads are too wide for that, or rows too few to occupy a block, SPLIT warps share 16 rows. Each has a part of
 * the keys' columns and of the values', and they add up their scores through shared memory. */
#include <float.h>

#include <initializer_list>

#include "kernels/cuda/contracts.h"
#include "kernels/cuda/key_tile.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/spans.cuh"

namespace {
constexpr int SIDE = 16;

/* A row is one head of one token. A lane has parts of two: lane / 4 of its warp's, and the eighth after that. */
struct OwnRow {
    int token, head; /* rows past the last repeat it, and are not stored */
    bool real;
};

/* A block's rows. The grid is (KV heads by spans) by rows by runs. The last rows see the most keys, and go first. Of
 * ragged runs, some blocks have no rows. */
struct BlockRows {
    Run run;
    int group, kv_head, span, first, count;

    DEVICE_FUNCTION BlockRows(const AttentionJob &job, int spans, int height)
        : run(job.sequences.at(static_cast<int>(blockIdx.z))), group(job.heads.heads / job.heads.kv_heads),
          kv_head(static_cast<int>(blockIdx.x) / spans), span(static_cast<int>(blockIdx.x) % spans),
          first(static_cast<int>(gridDim.y - 1 - blockIdx.y) * height), count(min(height, run.tokens * group - first)) {
    }

    /* Within the run. */
    DEVICE_FUNCTION int token_of(int row) const {
        return (first + min(row, count - 1)) / group;
    }

    DEVICE_FUNCTION OwnRow at(int row) const {
        return {run.first + token_of(row), kv_head * group + (first + min(row, count - 1)) % group, row < count};
    }
};

/* Finds the rows of a block's keys. */
struct KeySource {
    const AttentionJob &job;
    int kv_head, token;
    const int32_t *pages;

    DEVICE_FUNCTION key_list_token list_token() const {
        const gpu_step &step = job.heads.step;
        return {step.position[token], pages, step.window_pages + (pages - step.pages),
                job.selected + list_selection_at(&job.lists, token, job.heads.kv_heads, kv_head)};
    }

    DEVICE_FUNCTION CacheSlot operator()(int key) const {
        const gpu_heads &h = job.heads;
        if (job.expanded) {
            int64_t row = int64_t{kv_head} * (job.end_key - job.first_key) + (key - job.first_key);
            auto *start = const_cast<uint16_t *>(job.expanded) + row * (h.key_dim + h.value_dim);
            return {&as<uint8_t>(start), &as<uint8_t>(start + h.key_dim)};
        }
        if (job.lists.row_bytes) {
            key_list_token own = list_token();
            if (!job.lists.block)
                return {const_cast<uint8_t *>(key_list_row(&job.lists, &own, key, &h.step.page_map)), nullptr};
            key = list_position(&job.lists, &own, key);
        }
        return cache_slot(h, pages, kv_head, key);
    }
};

/* A warp's 16 rows, over KEY_COLS columns of the keys and VALUE_COLS of the values, for tiles of KEYS keys. */
template <int KEY_COLS, int VALUE_COLS, int KEYS>
struct WarpRows {
    uint32_t queries[KEY_COLS / SIDE][4];
    float scores[KEYS / 8][4], sums[VALUE_COLS / 8][4];
    float largest[2], total[2];   /* a row's largest score, and this lane's part of its sum of exponentials */
    int first_key[2], end_key[2]; /* that a row sees */

    /* Of each 8, this lane has this column and the next. */
    static DEVICE_FUNCTION int own_col() {
        return thread_index() % 4 * 2;
    }

    DEVICE_FUNCTION void load_query(const AttentionJob &job, int r, OwnRow row, int first_col) {
        const gpu_heads &h = job.heads;
        int width = HeadShape(h).key;
        int64_t head = int64_t{row.token} * job.all_heads + row.head;
        const float *latent = job.out + head * h.latent_dim, *rest = head_query(h, head) + (h.key_dim - width);
#pragma unroll
        for (int i = 0; i < KEY_COLS / 8; i++) {
            int col = first_col + 8 * i + own_col();
            float2 v = as<const float2>((col < h.latent_dim ? latent : rest) + min(col, width - 2));
            uint32_t pair = two_halves(within_half(v.x * job.scale), within_half(v.y * job.scale));
            queries[i / 2][i % 2 * 2 + r] = col < width ? pair : 0;
        }
    }

    /* The first span also has a row's sink, or its result for earlier keys. Either weighs as one more key. */
    DEVICE_FUNCTION void start_sums(const AttentionJob &job, int r, OwnRow row, int first_col, bool first_span) {
        bool resumes = first_span && job.resumes, sinks = first_span && job.sinks;
        float score = resumes ? job.log_sums[row.token * job.heads.heads + row.head]
                      : sinks ? job.sinks[row.head]
                              : -FLT_MAX;
        largest[r] = score < -FLT_MAX ? -FLT_MAX : score; /* NaN stays NaN */
        total[r] = (resumes || sinks) && own_col() == 0 ? 1 : 0;
        int width = job.heads.value_dim;
        const float *out = job.out + (int64_t{row.token} * job.all_heads + row.head) * width + first_col + own_col();
#pragma unroll
        for (auto &tile : sums) tile[2 * r] = tile[2 * r + 1] = 0;
        if (!resumes) return;
#pragma unroll
        for (int i = 0; i < VALUE_COLS / 8; i++) {
            float2 v = first_col + 8 * i < width ? as<const float2>(out + int64_t{8} * i) : float2{};
            sums[i][2 * r] = v.x, sums[i][2 * r + 1] = v.y;
        }
    }

    DEVICE_FUNCTION void score(const __half *keys, int pitch) {
#pragma unroll
        for (auto &tile : scores) tile[0] = tile[1] = tile[2] = tile[3] = 0;
#pragma unroll
        for (int step = 0; step < KEY_COLS / SIDE; step++)
#pragma unroll
            for (int k = 0; k < KEYS; k += SIDE) {
                uint32_t b[4];
                load_matrices(b, columns_first(keys, pitch) + (k * pitch + step * SIDE));
                mma_f16(scores[k / 8], queries[step], b[0], b[1]);
                mma_f16(scores[k / 8 + 1], queries[step], b[2], b[3]);
            }
    }

    /* `parts` is [warps][KEYS / 8][WARP]. */
    DEVICE_FUNCTION void give_scores(float4 (*parts)[WARP], int warp) const {
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++)
            parts[warp * (KEYS / 8) + i][thread_index() % WARP] =
                make_float4(scores[i][0], scores[i][1], scores[i][2], scores[i][3]);
    }

    /* All of a row's warps add in one order, and so get the same bits. */
    template <int SPLIT>
    DEVICE_FUNCTION void add_up_scores(const float4 (*parts)[WARP], int first_warp) {
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) {
            auto of_part = [&](int part) { return parts[(first_warp + part) * (KEYS / 8) + i][thread_index() % WARP]; };
            float4 sum = of_part(0);
#pragma unroll
            for (int part = 1; part < SPLIT; part++) sum = sum + of_part(part);
            scores[i][0] = sum.x, scores[i][1] = sum.y, scores[i][2] = sum.z, scores[i][3] = sum.w;
        }
    }

    /* Turns a row's scores for the keys from `key` on into weights, and rescales its sums to match. */
    DEVICE_FUNCTION void softmax(int r, int key) {
        auto score_at = [&](int i) -> float & { return scores[i / 2][2 * r + i % 2]; };
        int first = first_key[r] - key - own_col(), end = end_key[r] - key - own_col();
        float peak = largest[r];
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            int place = i / 2 * 8 + i % 2;
            score_at(i) = place >= first && place < end ? score_at(i) : -INFINITY;
            peak = max(peak, score_at(i));
        }
        peak = over_lanes(peak, 4, Maximum());
        float factor = __expf(largest[r] - peak);
        largest[r] = peak;
        total[r] *= factor;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) total[r] += score_at(i) = __expf(score_at(i) - peak);
#pragma unroll
        for (auto &tile : sums) tile[2 * r] *= factor, tile[2 * r + 1] *= factor;
    }

    /* Two tiles of mma_f16's sums have the layout of one A. */
    DEVICE_FUNCTION void add_values(const __half *values, int pitch) {
#pragma unroll
        for (int k = 0; k < KEYS; k += SIDE) {
            const float(&left)[4] = scores[k / 8], (&right)[4] = scores[k / 8 + 1];
            uint32_t weights[4] = {two_halves(left[0], left[1]), two_halves(left[2], left[3]),
                                   two_halves(right[0], right[1]), two_halves(right[2], right[3])};
#pragma unroll
            for (int col = 0; col < VALUE_COLS; col += SIDE) {
                uint32_t b[4];
                load_matrices_transposed(b, rows_first(values, pitch) + (k * pitch + col));
                mma_f16(sums[col / 8], weights, b[0], b[1]);
                mma_f16(sums[col / 8 + 1], weights, b[2], b[3]);
            }
        }
    }

    DEVICE_FUNCTION void store(const AttentionJob &job, int r, OwnRow row, int first_col, int spans, int span) const {
        float sum = over_lanes(total[r], 4, Sum()), factor = sum == 0 ? 0 : __fdividef(1, sum);
        if (!row.real) return;
        int width = HeadShape(job.heads).value;
        int64_t index = (int64_t{row.token} * job.heads.heads + row.head) * spans + span;
        float *log_sums = spans > 1 ? job.span_log_sums : job.log_sums;
        if (log_sums && first_col + own_col() == 0) log_sums[index] = largest[r] + __logf(sum);
        float *out = spans > 1 ? job.span_outputs + index * width
                               : job.out + (int64_t{row.token} * job.all_heads + row.head) * width;
#pragma unroll
        for (int i = 0; i < VALUE_COLS / 8; i++)
            if (first_col + 8 * i < width)
                as<float2>(out + (first_col + 8 * i + own_col())) =
                    make_float2(sums[i][2 * r] * factor, sums[i][2 * r + 1] * factor);
    }
};

/* For keys of up to KEY and values of up to VALUE columns, on ROWS rows. BLOCKS fit on an SM with 100 KiB. */
template <int KEY, int VALUE, int ROWS, int SPLIT, int KEYS, int BLOCKS>
__global__ void __launch_bounds__(ROWS / SIDE * SPLIT * WARP, BLOCKS)
    attend(const __grid_constant__ AttentionJob job, const __grid_constant__ TileLayout layout, int spans) {
    BlockRows rows(job, spans, ROWS);
    int position = position_of(job, rows.run.first);
    Spans all(job, {spans, KEYS}, position, rows.run.tokens);
    int first = all.first + rows.span * all.length;
    if (first >= all.end || rows.count <= 0) return await_earlier_kernels();
    /* Tiles that are masked for all of the block's rows are left out. */
    int end = min(min(first + all.length, all.end), position + rows.token_of(ROWS) + 1);
    first = max(first, first_seen(job, position + rows.token_of(0)) & -KEYS);

    /* The previous kernel may still be writing the indexer's selection. */
    KeySource source = {job, rows.kv_head, rows.run.first, token_pages(job.heads, rows.run.first)};
    if (job.lists.row_bytes) {
        await_earlier_kernels();
        key_list_token token = source.list_token();
        end = min(end, list_length(&job.lists, &token));
    }
    auto tiles = key_tiles<ROWS / SIDE * SPLIT * WARP, KEYS, KEY>(layout, first, end, source);
    tiles.look_up(first);
    if (!job.lists.row_bytes) await_earlier_kernels();
    tiles.begin();

    int warp = thread_index() / WARP, part = warp % SPLIT, row = warp / SPLIT * SIDE + thread_index() % WARP / 4;
    int key_col = part * (KEY / SPLIT), value_col = part * (VALUE / SPLIT);
    bool has_rows = warp / SPLIT * SIDE < rows.count;
    WarpRows<KEY / SPLIT, VALUE / SPLIT, KEYS> own;
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int own_position = position + rows.token_of(row + 8 * r);
        own.first_key[r] = first_seen(job, own_position), own.end_key[r] = min(end, own_position + 1);
        own.load_query(job, r, rows.at(row + 8 * r), key_col);
        own.start_sums(job, r, rows.at(row + 8 * r), value_col, rows.span == 0);
    }
    float4(*parts)[WARP] = &as<float4[WARP]>(dynamic_shared + layout.bytes);
    for (int key = first; key < end; key += KEYS) {
        const __half *tile = tiles.take(key);
        if (has_rows) own.score(tile + key_col, KEY + TILE_PIECE);
        if constexpr (SPLIT > 1) {
            if (has_rows) own.give_scores(parts, warp);
            __syncthreads();
            if (has_rows) own.template add_up_scores<SPLIT>(parts, warp - part);
        }
        if (!has_rows) continue;
        own.softmax(0, key);
        own.softmax(1, key);
        own.add_values(tile + (layout.value.at + value_col), layout.value.pitch);
    }
    /* A row's other warps have read its query and its earlier result, which these replace. */
    if (SPLIT > 1) __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; r++) own.store(job, r, rows.at(row + 8 * r), value_col, spans, rows.span);
}

struct AttentionKernel {
    void (*function)(AttentionJob, TileLayout, int);
    int key, value, rows, split, keys, blocks;

    int threads() const {
        return rows / SIDE * split * WARP;
    }

    int shared_bytes(const TileLayout &layout) const {
        return layout.bytes + (split > 1 ? split * rows * keys * 4 : 0);
    }
};

template <int KEY, int VALUE, int ROWS, int SPLIT, int KEYS, int BLOCKS>
constexpr AttentionKernel kernel_of() {
    return {attend<KEY, VALUE, ROWS, SPLIT, KEYS, BLOCKS>, KEY, VALUE, ROWS, SPLIT, KEYS, BLOCKS};
}

/* A job takes the first that fits it. Those of 16 rows are only for jobs whose runs have no more, on average. */
constexpr AttentionKernel KERNELS[] = {
    kernel_of<128, 128, 16, 4, 32, 2>(),            /* decode, and sparse GQA */
    kernel_of<256, 256, 16, 4, 32, 1>(),            /* likewise */
    kernel_of<64, 64, 64, 1, 32, 3>(),              /* gpt-oss */
    kernel_of<128, 128, 64, 1, 32, 2>(),            /* Qwen3, GLM-4 */
    kernel_of<192, 128, 64, 1, 32, 2>(),            /* expanded MLA */
    kernel_of<256, 256, 64, 2, 32, 1>(),            /* Qwen3.5 */
    kernel_of<576, 512, 32, 4, 32, 1>(),            /* absorbed MLA, and compressed attention */
    kernel_of<512, 512, 32, 4, 16, 1>(),            /* Gemma 4, and wide heads in 64 KiB */
    kernel_of<MAX_KEY_VALUES, 512, 32, 4, 16, 1>(), /* MLA with more RoPE, or in 64 KiB */
};

struct AttentionLaunch {
    const AttentionKernel *kernel;
    TileLayout layout;
};

AttentionLaunch choose_kernel(const gpu_queue &queue, const AttentionJob &job) {
    HeadShape shape(job.heads);
    const gpu_ragged_runs &all = job.sequences.all;
    int64_t rows = ceil_div(int64_t{all.tokens} * (job.heads.heads / job.heads.kv_heads), all.runs);
    for (bool one_buffer : {false, true})
        for (const AttentionKernel &kernel : KERNELS) {
            if (shape.key > kernel.key || shape.value > kernel.value || (kernel.rows == SIDE && rows > SIDE)) continue;
            TileLayout layout(job.heads.cache_type, kernel.keys, shape.key, kernel.key, shape.stored - shape.key,
                              kernel.value);
            if (one_buffer) layout.drop_second_buffer();
            layout.prefetches = all.tokens <= all.runs * GPU_FEW_TOKENS;
            if (kernel.shared_bytes(layout) <= queue.shared_bytes) return {&kernel, layout};
        }
    return {nullptr, TileLayout(CACHE_F16, 0, 0, 0, 0, 0)};
}

/* In decode, as many as fill the GPU once. A long run's blocks take turns, so it gets the number that ends soonest. */
int choose_spans(const AttentionJob &job, int tile_keys, int64_t blocks, int64_t resident) {
    /* A block's queries and results cost about as much as so many keys. */
    constexpr int64_t OVERHEAD_KEYS = 256;
    int64_t max = min64(MAX_SPANS, job.span_rows / (int64_t{job.sequences.all.tokens} * job.heads.heads));
    if (job.window) max = min64(max, ceil_div(job.window, tile_keys) + 1);
    if (job.keys) return quickest_spans(blocks, resident, job.keys, OVERHEAD_KEYS, max);
    return static_cast<int>(max64(1, min64(max, resident / blocks)));
}
} // namespace

void open_attend(gpu_queue *queue) {
    for (const AttentionKernel &kernel : KERNELS)
        gpu_note(queue, cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             queue->shared_bytes));
    open_expand_latents(queue);
}

void launch_attention(gpu_queue *queue, const AttentionJob &job) {
    const gpu_heads &h = job.heads;
    auto [kernel, layout] = choose_kernel(*queue, job);
    if (!gpu_note(queue, kernel ? cudaSuccess : cudaErrorInvalidValue) || !kernel) return;
    int bytes = kernel->shared_bytes(layout);
    int64_t group = h.heads / h.kv_heads, runs = job.sequences.all.runs;
    int64_t row_blocks = ceil_div(job.sequences.longest * group, kernel->rows);
    int64_t with_rows = min64(row_blocks * runs, ceil_div(job.sequences.all.tokens * group, kernel->rows) + runs - 1);
    /* Two blocks of four warps have the registers that they need, whatever the kernel. */
    int64_t on_each = min64(queue->shared_bytes / bytes, max64(kernel->blocks, 8 * WARP / kernel->threads()));
    int spans = choose_spans(job, kernel->keys, with_rows * h.kv_heads, on_each * queue->multiprocessors);
    launch(queue, kernel->function, dim3(h.kv_heads * spans, row_blocks, runs), kernel->threads(), bytes, job, layout,
           spans);
    if (spans > 1) launch_merge(queue, job, {spans, kernel->keys});
}

void gpu_attend(gpu_queue *queue, const gpu_attention *job) {
    GPU_ENFORCE(gpu_attention_violation(job));
    launch_attention(queue, AttentionJob(*job));
}

void gpu_attend_ragged(gpu_queue *queue, const gpu_attention *job, gpu_ragged_runs runs) {
    AttentionJob ragged(*job);
    ragged.sequences = Runs(runs);
    ragged.runs = runs.runs, ragged.run_tokens = ragged.sequences.longest;
    GPU_ENFORCE(gpu_ragged_violation(runs));
    GPU_ENFORCE(gpu_attention_violation(&ragged));
    launch_attention(queue, ragged);
}
