/* The arguments of the indexer of sparse attention (DSA) on the CPU: one token's scores for a range of its KV entries.
 */
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/key_list.h"

enum { SCAN_KEYS = 48, SCAN_HEADS = 32 }; /* the most that a kernel takes at a time */

/* scores[i] = the sum over heads of weight * max(query . key of entry first + i, 0) */
struct scan {
    int heads, dim;
    const float *queries; /* [heads][dim] */
    const float *weights; /* [heads] */
    const uint8_t *keys;  /* F16 */
    const int32_t *pages;
    int ratio, first, count;
    float *scores;
    float *scratch; /* scan_scratch_floats, aligned to 64 bytes */
};

static inline int64_t scan_scratch_floats(int64_t heads, int64_t dim) {
    return round_up(heads, SCAN_HEADS) * (dim + 1) + SCAN_KEYS * dim;
}

static inline const uint8_t *scan_key(const struct scan *scan, int i) {
    return scan->keys + entry_row(scan->ratio, scan->pages, scan->first + i) * 2 * scan->dim;
}
