/* GEMV: matmuls for a few tokens, which are bound by reading the weights once.
 *
 * Four lanes cover a panel's line, so a warp reads eight units at a time. Up to eight warps share a panel's columns. */
#include "kernels/cuda/contracts.h"
#include "kernels/cuda/matmul_grid.cuh"
#include "kernels/cuda/weights.cuh"

namespace {
constexpr int WARPS = 8, ROWS = 4, LINE_LANES = PANEL_HEIGHT / ROWS, WARP_UNITS = WARP / LINE_LANES;

/* A block takes one token, or SOME_TOKENS, or MANY_TOKENS of a prompt through a matrix that must stay in FP32. */
constexpr int SOME_TOKENS = 4, MANY_TOKENS = 16;

LAYOUT_FUNCTION int unit_values(weight_type type) {
    if (layout_is_float(type)) return layout_is_fp8(type) ? 2 * PIECE : PIECE;
    return layout_is_wide(type) ? 2 * GROUP_VALUES : GROUP_VALUES;
}

/* One thread's share of one panel. */
template <int TOKENS>
struct PanelSums {
    const gpu_matmul &matmul;
    weight_type type;
    const uint8_t *panel; /* null past the matrix's end */
    int first_unit, unit_stride;
    int first_token, tokens, head; /* of the inputs */
    float sums[TOKENS][ROWS];
    bool awaited;

    static DEVICE_FUNCTION int first_row() {
        return thread_index() % LINE_LANES * ROWS;
    }

    /* The last token stands in for missing ones. That costs less than a branch, which keeps their loads apart. */
    DEVICE_FUNCTION int token(int t) const {
        return first_token + (t ? min(t, tokens - 1) : 0);
    }

    /* A matrix may end after a unit's first piece. */
    template <typename Unit>
    DEVICE_FUNCTION void add_floats(const Unit &unit, int index, int t) {
        const float *inputs = matmul.inputs.floats + token(t) * matmul.float_stride;
        float own[ROWS] = {}, (&to)[ROWS] = Unit::SCALED ? own : sums[t];
#pragma unroll
        for (int first = 0; first < Unit::VALUES; first += PIECE) {
            int col = index * Unit::VALUES + first;
            const float *input = inputs + (head * matmul.cols + col);
            float4 low = {}, high = {};
            if (!first || col < matmul.cols) low = as<const float4>(input), high = as<const float4>(input + 4);
            float values[PIECE] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
            for (int k = 0; k < PIECE; k++)
#pragma unroll
                for (int r = 0; r < ROWS; r++) to[r] += unit.value(first + k, r) * values[k];
        }
#pragma unroll
        for (int r = 0; Unit::SCALED && r < ROWS; r++) sums[t][r] += own[r] * unit.scale(r);
    }

    template <typename Unit>
    DEVICE_FUNCTION void add_group(const Unit &unit, int index, int g, int t) {
        constexpr int PART_STEPS = GROUP_STEPS / Unit::PARTS;
        int64_t group = (token(t) * matmul.heads + head) * (matmul.cols / GROUP_VALUES) + Unit::group(index, g);
        const int4 *input = reinterpret_cast<const int4 *>(matmul.inputs.levels + group * GROUP_VALUES);
        int4 low = input[0], high = input[1];
        int levels[GROUP_STEPS] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        float4 scale = as<const float4>(matmul.inputs.scales + group);
#pragma unroll
        for (int part = 0; part < Unit::PARTS; part++) {
            float input_sum = Unit::PARTS == 1 ? scale.w : part ? scale.z : scale.y;
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                int dot = 0;
#pragma unroll
                for (int step = part * PART_STEPS; step < (part + 1) * PART_STEPS; step++)
                    dot = __dp4a(static_cast<int>(unit.levels(g, step, r)), levels[step], dot);
                float product = scale.x * static_cast<float>(dot);
                sums[t][r] += unit.scale(g, part, r) * (Unit::CENTRE ? product - Unit::CENTRE * input_sum : product);
                if constexpr (Unit::OFFSETS) sums[t][r] -= unit.offset(g, part, r) * input_sum;
            }
        }
    }

    template <typename Unit>
    DEVICE_FUNCTION void add_unit(const Unit &unit, int index) {
#pragma unroll
        for (int g = 0; g < (Unit::GROUPS ? Unit::GROUPS : 1); g++) {
#pragma unroll
            for (int t = 0; t < TOKENS; t++) {
                if constexpr (Unit::GROUPS == 0)
                    add_floats(unit, index, t);
                else
                    add_group(unit, index, g, t);
            }
        }
    }

