/* Fills a stage of a GEMM block's shared memory: copies the inputs, and unpacks the weights. */
#pragma once

#include <cuda_pipeline_primitives.h>
#include <stddef.h>

#include "kernels/cuda/float_units.cuh"
#include "kernels/cuda/gemm_tile.cuh"
#include "kernels/cuda/groups.cuh"

LAYOUT_FUNCTION int slice_parts(weight_type type) {
    return layout_is_float(type) ? 0 : folds_scales(type) ? 1 : layout_group_parts(type);
}

LAYOUT_FUNCTION int slice_offsets(weight_type type) {
    return has_offsets(type) ? layout_group_parts(type) : 0;
}

/* Each warp unpacks a panel, and each of its lanes one slice of two rows. */
template <int PARTS, int OFFSETS, int TOKENS>
struct Stage {
    using Shared = GemmShared<PARTS, OFFSETS, TOKENS>;
    static constexpr int VALUE_BYTES = PARTS ? 1 : 2, SLICE = SLICE_BYTES / VALUE_BYTES, DEPTH = STAGE_SLICES * SLICE;

    Shared &shared;
    int first_col, cols, thread = gemm_thread();

    /* From compute capability 8.0 this needs no register, and goes on beside the unpacking. */
    template <typename T>
    static DEVICE_FUNCTION void start_copy(T *to, const T *from) {
        if (CUDA_ARCH_AT_MIN(800))
            __pipeline_memcpy_async(to, from, sizeof(T));
        else
            *to = *from;
    }

    /* Eight threads copy a token's pieces of 16 bytes. Of a slice's two, one copies its scale and the other its sums.
     */
    DEVICE_FUNCTION void start_inputs(const gpu_inputs &inputs, int tokens) const {
        constexpr int PIECES = STAGE_BYTES / 16, PIECE_VALUES = 16 / VALUE_BYTES, AT_ONCE = GEMM_THREADS / PIECES;
        const int piece = thread % PIECES, first_token = thread / PIECES, sums = thread % 2;
        if (first_token >= tokens) return;
        const unsigned row_pieces = static_cast<unsigned>(cols) / PIECE_VALUES,
                       own = static_cast<unsigned>(first_col) / PIECE_VALUES + piece;
        const uint4 *pieces = PARTS ? &as<const uint4>(inputs.levels) : &as<const uint4>(inputs.halves);
        const size_t field = !sums          ? offsetof(gpu_group_scale, scale)
                             : OFFSETS == 1 ? offsetof(gpu_group_scale, sum)
                                            : offsetof(gpu_group_scale, sums);
        const char *fields = reinterpret_cast<const char *>(inputs.scales) + (OFFSETS ? field : 0);
        auto *scales = &shared.stage.input_scales[piece / 2][first_token / 2];
#pragma unroll
        for (int ahead = 0; ahead < TOKENS; ahead += AT_ONCE) {
            const bool copies = first_token + ahead < tokens && own < row_pieces;
            uint4 *to = &as<uint4>(&shared.stage.inputs[first_token + ahead][16 * piece]);
            const unsigned at = shared.input_row[first_token + ahead] * row_pieces + own;
            const float *scale = &as<const float>(fields + at / 2 * sizeof(gpu_group_scale));
            float *scale_to = scales[ahead / 2].of[first_token % 2] + (OFFSETS ? sums : 0);
            if (copies) start_copy(to, pieces + at);
            if (copies && PARTS && (OFFSETS || !sums)) start_copy(scale_to, scale);
            if (copies && OFFSETS == 2 && sums) start_copy(scale_to + 1, scale + 1);
            if (!PARTS && own >= row_pieces) *to = make_uint4(0, 0, 0, 0);
        }
        if (CUDA_ARCH_AT_MIN(800)) __pipeline_commit();
    }

    static DEVICE_FUNCTION void await_inputs() {
        if (CUDA_ARCH_AT_MIN(800)) __pipeline_wait_prior(0);
    }

    DEVICE_FUNCTION void store_slice(const Line<2> (&words)[GROUP_STEPS], int slice, int pair) const {
#pragma unroll
        for (int i = 0; i < 4; i++)
            shared.stage.weights[thread / WARP][slice][fragment_slot(pair, i)] =
                make_uint4(words[i].word[0], words[i].word[1], words[4 + i].word[0], words[4 + i].word[1]);
    }

    template <weight_type TYPE>
    DEVICE_FUNCTION void unpack_levels(const uint8_t *panel, int slice, int pair, const uint32_t *codebook) const {
        Group<TYPE, 2> group;
        group.unpack(panel, static_cast<unsigned>(first_col) / DEPTH * STAGE_SLICES + slice, 0, 2 * pair, codebook);
        group.centre();
        store_slice(group.steps, slice, pair);
        typename Shared::WeightScales scales;
#pragma unroll
        for (int i = 0; i < 2 * PARTS; i++) scales.of[i % 2][i / 2] = group.scales[i / 2][i % 2];
#pragma unroll
        for (int i = 0; i < 2 * OFFSETS; i++) scales.of[i % 2][PARTS + i / 2] = group.offsets[i / 2][i % 2];
        shared.stage.weight_scales[thread / WARP][slice][pair] = scales;
    }

    /* A matrix may end halfway through a slice. Its last weights then meet zeros among the inputs. */
    template <typename Unit>
    DEVICE_FUNCTION void unpack_halves(weight_type type, const uint8_t *panel, int slice, int pair) const {
        Unit units[SLICE / Unit::VALUES];
#pragma unroll
        for (int i = 0; i < SLICE / Unit::VALUES; i++)
            units[i].load(type, panel, min(first_col + slice * SLICE + i * Unit::VALUES, cols - 1) / Unit::VALUES,
                          2 * pair);
        Line<2> words[GROUP_STEPS];
#pragma unroll
        for (int k = 0; k < SLICE; k += 2) {
            const Unit &unit = units[k / Unit::VALUES];
            words[k / 2] = each_row<2>([&](int r) {
                return two_halves(unit.value(k % Unit::VALUES, r) * unit.scale(r),
                                  unit.value(k % Unit::VALUES + 1, r) * unit.scale(r));
            });
        }
        store_slice(words, slice, pair);
    }

    DEVICE_FUNCTION void unpack_weights(weight_type type, const uint8_t *panel, const uint32_t *codebook) const {
        const int slice = thread / ROW_PAIRS % STAGE_SLICES, pair = thread % ROW_PAIRS;
        if (first_col + slice * SLICE >= cols) return;
        if constexpr (PARTS > 0) {
            with_quantised_type(type, [&](auto tag) {
                constexpr weight_type TYPE = decltype(tag)::TYPE;
                if constexpr (slice_parts(TYPE) == PARTS && slice_offsets(TYPE) == OFFSETS)
                    unpack_levels<TYPE>(panel, slice, pair, codebook);
            });
        } else if (type == TYPE_F32) {
            unpack_halves<FloatUnit<TYPE_F32, 2>>(type, panel, slice, pair);
        } else if (type == TYPE_BF16) {
            unpack_halves<FloatUnit<TYPE_BF16, 2>>(type, panel, slice, pair);
        } else if (type == TYPE_F16) {
            unpack_halves<HalfUnit<2>>(type, panel, slice, pair);
        } else {
            unpack_halves<Fp8Unit<2, 2>>(type, panel, slice, pair);
        }
    }
};
