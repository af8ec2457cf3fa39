/* The forms that a row of activations takes on its way into a matmul. */
#pragma once

#include "kernels/arithmetic.h"

enum input_form {
    INPUT_F32,
    INPUT_BF16,   /* with a zero after an odd number of values */
    INPUT_NARROW, /* struct narrow_input, for weights in blocks of 32 to 128 */
    INPUT_WIDE,   /* struct wide_input, for weights in blocks of 256 */
    INPUT_FORM_COUNT
};

enum { INPUT_BLOCK = 256, NVFP4_CENTRE = 12, RUN_PEAKS = 3 };

/* Levels lie in -127 to 127. A block with a value that is not finite has such a scale. */
struct narrow_input {
    int8_t levels[INPUT_BLOCK];
    float scales[8];         /* for each 32 */
    float sums[8];           /* of each 32 levels, times their scale */
    float nvfp4_offsets[16]; /* the sum of each 16 levels, times their scale and -NVFP4_CENTRE */
};

/* Sums are in the order 0, 2, 1, 3, 4, 6, 5, 7 and so on, in which the weights' scales unpack to 16 bits. */
struct wide_input {
    int8_t levels[INPUT_BLOCK];
    int16_t sums_of_16[16];
    int16_t sums_of_32[8];
    float scale;
    /* For x86's kernels without VNNI, so NEON's encoder leaves them: over runs of 2, 4 and 8 steps, the largest sum
     * of the levels of one sign that meet in a 16-bit sum. Those are the first two of each step, or the last two. */
    uint16_t run_peaks[RUN_PEAKS];
    int16_t sum; /* of all levels */
    uint16_t padding[2];
};

static inline int wide_sum_place(int index) {
    return (index & ~3) | (index & 1) << 1 | (index >> 1 & 1);
}

/* Also the offset of input `cols` in a row, if that is a multiple of INPUT_BLOCK. */
static inline int64_t input_bytes(enum input_form form, int64_t cols) {
    if (form == INPUT_F32) return cols * 4;
    if (form == INPUT_BF16) return round_up(cols, 2) * 2;
    return ceil_div(cols, INPUT_BLOCK) *
           (int64_t)(form == INPUT_WIDE ? sizeof(struct wide_input) : sizeof(struct narrow_input));
}
