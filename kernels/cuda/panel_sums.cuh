/* The GEMV's inner loops: a thread's units of weights, times the inputs of a few tokens. */
#pragma once

#include <type_traits>

#include "kernels/cuda/weights.cuh"

constexpr int GEMV_ROWS = 4, LINE_LANES = PANEL_HEIGHT / GEMV_ROWS;

LAYOUT_FUNCTION int unit_values(weight_type type) {
    if (layout_is_float(type)) return layout_is_fp8(type) ? 2 * PIECE : PIECE;
    return layout_is_wide(type) ? 2 * GROUP_VALUES : GROUP_VALUES;
}

/* One thread's share of one panel. */
template <int TOKENS>
struct PanelSums {
    static constexpr int ROWS = GEMV_ROWS;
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

    DEVICE_FUNCTION int64_t first_group(int t) const {
        return (token(t) * matmul.heads + head) * (matmul.cols / GROUP_VALUES);
    }

    /* Two parts with integer scales are added as integers, and so converted once. */
    template <typename Unit>
    DEVICE_FUNCTION void add_group(const Unit &unit, int index, int g, int t) {
        constexpr int PART_STEPS = GROUP_STEPS / Unit::PARTS;
        int64_t group = first_group(t) + Unit::group(index, g);
        const int4 *input = reinterpret_cast<const int4 *>(matmul.inputs.levels + group * GROUP_VALUES);
        int4 low = input[0], high = input[1];
        int levels[GROUP_STEPS] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, totals[ROWS] = {};
        float4 scale = as<const float4>(matmul.inputs.scales + group);
        scale.x *= 1.0F / static_cast<float>(Unit::gain(g));
#pragma unroll
        for (int part = 0; part < Unit::PARTS; part++) {
            auto dot = [&](auto weights, int sum) {
#pragma unroll
                for (int step = part * PART_STEPS; step < (part + 1) * PART_STEPS; step++)
                    sum = __dp4a(static_cast<int>(weights(step)), levels[step], sum);
                return sum;
            };
            float input_sum = Unit::PARTS == 1 ? scale.w : part ? scale.z : scale.y;
            int start = 0;
            if constexpr (Unit::INTEGER_SCALES && Unit::CENTRE != 0)
                start = dot([&](int /*step*/) { return (256U - Unit::CENTRE * Unit::gain(g)) * LOWEST_BITS; }, 0);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                int sum = dot([&](int step) { return unit.levels(g, step, r); }, start);
                if constexpr (Unit::INTEGER_SCALES) {
                    totals[r] += unit.integer_scale(g, part, r) * sum;
                } else {
                    float product = scale.x * static_cast<float>(sum);
                    sums[t][r] +=
                        unit.scale(g, part, r) * (Unit::CENTRE ? product - Unit::CENTRE * input_sum : product);
                }
                if constexpr (Unit::OFFSETS) sums[t][r] -= unit.offset(g, part, r) * input_sum;
            }
        }
        if constexpr (Unit::INTEGER_SCALES) {
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                sums[t][r] += unit.block_scale(r) * (scale.x * static_cast<float>(totals[r]));
        }
    }

    /* The four threads of a block each take the centre away for two of its groups. */
    DEVICE_FUNCTION void add_unit(const Base3Unit<ROWS> &unit, int index) {
        constexpr int GROUPS = Base3Unit<ROWS>::BLOCK_GROUPS;
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            const int64_t first = first_group(t) + int64_t{index / 4} * GROUPS;
            const int *levels = &as<const int>(matmul.inputs.levels + first * GROUP_VALUES) + unit.quarter;
            const gpu_group_scale *scales = matmul.inputs.scales + first;
            const float centre = -scales[unit.quarter].sum - scales[unit.quarter + 4].sum;
            float own[ROWS] = {centre, centre, centre, centre};
#pragma unroll
            for (int i = 0; i < GROUPS * ROWS; i++) {
                const int g = i / ROWS, r = i % ROWS, step = g * GROUP_STEPS;
                int sum = __dp4a(static_cast<int>(unit.levels(g, 0, r)), levels[step], 0);
                sum = __dp4a(static_cast<int>(unit.levels(g, 1, r)), levels[step + 4], sum);
                own[r] += scales[g].scale * static_cast<float>(sum);
            }
#pragma unroll
            for (int r = 0; r < ROWS; r++) sums[t][r] += unit.scales.value(r) * own[r];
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
        using Unit = std::conditional_t<TYPE == TYPE_TQ1_0, Base3Unit<ROWS>, GroupUnit<TYPE, ROWS>>;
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
