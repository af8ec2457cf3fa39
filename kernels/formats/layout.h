/* The lines of one block of a panel, for each type. C and CUDA kernels share this.
 *
 * A block is `words` lines of 16 x 32 bits, and then a tail of 16 x `tail` bytes. Four consecutive inputs are a step,
 * and eight steps a group. A word of weights holds one step in its four bytes, or one in each field of them.
 *
 * The lines of a quantised type are the words of its block in the file, in order; the tail is the scale that is left
 * over. fields.h reads them. There are these changes, which the kernels would otherwise make at each read:
 * - In a word with a bit for each weight of a group (fifth bits, signs), bit s of each byte is step s's.
 * - Likewise, in a word of Q2_0, pair s of each byte is step s's.
 * - NVFP4's scales lose their sign, and NaN becomes 0.
 * - Where a file has 7 signs for 8 weights, the eighth's place holds a bit of the group's scale, or in IQ2_XS the
 *   ninth bit of the index. A group of IQ2_XS is then a word of indices and a word of signs, as in IQ2_XXS.
 * A tail of 3 bytes is 16 scales and then 16 zero points.
 *
 * A word of F32 is one column, and of BF16 two. F16's tail is one. In FP8, half a line is two columns; the tail has the
 * scales of the four groups, in FP8_ROWS those of the 16 rows, and in MXFP8 each row's four exponents. F8_E4M3
 * has no tail. */
#pragma once

#include <stdbool.h>

#include "kernels/formats/format.h"

#ifdef __CUDACC__
#define LAYOUT_FUNCTION static constexpr __host__ __device__
#elif defined(__cplusplus)
#define LAYOUT_FUNCTION static constexpr
#else
#define LAYOUT_FUNCTION static inline __attribute__((always_inline))
#endif

enum { LINE_BYTES = 64, GROUP_VALUES = 32, GROUP_STEPS = 8, WIDE_VALUES = 256 };

/* A quantised weight is its part's scale times (level - centre), with an offset of its own where the centre is 0.
 * Levels lie from 0 to `top`. The parts of a narrow block have floats as scales, and those of a wide one integers,
 * which multiply the block's. */
#define LAYOUTS(X)                                                                                                     \
    /* type, values, words, tail, parts, centre, top */                                                                \
    X(F32, 1, 1, 0, 0, 0, 0)                                                                                           \
    X(F16, 1, 0, 2, 0, 0, 0)                                                                                           \
    X(BF16, 2, 1, 0, 0, 0, 0)                                                                                          \
    X(FP8, 128, 32, 1, 0, 0, 0)                                                                                        \
    X(FP8_ROWS, 128, 32, 4, 0, 0, 0)                                                                                   \
    X(MXFP8, 128, 32, 4, 0, 0, 0)                                                                                      \
    X(F8_E4M3, 32, 8, 0, 0, 0, 0)                                                                                      \
    QUANTISED_LAYOUTS(X)

#define QUANTISED_LAYOUTS(X) NARROW_LAYOUTS(X) WIDE_LAYOUTS(X) CODED_LAYOUTS(X)

#define NARROW_LAYOUTS(X)                                                                                              \
    X(Q4_0, 32, 4, 2, 1, 8, 15)                                                                                        \
    X(INT4, 32, 4, 2, 1, 8, 15)                                                                                        \
    X(Q4_1, 32, 5, 0, 1, 0, 15)                                                                                        \
    X(Q5_0, 32, 5, 2, 1, 16, 31)                                                                                       \
    X(Q5_1, 32, 6, 0, 1, 0, 31)                                                                                        \
    X(MXFP4, 32, 4, 1, 1, 12, 24)                                                                                      \
    X(IQ4_NL, 32, 4, 2, 1, 128, 255)                                                                                   \
    X(Q8_0, 32, 8, 2, 1, 128, 255)                                                                                     \
    X(NVFP4, 64, 9, 0, 4, 12, 24)                                                                                      \
    X(Q1_0, 128, 4, 2, 1, 1, 2)                                                                                        \
    X(Q2_0, 64, 4, 2, 1, 1, 3)                                                                                         \
    X(UINT4_G32, 32, 4, 3, 1, 0, 15)                                                                                   \
    X(UINT4_G64, 64, 8, 3, 1, 0, 15)                                                                                   \
    X(UINT4_G128, 128, 16, 3, 1, 0, 15)                                                                                \
    X(UINT8_G32, 32, 8, 3, 1, 0, 255)                                                                                  \
    X(UINT8_G64, 64, 16, 3, 1, 0, 255)                                                                                 \
    X(UINT8_G128, 128, 32, 3, 1, 0, 255)

#define WIDE_LAYOUTS(X)                                                                                                \
    X(Q2_K, 256, 21, 0, 16, 0, 3)                                                                                      \
    X(Q3_K, 256, 27, 2, 16, 4, 7)                                                                                      \
    X(Q4_K, 256, 36, 0, 8, 0, 15)                                                                                      \
    X(Q5_K, 256, 44, 0, 8, 0, 31)                                                                                      \
    X(Q6_K, 256, 52, 2, 16, 32, 63)                                                                                    \
    X(IQ4_XS, 256, 34, 0, 8, 128, 255)                                                                                 \
    X(TQ2_0, 256, 16, 2, 8, 1, 3)

