/* From nibbles to the signed bytes that they stand for, in the types that have a table of them. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/formats/codebook.h"

/* __byte_perm, for a selector whose nibbles are below 8. That would spend an instruction on making sure. */
DEVICE_FUNCTION uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
#else
    return __byte_perm(low, high, selector);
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

/* Looks up eight nibbles. `lows` has the three low bits of each, and `tops` its top bit, as 4. The values of the bytes'
 * low nibbles go to `first`, and the others' to `second`. IQ1 and IQ2 have only six values, so one permutation serves
 * where the others take three. */
template <weight_type TYPE>
DEVICE_FUNCTION void look_up(uint32_t lows, uint32_t tops, uint32_t &first, uint32_t &second) {
    auto pick = [](int low, int high, uint32_t selector) {
        return permute(nibble_values<TYPE>(low), nibble_values<TYPE>(high), selector);
    };
    auto four = [&](int shift) {
        if (layout_has_codebook(TYPE) && codebook_entry_weights(TYPE) == 8) return pick(0, 8, (lows | tops) >> shift);
        return permute(pick(0, 4, lows >> shift), pick(8, 12, lows >> shift), (tops | 0x32103210) >> shift);
    };
    uint32_t early = four(0), late = four(16);
    first = permute(early, late, 0x6420);
    second = permute(early, late, 0x7531);
}
