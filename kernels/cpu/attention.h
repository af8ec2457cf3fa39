/* The arguments of attention on the CPU: query rows that share one head of keys and values, over a span of them. */
#pragma once

#include <stdbool.h>

#include "kernels/arithmetic.h"
#include "kernels/head_rows.h"

enum { ATTENTION_PAGE = 64, ATTENTION_ROWS = 128 };

/* Row r is head r % heads of token r / heads. */
struct attention {
    int tokens, heads; /* at most ATTENTION_ROWS rows */
    int key_dim, value_dim;
    float scale;

    /* A query is its first key_dim - tail_dim values from `queries`, then tail_dim from `tails`. */
    struct head_rows queries, tails;
    int tail_dim;

    /* F16. Key k is at keys + pages[k / 64] * page_stride + k % 64 * key_stride, and its value likewise. */
    const uint16_t *keys, *values;
    const int32_t *pages;
    int64_t page_stride, key_stride, value_stride;
    int first_key, end_key; /* first_key is a multiple of ATTENTION_PAGE */
    int position;           /* token t sees keys up to position + t, and at least one unless `resume` */

    struct head_rows outputs;  /* the softmax-weighted mean of the values */
    struct head_rows log_sums; /* optional: the log of the softmax's denominator */
    bool resume;               /* both hold the results over other keys, which these join */

    float *scratch; /* attention_scratch_floats, aligned to 64 bytes */
};

static inline int64_t attention_scratch_floats(int64_t key_dim, int64_t value_dim) {
    return (ATTENTION_ROWS + ATTENTION_PAGE) * (key_dim + value_dim + ATTENTION_PAGE);
}

static inline float *head_row(const struct head_rows *rows, int heads, int row) {
    return rows->values + row / heads * rows->token_stride + row % heads * rows->head_stride;
}

/* Writes a row's query, times the scale, to out[0], out[stride] and so on. */
static inline void attention_gather_query(const struct attention *a, int row, float *out, int64_t stride) {
    int64_t front = a->key_dim - a->tail_dim;
    const float *query = head_row(&a->queries, a->heads, row);
    for (int64_t d = 0; d < front; d++) out[d * stride] = query[d] * a->scale;
    if (!a->tail_dim) return;
    const float *tail = head_row(&a->tails, a->heads, row);
    for (int64_t d = 0; d < a->tail_dim; d++) out[(front + d) * stride] = tail[d] * a->scale;
}

/* The end of the keys that a row sees. */
static inline int attention_row_end(const struct attention *a, int row) {
    return (int)min64(a->end_key, a->position + row / a->heads + 1);
}

static inline int64_t attention_page_offset(const struct attention *a, int key) {
    return a->pages[key / ATTENTION_PAGE] * a->page_stride;
}