    /* The first unit is on its way while the kernel ahead still makes the inputs. */
    template <typename Unit>
    DEVICE_FUNCTION void run() {
        int units = (matmul.cols + Unit::VALUES - 1) / Unit::VALUES;
        Unit unit;
        if (panel && first_unit < units) unit.load(type, panel, first_unit, first_row());
        if (!awaited) await_earlier_kernels();
        for (int index = first_unit; panel && index < units; index += unit_stride) {
            add_unit(unit, index);
            if (index + unit_stride < units) unit.load(type, panel, index + unit_stride, first_row());
        }
    }

    /* These units fill the registers as they are unpacked, so the next ones wait in the L2 cache. */
    template <weight_type TYPE>
    DEVICE_FUNCTION void run_groups(uint32_t *codebook) {
        using Unit = GroupUnit<TYPE, ROWS>;
        constexpr unsigned LANE_BYTES = layout_panel_bytes(TYPE, WIDE_VALUES) * Unit::VALUES / WIDE_VALUES / LINE_LANES;
        const int units = panel ? matmul.cols / Unit::VALUES : 0;
        auto prefetch_unit = [&](int index) {
            const unsigned offset = (index * LINE_LANES + thread_index() % LINE_LANES) * LANE_BYTES;
            if (index < units) prefetch_weights(panel + offset);
        };
        prefetch_unit(first_unit);
        if constexpr (layout_has_codebook(TYPE)) {
            share_codebook(TYPE, codebook);
            __syncthreads();
        }
        if (!awaited) await_earlier_kernels();
#pragma unroll 1
        for (int index = first_unit; index < units; index += unit_stride) {
            Unit unit;
            prefetch_unit(index + unit_stride);
            unit.unpack(panel, index, first_row(), codebook);
            add_unit(unit, index);
        }
    }

    DEVICE_FUNCTION void run_other_type() {
        alignas(16) __shared__ uint32_t codebook[MAX_CODEBOOK_WORDS];
        if (layout_is_fp8(type)) return run<Fp8Unit<ROWS, 2>>();
        with_quantised_type(type, [&](auto tag) {
            if constexpr (!has_own_unit(decltype(tag)::TYPE)) run_groups<decltype(tag)::TYPE>(codebook);
        });
    }
};

/* Leaves in each lane the warp's sum for row lane % 4 * 4 + lane / 8. Each exchange halves the values that a lane has.
 */
DEVICE_FUNCTION float sum_over_warp(const float (&sums)[ROWS], int lane) {
    bool upper = lane & 16, odd = lane & 8;
    float first = (upper ? sums[2] : sums[0]) + __shfl_xor_sync(ALL_LANES, upper ? sums[0] : sums[2], 16);
    float second = (upper ? sums[3] : sums[1]) + __shfl_xor_sync(ALL_LANES, upper ? sums[1] : sums[3], 16);
    float sum = (odd ? second : first) + __shfl_xor_sync(ALL_LANES, odd ? first : second, 8);
    return sum + __shfl_xor_sync(ALL_LANES, sum, 4);
}

/* It waits in shared memory, since registers are short. */
struct Output {
    float *out;
    const float *bias;
    float scale;
    int first_row;
};

/* The grid is rows by (heads or pairs) by tokens. With SOME_TOKENS, tokens come first: blocks that read the same
 * weights then run together, and VRAM is read once. */