/* Wide types whose levels are no fields of bits, but indices into a codebook or digits in base 3. */
#define CODED_LAYOUTS(X) CODEBOOK_LAYOUTS(X) X(TQ1_0, 256, 13, 2, 8, 1, 2)

#define CODEBOOK_LAYOUTS(X)                                                                                            \
    X(IQ1_S, 256, 12, 2, 8, 9, 18)                                                                                     \
    X(IQ1_M, 256, 14, 0, 16, 9, 18)                                                                                    \
    X(IQ2_XXS, 256, 16, 2, 8, 43, 86)                                                                                  \
    X(IQ2_XS, 256, 18, 2, 16, 43, 86)                                                                                  \
    X(IQ2_S, 256, 20, 2, 16, 43, 86)                                                                                   \
    X(IQ3_XXS, 256, 24, 2, 8, 31, 62)                                                                                  \
    X(IQ3_S, 256, 27, 2, 8, 15, 30)

struct layout {
    int values, words, tail, parts, centre, top;
};

#ifdef __cplusplus
LAYOUT_FUNCTION layout layout_of(weight_type type) {
#define LAYOUT_CASE(name, ...)                                                                                         \
    case TYPE_##name:                                                                                                  \
        return {__VA_ARGS__};
    switch (type) {
        LAYOUTS(LAYOUT_CASE) // NOLINT(bugprone-branch-clone)
    default:
        return {};
    }
}
#else
#define LAYOUT_ROW(name, ...) [TYPE_##name] = {__VA_ARGS__},
static const struct layout layouts[TYPE_ID_LIMIT] = {LAYOUTS(LAYOUT_ROW)};
#define layout_of(type) layouts[type]
#endif

/* Whether it is multiplied in floating point. */
LAYOUT_FUNCTION bool layout_is_float(enum weight_type type) {
    return layout_of(type).parts == 0;
}

LAYOUT_FUNCTION bool layout_is_fp8(enum weight_type type) {
    return type == TYPE_FP8 || type == TYPE_FP8_ROWS || type == TYPE_MXFP8 || type == TYPE_F8_E4M3;
}

LAYOUT_FUNCTION bool layout_is_wide(enum weight_type type) {
    return layout_of(type).values == WIDE_VALUES;
}

LAYOUT_FUNCTION bool layout_is_narrow(enum weight_type type) {
    return !layout_is_float(type) && !layout_is_wide(type);
}

/* Their parts' integer scales are all 1. */
LAYOUT_FUNCTION bool layout_is_ternary(enum weight_type type) {
    return type == TYPE_TQ1_0 || type == TYPE_TQ2_0;
}

LAYOUT_FUNCTION bool layout_has_zero_point(enum weight_type type) {
    return layout_of(type).tail == 3;
}

LAYOUT_FUNCTION bool layout_has_codebook(enum weight_type type) {
#define LAYOUT_LABEL(name, ...) case TYPE_##name:
    switch (type) {
        CODEBOOK_LAYOUTS(LAYOUT_LABEL)
        return true;
    default:
        return false;
    }
}

LAYOUT_FUNCTION bool layout_is_coded(enum weight_type type) {
    return layout_has_codebook(type) || type == TYPE_TQ1_0;
}

LAYOUT_FUNCTION int layout_values(enum weight_type type) {
    return layout_of(type).values;
}

LAYOUT_FUNCTION int layout_words(enum weight_type type) {
    return layout_of(type).words;
}

LAYOUT_FUNCTION int layout_parts(enum weight_type type) {
    return layout_of(type).parts;
}

LAYOUT_FUNCTION int layout_centre(enum weight_type type) {
    return layout_of(type).centre;
}

/* Of a quantised block. */
LAYOUT_FUNCTION int layout_groups(enum weight_type type) {
    return layout_values(type) / GROUP_VALUES;
}

/* How many scales a quantised group has: 1 or 2. */
LAYOUT_FUNCTION int layout_group_parts(enum weight_type type) {
    return layout_of(type).parts > layout_groups(type) ? 2 : 1;
}

/* What a matrix's width is a multiple of. */
LAYOUT_FUNCTION int layout_width_unit(enum weight_type type) {
    return layout_is_float(type) ? 1 : layout_is_wide(type) ? WIDE_VALUES : GROUP_VALUES;
}

/* Of the scale that a row has in the tail. */
LAYOUT_FUNCTION int layout_scale_bytes(enum weight_type type) {
    return layout_of(type).tail - layout_has_zero_point(type);
}

LAYOUT_FUNCTION int64_t layout_block_bytes(enum weight_type type) {
    return (int64_t)(4 * layout_words(type) + layout_of(type).tail) * (LINE_BYTES / 4);
}

LAYOUT_FUNCTION int64_t layout_panel_bytes(enum weight_type type, int64_t cols) {
    return (cols + layout_values(type) - 1) / layout_values(type) * layout_block_bytes(type);
}
