/* The arguments of attention on the CPU: query rows that share one head of keys and values, over a span of them. */
#pragma once

#include <float.h>
#include <stdbool.h>

#include "kernels/arithmetic.h"
#include "kernels/cache_row.h"
#include "kernels/head_rows.h"
#include "kernels/key_list.h"

enum { ATTENTION_PAGE = 64, ATTENTION_ROWS = 128 };

struct kv_row {
    const uint8_t *key, *value;
};

/* Row r is head r % heads of token r / heads. */
struct attention {
    int tokens, heads; /* at most ATTENTION_ROWS rows */
    int key_dim, value_dim;
    float scale;

    /* A query is its first key_dim - tail_dim values from `queries`, then tail_dim from `tails`. */
    struct head_rows queries, tails;
    int tail_dim;

    /* Key k is at keys + pages[k / 64] * page_stride + k % 64 * key_stride, and its value likewise. Where `values` is
     * `keys`, a value is the start of its key. */
    enum cache_type type;
    const uint8_t *keys, *values;
    const int32_t *pages;
    int64_t page_stride, key_stride, value_stride;
    int first_key, end_key;
    int position;       /* token t sees keys up to position + t */
    int window;         /* if not 0, only the last so many of those */
    const float *sinks; /* optional [heads]: one more score, whose value is zero */

    struct head_rows outputs;  /* the softmax-weighted mean of the values; anything, for a row that sees no key */
    struct head_rows log_sums; /* optional: the log of the softmax's denominator */
    bool resume;               /* both hold the results over other keys, which these join */

    float *scratch; /* attention_scratch_floats, aligned to 64 bytes */

    /* Optional, for sparse attention of one token: key k and its value are then at listed[k]. It goes on for a page
     * past end_key, or to the token's position. */
    const struct kv_row *listed;

    bool goes_on; /* this thread's next keys are those from end_key on, so they are worth prefetching */
};

static inline int64_t attention_scratch_floats(int64_t key_dim, int64_t value_dim) {
    return (ATTENTION_ROWS + ATTENTION_PAGE) * (key_dim + value_dim + ATTENTION_PAGE);
}

static inline float *head_row(const struct head_rows *rows, int heads, int row) {
    return rows->values + row / heads * rows->token_stride + row % heads * rows->head_stride;
}

/* Writes a row's query, times the scale. */
static inline void attention_gather_query(const struct attention *a, int row, float *restrict out) {
    int64_t front = a->key_dim - a->tail_dim;
    const float *query = head_row(&a->queries, a->heads, row);
    for (int64_t d = 0; d < front; d++) out[d] = query[d] * a->scale;
    if (!a->tail_dim) return;
    const float *tail = head_row(&a->tails, a->heads, row);
    for (int64_t d = 0; d < a->tail_dim; d++) out[front + d] = tail[d] * a->scale;
}

/* The first key that a row sees. */
static inline int attention_row_start(const struct attention *a, int row) {
    return (int)max64(a->first_key, a->window ? a->position + row / a->heads + 1 - a->window : 0);
}

/* The end of the keys that a row sees. */
static inline int attention_row_end(const struct attention *a, int row) {
    return (int)min64(a->end_key, a->position + row / a->heads + 1);
}

/* The end of the keys that are worth prefetching. */
static inline int attention_reach(const struct attention *a) {
    return a->goes_on ? a->position + a->tokens : attention_row_end(a, a->tokens * a->heads - 1);
}

static inline const uint8_t *attention_key(const struct attention *a, int key) {
    if (a->listed) return a->listed[key].key;
    return a->keys + a->pages[key / ATTENTION_PAGE] * a->page_stride + key % ATTENTION_PAGE * a->key_stride;
}

static inline const uint8_t *attention_value(const struct attention *a, int key) {
    if (a->listed) return a->listed[key].value;
    return a->values + a->pages[key / ATTENTION_PAGE] * a->page_stride + key % ATTENTION_PAGE * a->value_stride;
}

/* The values in the row of the KV cache that a value is read from. */
static inline int attention_value_row(const struct attention *a) {
    return a->values == a->keys ? a->key_dim : a->value_dim;
}

/* Where a row's softmax starts: its largest score, and the sum of the weights relative to that. */
static inline float attention_opening(const struct attention *a, int row, float *sum) {
    *sum = a->resume || a->sinks;
    return a->resume ? *head_row(&a->log_sums, a->heads, row) : a->sinks ? a->sinks[row % a->heads] : -FLT_MAX;
}

/* Turns attention over the KV cache into attention over a token's key list, whose last key is at `position`. `rows` has
 * room for that list. */
static inline void attention_use_list(struct attention *a, const struct key_lists *lists,
                                      const struct key_list_token *token, struct kv_row *rows) {
    int end = (int)min64(a->end_key + ATTENTION_PAGE, a->position + 1);
    for (int k = a->first_key; !lists->block && k < end; k++)
        rows[k].key = rows[k].value = key_list_row(lists, token, k, NULL);
    for (int k = a->first_key; lists->block && k < end;) {
        int position = list_position(lists, token, k);
        int64_t count =
            min64(min64(lists->block - k % lists->block, ATTENTION_PAGE - position % ATTENTION_PAGE), end - k);
        const uint8_t *key = attention_key(a, position), *value = attention_value(a, position);
        for (int64_t i = 0; i < count; i++)
            rows[k++] = (struct kv_row){key + i * a->key_stride, value + i * a->value_stride};
    }
    a->listed = rows;
}

/* Whether a kernel with BF16 products takes these rows, given that it takes `min` that share a page of keys. A list's
 * keys are converted for one token anyway, so there fewer are enough. */
static inline bool attention_fills_tile(const struct attention *a, int min) {
    return a->tokens * a->heads >= (a->listed ? min / 2 + 1 : min);
}
