/* Reading panels of floats. A thread takes VALUES columns of ROWS rows into registers. */
#pragma once

#include "kernels/cuda/fields.cuh"
#include "kernels/cuda/nibble_values.cuh"
#include "kernels/formats/half.h"

/* A weight is value(k, r) times scale(r). */
struct UnscaledUnit {
    static constexpr int VALUES = PIECE, GROUPS = 0;
    static constexpr bool SCALED = false;

    static DEVICE_FUNCTION float scale(int /*r*/) {
        return 1;
    }
};

template <weight_type TYPE, int ROWS>
struct FloatUnit : UnscaledUnit {
    static constexpr int64_t BYTES = layout_panel_bytes(TYPE, PIECE);
    Line<ROWS> lines[TYPE == TYPE_F32 ? PIECE : PIECE / 2];

    DEVICE_FUNCTION void load(weight_type /*type*/, const uint8_t *panel, int unit, int row) {
        load_lines(lines, panel + unit * BYTES, 0, row);
    }

    DEVICE_FUNCTION float value(int k, int r) const {
        if constexpr (TYPE == TYPE_F32) return __uint_as_float(lines[k].word[r]);
        return __uint_as_float(k % 2 ? lines[k / 2].word[r] & 0xFFFF0000 : lines[k / 2].word[r] << 16);
    }
};

template <int ROWS>
struct HalfUnit : UnscaledUnit {
    HalfLine<ROWS> lines[PIECE];

    DEVICE_FUNCTION void load(weight_type /*type*/, const uint8_t *panel, int unit, int row) {
#pragma unroll
        for (int k = 0; k < PIECE; k++) lines[k].load(panel, unit * PIECE + k, row);
    }

    DEVICE_FUNCTION float value(int k, int r) const {
        return lines[k].value(r);
    }
};

/* A matrix may end halfway through a unit of two pieces. Its blocks are whole, and the rest of them finite. */
template <int ROWS, int PIECES>
struct Fp8Unit {
    static constexpr int VALUES = PIECES * PIECE, GROUPS = 0;
    static constexpr bool SCALED = true;
    HalfLine<ROWS> pairs[VALUES / 2];
    Line<ROWS> scales;

    DEVICE_FUNCTION void load(weight_type type, const uint8_t *panel, unsigned unit, int row) {
        constexpr unsigned UNITS = FP8_BLOCK / VALUES;
        constexpr int64_t SHARED_BYTES = layout_block_bytes(TYPE_FP8), OWN_BYTES = layout_block_bytes(TYPE_FP8_ROWS);
        constexpr int64_t BARE_BYTES = layout_panel_bytes(TYPE_F8_E4M3, FP8_BLOCK);
        const uint8_t *block = panel + unit / UNITS *
                                           (type == TYPE_FP8       ? SHARED_BYTES
                                            : type == TYPE_F8_E4M3 ? BARE_BYTES
                                                                   : OWN_BYTES);
        const uint8_t *values = block + unit % UNITS * (BARE_BYTES / UNITS), *tail = block + BARE_BYTES;
        const unsigned group = unit % UNITS * VALUES / FP8_GROUP;
#pragma unroll
        for (int k = 0; k < VALUES / 2; k++) pairs[k].load(values, k, row);
        if (type == TYPE_FP8 || type == TYPE_F8_E4M3) {
            uint32_t shared = type == TYPE_FP8 ? __ldg(&as<const uint32_t>(tail) + group) : __float_as_uint(1);
            scales = each_row<ROWS>([&](int /*r*/) { return shared; });
        } else {
            scales.load(tail, 0, row);
            if (type == TYPE_MXFP8) scales = (scales >> 8 * group & 255) << 23;
        }
    }

    /* Two rows' bytes move to their halves' places at once: each is extended by its sign, shifted and masked. */
    DEVICE_FUNCTION float value(int k, int r) const {
        uint32_t halves = permute(pairs[k / 2].pair[r / 2], 0, k % 2 ? 0xB391 : 0xA280) << 7 & 0xBF80BF80;
        asm("" : "+r"(halves)); /* or each half is shifted and masked apart */
        return half_value(halves >> r % 2 * 16);
    }

    DEVICE_FUNCTION float scale(int r) const {
        return __uint_as_float(scales.word[r]) * (1 / E4M3_AS_HALF);
    }
};
