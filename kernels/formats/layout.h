/* The lines of one block of a panel, for each type. C and CUDA kernels share this.
 *
 * A block is `words` lines of 16 x 32 bits, then, if `half`, 16 x 16 bits. Four consecutive inputs are a step, and
 * eight steps a group. A word of weights holds one step in its four bytes, or one in each field of them.
 *
 *   type  lines                                                                                  half
 *   F32   0: one value
 *   F16                                                                                          one value
 *   BF16  0: two values
 *   Q4_0  0-3: steps 0-3 in the low nibbles, 4-7 in the high                                     scale
 *   Q5_0  0: bit s of each byte is step s's fifth bit; 1-4: as Q4_0                              scale
 *   Q8_0  0-7: a step each, signed                                                               scale
 *   Q4_K  0: the halves for scales and minimums; 1-3: the 6-bit scales and minimums;
 *         4-35: eight lines hold an even group in the low nibbles and the next in the high
 *   Q5_K  0-3: as Q4_K; 4-11: bit g of each byte is group g's fifth bit; 12-43: as Q4_K's 4-35
 *   Q6_K  0-31: 16 lines hold two groups in the low nibbles and the next two in the high;        scale
 *         32-47: eight lines hold four groups' top bit pairs; 48-51: 16 signed scales
 */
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

enum { LINE_BYTES = 64, GROUP_VALUES = 32, GROUP_STEPS = 8 };

LAYOUT_FUNCTION bool layout_is_float(enum weight_type type) {
    return type == TYPE_F32 || type == TYPE_F16 || type == TYPE_BF16;
}

/* Whether a block is 256 inputs with integer scales for its groups. */
LAYOUT_FUNCTION bool layout_is_wide(enum weight_type type) {
    return type == TYPE_Q4_K || type == TYPE_Q5_K || type == TYPE_Q6_K;
}

LAYOUT_FUNCTION int layout_values(enum weight_type type) {
    if (layout_is_float(type)) return type == TYPE_BF16 ? 2 : 1;
    return layout_is_wide(type) ? 256 : GROUP_VALUES;
}

LAYOUT_FUNCTION int layout_words(enum weight_type type) {
    switch (type) {
    case TYPE_F32:
    case TYPE_BF16:
        return 1;
    case TYPE_Q4_0:
        return 4;
    case TYPE_Q5_0:
        return 5;
    case TYPE_Q8_0:
        return 8;
    case TYPE_Q4_K:
        return 36;
    case TYPE_Q5_K:
        return 44;
    case TYPE_Q6_K:
        return 52;
    default:
        return 0;
    }
}

LAYOUT_FUNCTION bool layout_has_half(enum weight_type type) {
    return type != TYPE_F32 && type != TYPE_BF16 && type != TYPE_Q4_K && type != TYPE_Q5_K;
}

LAYOUT_FUNCTION int64_t layout_block_bytes(enum weight_type type) {
    return (int64_t)layout_words(type) * LINE_BYTES + (layout_has_half(type) ? LINE_BYTES / 2 : 0);
}

LAYOUT_FUNCTION int64_t layout_panel_bytes(enum weight_type type, int64_t cols) {
    return (cols + layout_values(type) - 1) / layout_values(type) * layout_block_bytes(type);
}

/* A weight is scale * (level - centre), less a minimum in Q4_K and Q5_K. Q8_0's level is its byte plus 128. */
LAYOUT_FUNCTION int layout_centre(enum weight_type type) {
    switch (type) {
    case TYPE_Q4_0:
        return 8;
    case TYPE_Q5_0:
        return 16;
    case TYPE_Q6_K:
        return 32;
    case TYPE_Q8_0:
        return 128;
    default:
        return 0;
    }
}
