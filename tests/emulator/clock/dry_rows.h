/* Rows that cross the bus in 16 bits, in a dry run: only the words after their values, which hold the routing. */
#pragma once

#include "kernels/half_rows.h"
#include "tests/emulator/sparse.h"

static inline void dry_pack_rows(struct half_rows shape, const float *from, float *packed) {
    sparse_copy(packed + shape.width / 2, 4 * half_rows_stride(shape), from + shape.width, 4 * shape.stride,
                4 * (shape.stride - shape.width), shape.rows);
}

static inline void dry_unpack_rows(struct half_rows shape, const float *packed, float *to) {
    sparse_copy(to + shape.width, 4 * shape.stride, packed + shape.width / 2, 4 * half_rows_stride(shape),
                4 * (shape.stride - shape.width), shape.rows);
}
