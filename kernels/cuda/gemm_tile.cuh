/* A GEMM block's operands in shared memory, and their multiplication on the tensor cores.
 *
 * A stage is 128 bytes of each row: four slices of 32 levels or 16 halves, each one mma deep. PARTS is the number of
 * scales that a weight's slice has, or 0 for halves, and OFFSETS that of its offsets. Rows 2p and 2p + 1 of a panel are
 * an mma's rows p and p + 8. */
#pragma once

#include "kernels/cuda/codebooks.cuh"
#include "kernels/cuda/lines.cuh"
#include "kernels/cuda/mma.cuh"

constexpr int GEMM_THREADS = 256, GEMM_PANELS = GEMM_THREADS / WARP, GEMM_ROWS = GEMM_PANELS * PANEL_HEIGHT;
constexpr int STAGE_SLICES = 4, SLICE_BYTES = 32, STAGE_BYTES = STAGE_SLICES * SLICE_BYTES;
constexpr int MMA_TOKENS = 8, ROW_PAIRS = PANEL_HEIGHT / 2;

/* An integer sum that starts from this float's bits is that float plus itself, with no conversion. The float's product
 * with a weight's scale, which has at most 19 bits, is exact. */
constexpr float BIAS = 0x1.8p23F;
constexpr int BIAS_BITS = 0x4B400000;

/* The thread's index, as a value that the compiler does not know. Otherwise it works out every address ahead of the
 * loop over stages, and they do not fit in registers beside the sums. */
DEVICE_FUNCTION int gemm_thread() {
    int thread = thread_index();
    asm volatile("" : "+r"(thread));
    return thread & (GEMM_THREADS - 1);
}

/* COUNT floats for each of two neighbouring rows or tokens, which one or two loads fetch. */
template <int COUNT>
struct alignas(COUNT % 2 ? 8 : 16) FloatPair {
    float of[2][COUNT];
};

/* Paddings spread each access over all banks. */
template <int PARTS, int OFFSETS, int TOKENS>
struct GemmShared {
    static constexpr int SUMMED_TOKENS = TOKENS < 64 ? TOKENS : 64;
    static constexpr int INPUT_PITCH = STAGE_BYTES + 16, SCALE_PITCH = TOKENS / 2 + 4;
    using WeightScales = FloatPair<PARTS ? PARTS + OFFSETS : 1>; /* the scales, then the offsets */
    using InputScales = FloatPair<1 + OFFSETS>;                  /* the scale, then the parts' sums */

    union {
        struct {
            uint4 weights[GEMM_PANELS][STAGE_SLICES][WARP]; /* a lane's operand A; see fragment_slot */
            uint8_t inputs[TOKENS][INPUT_PITCH];
            WeightScales weight_scales[GEMM_PANELS][STAGE_SLICES][ROW_PAIRS];
            InputScales input_scales[STAGE_SLICES][SCALE_PITCH];
        } stage;
        float sums[SUMMED_TOKENS][GEMM_ROWS + 4];
    };
    int4 bias; /* BIAS_BITS. As a constant, it would be moved into registers anew for each mma */
    int input_row[TOKENS];
};

/* Where lane 4 * pair + quarter finds its operand. Eight pairs, which are written together, differ in their banks, and
 * so do two pairs' quarters, which are read together. */
DEVICE_FUNCTION int fragment_slot(int pair, int quarter) {
    return quarter * ROW_PAIRS + (pair ^ 2 * quarter);
}

/* One warp's sums. In a large tile it has two panels and every other eight tokens, and in a small one a panel. */
template <int PARTS, int OFFSETS, int TOKENS>
struct WarpSums {
    using Shared = GemmShared<PARTS, OFFSETS, TOKENS>;
    using WeightScales = typename Shared::WeightScales;
    using InputScales = typename Shared::InputScales;
    static constexpr int PANELS = TOKENS == GPU_LARGE_TILE ? 2 : 1, COLUMNS = TOKENS / MMA_TOKENS / PANELS;
    /* Columns past the last token are left out. Those between two branches overlap, as far as registers allow. */
    static constexpr int SKIPPED_TOGETHER = PANELS == 1 ? 1 : PARTS == 2 || OFFSETS ? 2 : 4;

    static constexpr int UNROLLED_SLICES = PANELS == 1 ? STAGE_SLICES : 1; /* a small tile has little else to do */

    float sums[COLUMNS][PANELS][4] = {};

    static DEVICE_FUNCTION int first_panel(int thread) {
        return thread / WARP / PANELS * PANELS;
    }

    static DEVICE_FUNCTION int first_token(int thread, int column) {
        return (column * PANELS + thread / WARP % PANELS) * MMA_TOKENS;
    }

