/* Packs and unpacks a row with the table's kernels, a part at a time, which stays in L1. */
#include "kernels/cpu/half_rows.h"

#include "kernels/arithmetic.h"
#include "kernels/formats/half.h"

enum { PART = 1024, LANES = 8 };

/* As bits, so that a NaN is the largest. */
static uint32_t largest_bits(const float *values, int64_t count) {
    int32_t of_lanes[LANES] = {0}, largest = 0;
    for (int64_t first = 0; first < count; first += LANES)
        for (int i = 0; i < LANES; i++) {
            int32_t bits = (int32_t)(float_bits(values[first + i]) & INT32_MAX);
            of_lanes[i] = bits > of_lanes[i] ? bits : of_lanes[i];
        }
    for (int i = 0; i < LANES; i++) largest = of_lanes[i] > largest ? of_lanes[i] : largest;
    return largest;
}

void half_row_pack(const struct cpu_kernels *kernels, struct half_rows shape, const float *row, float *packed) {
    float factor = float_from_bits(half_rows_factor_bits(largest_bits(row, shape.width)));
    for (int64_t first = 0; first < shape.width; first += PART) {
        int64_t count = min64(PART, shape.width - first);
        float scaled[PART];
        memset(scaled, 0, count * sizeof *scaled);
        kernels->accumulate(row + first, 1 / factor, scaled, count);
        kernels->to_cache(CACHE_F16, scaled, (uint8_t *)(packed + first / 2), count);
    }
    memcpy(packed + shape.width / 2, row + shape.width, (shape.stride - shape.width) * sizeof *row);
    packed[half_rows_factor_at(shape)] = factor;
}

void half_row_unpack(const struct cpu_kernels *kernels, struct half_rows shape, const float *packed, float *row,
                     bool add) {
    for (int64_t first = 0; first < shape.width; first += PART) {
        int64_t count = min64(PART, shape.width - first);
        float scaled[PART];
        kernels->from_cache(CACHE_F16, (const uint8_t *)(packed + first / 2), scaled, count);
        if (!add) memset(row + first, 0, count * sizeof *row);
        kernels->accumulate(scaled, packed[half_rows_factor_at(shape)], row + first, count);
    }
    memcpy(row + shape.width, packed + shape.width / 2, (shape.stride - shape.width) * sizeof *row);
}
