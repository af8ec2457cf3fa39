/* A thread's words of a panel's lines, for ROWS rows: 1 or 4. Decode takes 4, and reads them once, so they are the
 * first to leave the cache. That keeps code, norms and tables in it. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/formats/layout.h"

constexpr int PANEL_HEIGHT = 16, PIECE = 8;
constexpr uint32_t NIBBLES = 0x0F0F0F0F, LOWEST_BITS = 0x01010101;

template <int ROWS>
struct Line {
    uint32_t word[ROWS];

    DEVICE_FUNCTION void load(const uint8_t *lines, int64_t line, int64_t row) {
        const uint8_t *at = lines + line * LINE_BYTES + 4 * row;
        if constexpr (ROWS == 1) {
            word[0] = __ldg(reinterpret_cast<const uint32_t *>(at));
        } else {
            uint4 words = __ldcs(reinterpret_cast<const uint4 *>(at));
            word[0] = words.x, word[1] = words.y, word[2] = words.z, word[3] = words.w;
        }
    }
};

template <int ROWS, int COUNT>
DEVICE_FUNCTION void load_lines(Line<ROWS> (&to)[COUNT], const uint8_t *lines, int first, int row) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) to[i].load(lines, first + i, row);
}

template <int ROWS>
struct HalfLine {
    uint32_t pair[(ROWS + 1) / 2];

    DEVICE_FUNCTION void load(const uint8_t *lines, int64_t half_line, int64_t row) {
        const uint8_t *at = lines + half_line * (LINE_BYTES / 2) + 2 * row;
        if constexpr (ROWS == 1) {
            pair[0] = __ldg(reinterpret_cast<const uint16_t *>(at));
        } else {
            uint2 pairs = __ldcs(reinterpret_cast<const uint2 *>(at));
            pair[0] = pairs.x, pair[1] = pairs.y;
        }
    }

    DEVICE_FUNCTION float value(int r) const {
        return half_value(pair[r / 2] >> r % 2 * 16);
    }
};

/* Whether weights.cuh has a unit for just this type. The others share those of general_units.cuh. */
LAYOUT_FUNCTION bool has_own_unit(weight_type type) {
    return type == TYPE_F32 || type == TYPE_F16 || type == TYPE_BF16 || type == TYPE_Q4_0 || type == TYPE_Q5_0 ||
           type == TYPE_Q8_0 || type == TYPE_Q4_K || type == TYPE_Q5_K || type == TYPE_Q6_K;
}
