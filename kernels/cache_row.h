/* How the KV cache holds one head's key or value for one token. */
#pragma once

#include "kernels/formats/layout.h"

/* A row of CACHE_Q8 is a signed byte for each value, and then a BF16 scale for each CACHE_GROUP of them. */
enum cache_type { CACHE_F16, CACHE_Q8 };
enum { CACHE_GROUP = 32 };

static inline const char *cache_type_name(enum cache_type type) {
    return type == CACHE_F16 ? "f16" : "q8_0";
}

LAYOUT_FUNCTION int cache_row_bytes(enum cache_type type, int values) {
    return type == CACHE_F16 ? 2 * values : (values + 2 * ((values + CACHE_GROUP - 1) / CACHE_GROUP) + 7) / 8 * 8;
}

/* The BF16 at or above a float that is not negative, so that no level passes 127. NaN stays NaN. */
LAYOUT_FUNCTION uint16_t cache_scale(uint32_t float_bits) {
    return (uint16_t)(((float_bits < 0x7FC00000U ? float_bits : 0x7FC00000U) + 0xFFFF) >> 16);
}
