/* Weights whose scales are in a tensor apart. */
#pragma once

#include "daemon/checkpoint/description.h"
#include "kernels/formats/blocks.h"

/* A block of INT4, Q4_0 or MXFP4. */
enum { NIBBLE_BLOCK = BLOCK_VALUES_INT4, MAX_NIBBLE_BLOCK_BYTES = BLOCK_BYTES_INT4 };
_Static_assert(BLOCK_BYTES_Q4_0 <= BLOCK_BYTES_INT4 && BLOCK_BYTES_MXFP4 <= BLOCK_BYTES_INT4, "INT4's is the largest");

static inline float scale_value(enum scale_type type, const uint8_t *bytes) {
    return type == SCALE_F32    ? float_from_bits(load_u32(bytes))
           : type == SCALE_F16  ? load_half(bytes)
           : type == SCALE_BF16 ? bfloat_to_float(load_u16(bytes))
                                : e8m0_to_float(*bytes);
}

/* Makes one block of INT4, Q4_0 or MXFP4. The file has neighbours in each byte, and a block weights i and i + 16. */
static inline void join_nibble_block(const uint8_t *scale, int64_t scale_size, const uint8_t *levels, uint8_t *block) {
    typedef uint8_t sixteen __attribute__((vector_size(16)));
    block[0] = scale[0];
    block[scale_size - 1] = scale[scale_size - 1];
    sixteen pairs;
    memcpy(&pairs, levels, sizeof pairs);
    sixteen even = pairs & 15, odd = pairs >> 4;
    pairs = __builtin_shufflevector(even, odd, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23) |
            __builtin_shufflevector(even, odd, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31) << 4;
    memcpy(block + scale_size, &pairs, sizeof pairs);
}