    /* With two parts the sum is rounded once at the size of BIAS, which is less than one unit of the integers. */
    static DEVICE_FUNCTION void add_levels(float (&to)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], int4 bias,
                                           const WeightScales &weights, const InputScales &inputs) {
        int dots[2][4] = {{bias.x, bias.y, bias.z, bias.w}, {bias.x, bias.y, bias.z, bias.w}};
        if constexpr (PARTS == 1) {
            mma_s8(dots[0], a, b[0], b[1]);
        } else {
            mma_s8_k16(dots[0], a[0], a[1], b[0]);
            mma_s8_k16(dots[1], a[2], a[3], b[1]);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float *weight = weights.of[i / 2], *input = inputs.of[i % 2];
            float product = -BIAS * (PARTS == 1 ? weight[0] : weight[0] + weight[PARTS - 1]);
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                product = fmaf(__uint_as_float(dots[part][i]), weight[part], product);
            to[i] += product * input[0];
#pragma unroll
            for (int part = 0; part < OFFSETS; part++) to[i] -= weight[PARTS + part] * input[1 + part];
        }
    }

    /* `inputs` and `scales` are this lane's in the first column, and `tokens` are counted from there. */
    DEVICE_FUNCTION void add_slice(const uint32_t (&a)[PANELS][4], const WeightScales (&weights)[PANELS], int4 bias,
                                   const uint8_t *inputs, const InputScales *scales, int tokens) {
#pragma unroll
        for (int column = 0; column < COLUMNS; column++) {
            const int token = first_token(0, column);
            if (column > 0 && column % SKIPPED_TOGETHER == 0 && token >= tokens) return;
            uint32_t b[2];
            load_matrices(b, inputs + int64_t{token} * Shared::INPUT_PITCH);
            InputScales own;
            if constexpr (PARTS > 0) own = scales[token / 2];
#pragma unroll
            for (int p = 0; p < PANELS; p++) {
                if constexpr (PARTS == 0)
                    mma_f16(sums[column][p], a[p], b[0], b[1]);
                else
                    add_levels(sums[column][p], a[p], b, bias, weights[p], own);
            }
        }
    }

    /* What lies past the last token or row is never written, and only spoils sums that nobody reads. */
    DEVICE_FUNCTION void add_stage(const Shared &shared, int slices, int rows, int tokens) {
        const int thread = gemm_thread(), lane = thread % WARP, pair = lane / 4, quarter = lane % 4;
        const int panel = first_panel(thread), token = first_token(thread, 0);
        if (panel * PANEL_HEIGHT >= rows || token >= tokens) return;
        const auto &stage = shared.stage;
        // NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): shared addresses have 32 bits
        const int4 bias = PARTS ? shared.bias : int4{};
        const uint4 *words = &stage.weights[panel][0][fragment_slot(pair, quarter)];
        const WeightScales *scales = &stage.weight_scales[panel][0][pair];
        const uint8_t *inputs = &stage.inputs[token + lane % 8][lane / 8 % 2 * 16];
        const InputScales *input_scales = &stage.input_scales[0][token / 2 + quarter];
#pragma unroll UNROLLED_SLICES
        for (int slice = 0; slice < STAGE_SLICES; slice++) {
            if (slice == slices) return;
            uint32_t a[PANELS][4];
            WeightScales weights[PANELS];
#pragma unroll
            for (int p = 0; p < PANELS; p++) {
                const uint4 four = (words + slice * WARP)[p * STAGE_SLICES * WARP];
                a[p][0] = four.x, a[p][1] = four.y, a[p][2] = four.z, a[p][3] = four.w;
                if constexpr (PARTS > 0) weights[p] = (scales + slice * ROW_PAIRS)[p * STAGE_SLICES * ROW_PAIRS];
            }
            add_slice(a, weights, bias, inputs + slice * SLICE_BYTES, input_scales + slice * Shared::SCALE_PITCH,
                      tokens - token);
        }
        // NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
    }

    /* Writes the sums of SUMMED_TOKENS tokens from `first` on, in place of the stage. */
    DEVICE_FUNCTION void share(Shared &shared, int first) const {
        constexpr int SUMMED_COLUMNS = Shared::SUMMED_TOKENS / MMA_TOKENS / PANELS;
        const int thread = gemm_thread(), lane = thread % WARP;
#pragma unroll
        for (int i = 0; i < SUMMED_COLUMNS * PANELS * 2; i++) {
            const int column = i / 2 / PANELS, p = i / 2 % PANELS,
                      token = first_token(thread, column) + lane % 4 * 2 + i % 2;
            const float(&own)[4] = sums[first / MMA_TOKENS / PANELS + column][p];
            as<float2>(&shared.sums[token][(first_panel(thread) + p) * PANEL_HEIGHT + lane / 4 * 2]) =
                make_float2(own[i % 2], own[2 + i % 2]);
        }
    }
};
