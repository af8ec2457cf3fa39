/* From a block of an FP8 panel to floats. */
#pragma once

#include "kernels/cpu/vector/tile.h"

enum { HALF_LINE_BYTES = LINE_BYTES / 2 };

typedef int16_t vsigned_half __attribute__((vector_size(2 * LANES)));

/* Column `col` of a block, times E4M3_AS_HALF. Through FP32's own bits, the small values would be slow subnormals. */
INLINE vfloat fp8_column(struct lanes lanes, int64_t col) {
    vhalf pair = load_halves(lanes.block + (col >> 1) * HALF_LINE_BYTES + 2 * lanes.first);
    return widen_halves((vhalf)((vsigned_half)(col & 1 ? pair : pair << 8) >> 1) & 0xBF80);
}

INLINE vfloat fp8_scale(enum weight_type type, struct lanes lanes, int64_t group) {
    const uint8_t *tail = lanes.block + (int64_t)FP8_BLOCK * PANEL_ROWS;
    return (type == TYPE_FP8 ? (vfloat)splat_word(tail + 4 * group) : load(tail + 4 * lanes.first)) / E4M3_AS_HALF;
}
