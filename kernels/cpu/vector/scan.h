/* The scores of the indexer of sparse attention (DSA). Each lane is a head, so a key's values are broadcast. */
#pragma once

#include "kernels/cpu/vector/rows.h"
#include "kernels/cpu/vector/strip.h"

static void KERNEL(scan)(const struct scan *scan) {
    const int64_t dim = scan->dim, strips = ceil_div(scan->heads, STRIP_ROWS);
    float *queries = scan->scratch; /* [strips][dim][STRIP_ROWS] */
    float *weights = queries + strips * dim * STRIP_ROWS, *keys = weights + strips * STRIP_ROWS;
    for (int64_t head = 0; head < strips * STRIP_ROWS; head++) {
        float *column = queries + head / STRIP_ROWS * dim * STRIP_ROWS + head % STRIP_ROWS;
        for (int64_t i = 0; i < dim; i++)
            column[i * STRIP_ROWS] = head < scan->heads ? scan->queries[head * dim + i] : 0;
        weights[head] = head < scan->heads ? scan->weights[head] : 0;
    }
    for (int first = 0; first < scan->count; first += SCAN_KEYS) {
        int count = (int)min64(SCAN_KEYS, scan->count - first);
        vfloat products[SCAN_KEYS][2], sums[SCAN_KEYS] = {0};
        for (int k = 0; k < count; k++) {
            if (first + k + SCAN_KEYS < scan->count)
                prefetch_lines((uintptr_t)scan_key(scan, first + k + SCAN_KEYS), ceil_div(2 * dim, LINE_BYTES));
            widen_row(CACHE_F16, scan_key(scan, first + k), keys + k * dim, dim);
        }
        for (int64_t s = 0; s < strips; s++) {
            const vfloat *strip = (vfloat *)(queries + s * dim * STRIP_ROWS),
                         *own = (vfloat *)(weights + s * STRIP_ROWS);
            strip_matmul((struct strip_operands){keys, dim, 1, dim, strip, NULL, products[0], NULL}, count, 2);
            for (int k = 0; k < count; k++)
                sums[k] += larger(splat(0), products[k][0]) * own[0] + larger(splat(0), products[k][1]) * own[1];
        }
        for (int k = 0; k < count; k++) scan->scores[first + k] = sum_lanes(sums[k]);
    }
}