template <int TOKENS, bool OWN>
__global__ void __launch_bounds__(WARPS *WARP, TOKENS == 1 ? 2 : 1)
    gemv(const __grid_constant__ gpu_matmul matmul, int sharing_log) {
    __shared__ float of_warps[TOKENS][WARPS][PANEL_HEIGHT];
    __shared__ Output output;
    int lane = thread_index() % WARP, warp = thread_index() / WARP, sharing = 1 << sharing_log;
    int height = (block_threads() / WARP >> sharing_log) * PANEL_HEIGHT, batch = static_cast<int>(blockIdx.y);
    TargetRows rows = find_target(matmul, static_cast<int>(TOKENS == SOME_TOKENS ? blockIdx.z : blockIdx.x), height);
    const gpu_target &target = matmul.target[rows.target];

    int first_token = static_cast<int>(TOKENS == SOME_TOKENS ? blockIdx.x : blockIdx.z) * TOKENS;
    PanelSums<TOKENS> work = {matmul,
                              target.type,
                              nullptr,
                              (warp & (sharing - 1)) * WARP_UNITS + lane / LINE_LANES,
                              sharing * WARP_UNITS,
                              first_token,
                              min(TOKENS, matmul.tokens - first_token),
                              batch,
                              {},
                              matmul.choices.experts && !matmul.choices_settled};
    const uint8_t *panels = nullptr;
    const float *bias = batch ? nullptr : target.bias;
    float *out = target.out;
    if (matmul.choices.experts) {
        if (work.awaited) await_earlier_kernels();
        int token = batch / matmul.choices.top_k,
            expert = expert_of(matmul.choices, token, batch % matmul.choices.top_k);
        if (expert < 0) {
            if (!work.awaited) await_earlier_kernels();
            return;
        }
        const void *const *weights = matmul.choices.experts[expert].weights + matmul.first_matrix + rows.target;
        panels = static_cast<const uint8_t *>(weights[0]);
        bias = static_cast<const float *>(weights[GPU_MATRICES]);
        work.first_token = matmul.first_matrix == GPU_DOWN || matmul.permuted ? batch : token;
        work.head = 0;
        out += batch * target.stride;
    } else {
        panels = static_cast<const uint8_t *>(target.panels) + batch * matmul.head_bytes;
        out += first_token * target.stride + batch * matmul.head_stride;
    }
    work.first_token += target.first_input;
    int panel = rows.first / PANEL_HEIGHT + (warp >> sharing_log);
    if (panel * PANEL_HEIGHT < target.rows) work.panel = panels + panel * target.panel_bytes;
    if (thread_index() == 0) output = {out, bias, 1, rows.first};
    __syncthreads();
    if (thread_index() == 0) output.scale = global_scale(target, panels); /* the others do not wait for this load */
    if constexpr (TOKENS == MANY_TOKENS)
        work.template run<FloatUnit<TYPE_F32, ROWS>>();
    else if constexpr (OWN)
        with_own_unit<ROWS>(target.type, work);
    else
        work.run_other_type();

    /* What the sums are added to is on its way while they are gathered. */
    out = output.out, bias = output.bias;
    int within = thread_index(), row = output.first_row + within;
    bool writes = within < height && row < target.rows;
    float offset = writes && bias ? bias[row] : 0, before[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        before[t] = writes && matmul.add && t < work.tokens ? out[t * target.stride + row] : 0;
        float sum = sum_over_warp(work.sums[t], lane);
        if (!(lane & 4)) of_warps[t][warp][lane % LINE_LANES * ROWS + lane / 8] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        if (!writes || t >= work.tokens) return;
        float sum = offset;
#pragma unroll
        for (int w = 0; w < WARPS; w++)
            if (w < sharing)
                sum += output.scale * of_warps[t][within / PANEL_HEIGHT * sharing + w][within % PANEL_HEIGHT];
        out[t * target.stride + row] = before[t] + matmul.scale * sum;
    }
}

template <int TOKENS, bool OWN>
void launch_gemv(gpu_queue *queue, const gpu_matmul *matmul) {
    constexpr int BUSY_WARPS = 32;
    int units = matmul->cols / unit_values(matmul->target[0].type);
    int batches = matmul->choices.experts ? matmul->choices.tokens * matmul->choices.top_k : matmul->heads;
    int64_t token_blocks = ceil_div(matmul->tokens, TOKENS);
    int64_t panels = target_blocks(*matmul, PANEL_HEIGHT) * batches * token_blocks;
    int sharing_log = 0;
    while (1 << sharing_log < WARPS && WARP_UNITS << sharing_log < units &&
           panels << sharing_log < int64_t{BUSY_WARPS} * queue->multiprocessors)
        sharing_log++;
    int64_t warps = max64(1 << sharing_log, 4);
    int64_t row_blocks = target_blocks(*matmul, static_cast<int>(warps >> sharing_log) * PANEL_HEIGHT);
    dim3 grid =
        TOKENS == SOME_TOKENS ? dim3(token_blocks, batches, row_blocks) : dim3(row_blocks, batches, token_blocks);
    launch(queue, gemv<TOKENS, OWN>, grid, warps * WARP, 0, *matmul, sharing_log);
}
} // namespace

void gpu_gemv(gpu_queue *queue, const gpu_matmul *matmul) {
    GPU_ENFORCE(gpu_matmul_violation(matmul));
    for_each_variant(*matmul, has_own_unit, [&](const gpu_matmul &part, bool own) {
        if (part.tokens > 4 * MANY_TOKENS && part.targets == 1 && part.target[0].type == TYPE_F32)
            launch_gemv<MANY_TOKENS, true>(queue, &part);
        else if (part.tokens > 1)
            (own ? launch_gemv<SOME_TOKENS, true> : launch_gemv<SOME_TOKENS, false>)(queue, &part);
        else
            (own ? launch_gemv<1, true> : launch_gemv<1, false>)(queue, &part);
    });
}
