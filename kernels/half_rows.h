/* Rows of activations as they cross the bus in 16 bits. A packed row has its values as FP16, then the words that follow
 * them in the row, as they are, and then the power of two that the halves are to be multiplied by. So no value
 * overflows, and those within 2^-28 of the row's largest keep 11 bits. */
#pragma once

#include "kernels/portable.h"

struct half_rows {
    int rows;
    int64_t width;  /* values in a row; a multiple of 8 */
    int64_t stride; /* words from one unpacked row to the next; a multiple of 4 */
};

/* The place of the factor among a packed row's words. */
PORTABLE int64_t half_rows_factor_at(struct half_rows shape) {
    return shape.stride - shape.width / 2;
}

/* In words. A row takes whole sectors of 32 bytes. */
PORTABLE int64_t half_rows_stride(struct half_rows shape) {
    return (half_rows_factor_at(shape) / 8 + 1) * 8;
}

/* The bits of the factor, from those of the row's largest magnitude, which it brings to between 2^14 and 2^15. A row
 * with an infinity or a NaN becomes all NaN. */
PORTABLE uint32_t half_rows_factor_bits(uint32_t largest) {
    uint32_t exponent = largest >> 23;
    return exponent == 255 ? 0x7FC00000 : (exponent > 15 ? exponent - 14 : 1) << 23;
}
