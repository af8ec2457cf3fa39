/* The tables behind the types whose nibbles or indices stand for values. C and CUDA kernels share this. */
#pragma once

#include "kernels/formats/layout.h"

/* An entry of IQ1 or IQ2 gives eight weights: byte j has weight j in its low nibble and weight j + 4 in its high one.
 * An entry of IQ3 gives four, in the low nibbles. codebook_entries.h lists the six codebooks in this order. */
enum {
    CODEBOOK_IQ1 = 0,
    CODEBOOK_IQ2_XXS = CODEBOOK_IQ1 + 2048,
    CODEBOOK_IQ2_XS = CODEBOOK_IQ2_XXS + 256,
    CODEBOOK_IQ2_S = CODEBOOK_IQ2_XS + 512,
    CODEBOOK_IQ3_XXS = CODEBOOK_IQ2_S + 1024,
    CODEBOOK_IQ3_S = CODEBOOK_IQ3_XXS + 256,
    CODEBOOK_ENTRIES = CODEBOOK_IQ3_S + 512,
};

extern const uint32_t codebook_entries[CODEBOOK_ENTRIES];

LAYOUT_FUNCTION int codebook_start(enum weight_type type) {
    return type == TYPE_IQ2_XXS   ? CODEBOOK_IQ2_XXS
           : type == TYPE_IQ2_XS  ? CODEBOOK_IQ2_XS
           : type == TYPE_IQ2_S   ? CODEBOOK_IQ2_S
           : type == TYPE_IQ3_XXS ? CODEBOOK_IQ3_XXS
           : type == TYPE_IQ3_S   ? CODEBOOK_IQ3_S
                                  : CODEBOOK_IQ1;
}

LAYOUT_FUNCTION int codebook_index_bits(enum weight_type type) {
    if (type == TYPE_IQ1_S || type == TYPE_IQ1_M) return 11;
    return type == TYPE_IQ2_S ? 10 : type == TYPE_IQ2_XS || type == TYPE_IQ3_S ? 9 : 8;
}

LAYOUT_FUNCTION int codebook_entry_weights(enum weight_type type) {
    return type == TYPE_IQ3_XXS || type == TYPE_IQ3_S ? 4 : 8;
}

#define LEVEL(value, place) ((uint64_t)(layout_centre(type) + (value)) << 8 * (place))
#define LEVELS(a, b, c, d, e, f, g, h)                                                                                 \
    (LEVEL(a, 0) | LEVEL(b, 1) | LEVEL(c, 2) | LEVEL(d, 3) | LEVEL(e, 4) | LEVEL(f, 5) | LEVEL(g, 6) | LEVEL(h, 7))

/* The levels of the nibbles 0 to 7, or of 8 to 15, a byte each. With a codebook, a nibble's top bit is the weight's
 * sign; in IQ1 it is the sign of the eighth that is added to -1, 0 or 1. */
LAYOUT_FUNCTION uint64_t nibble_levels(enum weight_type type, bool upper) {
    int s = upper ? -1 : 1;
    switch (type) {
    case TYPE_IQ4_NL:
    case TYPE_IQ4_XS:
        return upper ? LEVELS(1, 13, 25, 38, 53, 69, 89, 113) : LEVELS(-127, -104, -83, -65, -49, -35, -22, -10);
    case TYPE_MXFP4:
    case TYPE_NVFP4:
        return LEVELS(0, s, 2 * s, 3 * s, 4 * s, 6 * s, 8 * s, 12 * s);
    case TYPE_IQ3_XXS:
        return LEVELS(2 * s, 6 * s, 10 * s, 14 * s, 18 * s, 22 * s, 26 * s, 31 * s);
    case TYPE_IQ3_S:
        return LEVELS(s, 3 * s, 5 * s, 7 * s, 9 * s, 11 * s, 13 * s, 15 * s);
    case TYPE_IQ1_S:
    case TYPE_IQ1_M:
        return LEVELS(s - 8, s, s + 8, 0, 0, 0, 0, 0);
    case TYPE_IQ2_XXS:
    case TYPE_IQ2_XS:
    case TYPE_IQ2_S:
        return LEVELS(8 * s, 25 * s, 43 * s, 0, 0, 0, 0, 0);
    default:
        return 0;
    }
}

#undef LEVELS
#undef LEVEL

/* The whole number that a nibble stands for. */
LAYOUT_FUNCTION int nibble_value(enum weight_type type, int nibble) {
    return (int)(nibble_levels(type, nibble >= 8) >> nibble % 8 * 8 & 255) - layout_centre(type);
}

/* What multiplies a block's scale, so that its levels can be whole numbers. */
LAYOUT_FUNCTION float level_unit(enum weight_type type) {
    if (type == TYPE_MXFP4 || type == TYPE_NVFP4 || type == TYPE_IQ3_XXS) return 0.5F;
    return layout_has_codebook(type) && type != TYPE_IQ3_S ? 0.125F : 1;
}
