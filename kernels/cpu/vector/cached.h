/* Reading the KV cache's rows as vectors. */
#pragma once

#include "kernels/cpu/vector/tile.h"
#include "kernels/formats/blocks.h"

INLINE float cached_scale(const uint8_t *row, int64_t count, int64_t i) {
    uint16_t bits;
    memcpy(&bits, row + count + (uint64_t)i / CACHE_GROUP * 2, sizeof bits);
    return bfloat_to_float(bits);
}

/* From value `i` on, of a row of `count`. */
INLINE vfloat load_cached(enum cache_type type, const uint8_t *row, int64_t count, int64_t i) {
    if (type == CACHE_F16) return widen_halves(load_halves(row + 2 * i));
    return to_floats(widen_signed_bytes(row + i)) * cached_scale(row, count, i);
}

/* And its value. */
INLINE void prefetch_key(const struct attention *a, int key, int end) {
    if (key >= end) return;
    prefetch_lines((uintptr_t)attention_key(a, key), ceil_div(cache_row_bytes(a->type, a->key_dim), LINE_BYTES));
    if (a->values != a->keys)
        prefetch_lines((uintptr_t)attention_value(a, key),
                       ceil_div(cache_row_bytes(a->type, a->value_dim), LINE_BYTES));
}

INLINE void widen_row(enum cache_type type, const uint8_t *row, float *out, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store(out + i, load_cached(type, row, count, i));
    for (; i < count; i++)
        out[i] = type == CACHE_F16 ? load_half(row + 2 * i) : (float)(int8_t)row[i] * cached_scale(row, count, i);
}

static inline void KERNEL(from_cache)(enum cache_type type, const uint8_t *row, float *out, int64_t count) {
    if (type == CACHE_F16)
        widen_row(CACHE_F16, row, out, count);
    else
        widen_row(CACHE_Q8, row, out, count);
}
