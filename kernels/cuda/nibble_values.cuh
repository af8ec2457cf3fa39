/* Byte permutations, and with them the signed bytes that the nibbles of IQ4, MXFP4 and NVFP4 stand for. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/formats/codebook.h"

/* PTX's prmt. Unlike in __byte_perm, a selector's nibble with its top bit set gives eight copies of its byte's sign. */
DEVICE_FUNCTION uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
#else
    uint32_t bytes = __byte_perm(low, high, selector);
    uint32_t signs =
        (selector >> 3 & 1) | (selector << 1 & 0x100) | (selector << 5 & 0x10000) | (selector & 0x8000) << 9;
    return (bytes & ~(signs * 255)) | (bytes >> 7 & signs) * 255;
#endif
}

/* permute() takes only one table as a constant, and ptxas would load the other again for each call. threadIdx.z is 0.
 */
DEVICE_FUNCTION uint32_t in_register(uint32_t table) {
    return table + threadIdx.z;
}

/* The selectors of the next four bytes. As a dot product it leaves the integer logic, which bounds the GEMV, to prmt.
 */
DEVICE_FUNCTION uint32_t high_selectors(uint32_t selectors) {
#ifdef __CUDA_ARCH__
    return __dp2a_lo(selectors, 0x0100U, 0U);
#else
    return selectors >> 16;
#endif
}

/* Of the four nibbles from `first` on. */
template <weight_type TYPE>
DEVICE_FUNCTION uint32_t nibble_values(int first) {
    uint32_t bytes = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) bytes |= (nibble_value(TYPE, first + i) & 255U) << 8 * i;
    return bytes;
}

/* Looks up eight nibbles. The values of the bytes' low nibbles go to `first`, and the others' to `second`. */
template <weight_type TYPE>
DEVICE_FUNCTION void look_up(uint32_t nibbles, uint32_t &first, uint32_t &second) {
    uint32_t lows = nibbles & 0x77777777, tops = (nibbles >> 1 & 0x44444444) | 0x32103210;
    auto pick = [](int from, uint32_t selector) {
        return permute(in_register(nibble_values<TYPE>(from)), nibble_values<TYPE>(from + 4), selector);
    };
    auto four = [&](uint32_t low, uint32_t top) { return permute(pick(0, low), pick(8, low), top); };
    uint32_t early = four(lows, tops), late = four(high_selectors(lows), high_selectors(tops));
    first = permute(early, late, 0x6420);
    second = permute(early, late, 0x7531);
}
