/* A thread's words of a panel's lines, for ROWS consecutive rows: 4 in the GEMV, 2 in the GEMM, and otherwise 1. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/formats/layout.h"

constexpr int PANEL_HEIGHT = 16, PIECE = 8;
constexpr uint32_t NIBBLES = 0x0F0F0F0F, LOWEST_BITS = 0x01010101;

/* Decode's weights are the first to leave the caches, which then keep code, norms and tables. */
DEVICE_FUNCTION uint4 read_once(const uint4 *address) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    uint4 v;
    asm volatile("ld.global.cs.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
#else
    return __ldcs(address);
#endif
}

/* Starts the bytes at this address towards the L2 cache, for a kernel that is about to read them. */
DEVICE_FUNCTION void prefetch_weights([[maybe_unused]] const uint8_t *address) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

template <int ROWS>
struct Line {
    uint32_t word[ROWS];

    DEVICE_FUNCTION void load(const uint8_t *lines, int64_t line, int64_t row) {
        const uint8_t *at = lines + line * LINE_BYTES + 4 * row;
        if constexpr (ROWS == 1) {
            word[0] = __ldg(reinterpret_cast<const uint32_t *>(at));
        } else if constexpr (ROWS == 2) {
            uint2 words = __ldg(reinterpret_cast<const uint2 *>(at));
            word[0] = words.x, word[1] = words.y;
        } else {
            uint4 words = read_once(reinterpret_cast<const uint4 *>(at));
            word[0] = words.x, word[1] = words.y, word[2] = words.z, word[3] = words.w;
        }
    }

    /* Likewise, but the compiler may merge equal loads, as it may not CUDA's own. */
    DEVICE_FUNCTION void load_mergeably(const uint8_t *lines, int64_t line, int64_t row) {
#ifdef __CUDA_ARCH__
        const uint8_t *at = lines + 4 * row + line * LINE_BYTES;
        if constexpr (ROWS == 1) asm("ld.global.nc.u32 %0, [%1];" : "=r"(word[0]) : "l"(at));
        if constexpr (ROWS == 2) asm("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(word[0]), "=r"(word[1]) : "l"(at));
        if constexpr (ROWS == 4)
            asm("ld.global.cs.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                : "l"(at));
#else
        load(lines, line, row);
#endif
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
        } else if constexpr (ROWS == 2) {
            pair[0] = __ldg(reinterpret_cast<const uint32_t *>(at));
        } else {
            uint2 pairs = __ldcs(reinterpret_cast<const uint2 *>(at));
            pair[0] = pairs.x, pair[1] = pairs.y;
        }
    }

    DEVICE_FUNCTION float value(int r) const {
        return half_value(pair[r / 2] >> r % 2 * 16);
    }
};

/* Whether weights.cuh has a unit for just this type. The other quantised ones go through groups.cuh. */
LAYOUT_FUNCTION bool has_own_unit(weight_type type) {
    return type == TYPE_F32 || type == TYPE_F16 || type == TYPE_BF16 || type == TYPE_Q4_0 || type == TYPE_Q5_0 ||
           type == TYPE_Q8_0 || type == TYPE_Q4_K || type == TYPE_Q5_K || type == TYPE_Q6_K;
}
