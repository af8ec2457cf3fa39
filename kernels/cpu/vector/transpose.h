/* Between rows in memory and vectors that have a row in each lane. */
#pragma once

#include "kernels/cpu/vector/vector.h"

#if LANES == 16
#define ZIP_FRONTS 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_BACKS 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif LANES == 8
#define ZIP_FRONTS 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_BACKS 4, 12, 5, 13, 6, 14, 7, 15
#else
#define ZIP_FRONTS 0, 4, 1, 5
#define ZIP_BACKS 2, 6, 3, 7
#endif

INLINE void transpose(vuint lines[LANES]) {
    UNROLLED
    for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vuint zipped[LANES];
        UNROLLED
        for (int64_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = __builtin_shufflevector(lines[i], lines[i + LANES / 2], ZIP_FRONTS);
            zipped[2 * i + 1] = __builtin_shufflevector(lines[i], lines[i + LANES / 2], ZIP_BACKS);
        }
        UNROLLED
        for (int i = 0; i < LANES; i++) lines[i] = zipped[i];
    }
}

/* Lane i is the sum of the lanes of lines[i]. The lines are overwritten. */
INLINE vfloat sum_each(vfloat lines[LANES]) {
#if LANES == 16
    UNROLLED
    for (int64_t i = 0; i < LANES - 1; i++) {
        const vfloat a = lines[2 * i % LANES], b = lines[(2 * i + 1) % LANES];
        lines[i] = __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30) +
                   __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    }
    return lines[LANES - 2];
#elif LANES == 8
    return __builtin_shufflevector(sum_lanes_of_four(lines[0], lines[1], lines[2], lines[3]),
                                   sum_lanes_of_four(lines[4], lines[5], lines[6], lines[7]), 0, 1, 2, 3, 4, 5, 6, 7);
#else
    return sum_lanes_of_four(lines[0], lines[1], lines[2], lines[3]);
#endif
}

/* columns[d * stride][i] = rows[i][d] */
static inline void rows_to_columns(float *const rows[LANES], int64_t dim, vfloat *columns, int64_t stride) {
    int64_t d = 0;
    for (; d + LANES <= dim; d += LANES) {
        vuint lines[LANES];
        UNROLLED
        for (int i = 0; i < LANES; i++) lines[i] = load_words(rows[i] + d);
        transpose(lines);
        UNROLLED
        for (int i = 0; i < LANES; i++) columns[(d + i) * stride] = (vfloat)lines[i];
    }
    for (; d < dim; d++)
        for (int i = 0; i < LANES; i++) columns[d * stride][i] = rows[i][d];
}

/* rows[i][d] = (columns[d * stride] * factors)[i] */
static inline void columns_to_rows(const vfloat *columns, int64_t stride, vfloat factors, int64_t dim,
                                   float *const rows[LANES]) {
    int64_t d = 0;
    for (; d + LANES <= dim; d += LANES) {
        vuint lines[LANES];
        UNROLLED
        for (int i = 0; i < LANES; i++) lines[i] = (vuint)(columns[(d + i) * stride] * factors);
        transpose(lines);
        UNROLLED
        for (int i = 0; i < LANES; i++) store(rows[i] + d, (vfloat)lines[i]);
    }
    for (; d < dim; d++)
        for (int i = 0; i < LANES; i++) rows[i][d] = columns[d * stride][i] * factors[i];
}
