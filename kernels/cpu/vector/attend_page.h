/* A page of keys and values in the form that attention's matmuls over many rows take: floats or, with BF16_DOT, words.
 *
 * A word of a key or a query has values d and d + LANES of a group, and one of the values or the weights has one of
 * each of two keys. Both dimensions are then multiples of 2 * LANES. */
#pragma once

#include "kernels/cpu/vector/cached.h"
#include "kernels/cpu/vector/strip.h"

struct page {
    int first, count;
    float *keys, *values;
    int64_t value_stride;
    vfloat *scores;
    struct strip_ahead next_keys, next_values; /* each step of the matmuls prefetches a little of the next page */
    int next_listed;                           /* the keys of a list's next page, if the matmuls are to prefetch them */
};

INLINE int keys_in_page(int first, int end) {
    return (int)min64(ATTENTION_PAGE - first % ATTENTION_PAGE, end - first);
}

/* Keys `k` and the next, or `k` twice if it is the last. */
INLINE void pair_keys(enum cache_type type, const struct attention *a, const struct page *page, int k) {
    const int64_t words = a->key_dim / 2, keys[2] = {page->first + k, page->first + min64(k + 1, page->count - 1)};
    const uint8_t *const rows[2] = {attention_key(a, (int)keys[0]), attention_key(a, (int)keys[1])};
    const int64_t key_dim = a->key_dim, shared = a->values == a->keys ? a->value_dim : 0;
    float *out = page->keys + k * words, *values = page->values + k / 2 * page->value_stride;
    for (int64_t d = 0; d < key_dim; d += STRIP_ROWS) {
        vuint both[2];
        UNROLLED
        for (int64_t i = 0; i < 2; i++) {
            both[i] =
                round_pair(load_cached(type, rows[i], key_dim, d), load_cached(type, rows[i], key_dim, d + LANES));
            store(out + i * words + d / 2, (vfloat)both[i]);
        }
        if (d >= shared) continue;
        store(values + d, (vfloat)((both[0] & 0xFFFF) | both[1] << 16));
        store(values + d + LANES, (vfloat)(both[0] >> 16 | (both[1] & 0xFFFF0000)));
    }
    if (shared) return;
    const uint8_t *first = attention_value(a, (int)keys[0]), *second = attention_value(a, (int)keys[1]);
    for (int64_t d = 0, dim = a->value_dim; d < dim; d += LANES)
        store(values + d, (vfloat)round_pair(load_cached(type, first, dim, d), load_cached(type, second, dim, d)));
}

/* For the matmuls of so many strips. Keys that are also values are spread over both. */
INLINE void aim_prefetches(const struct attention *a, struct page *page, int width, int strips, int end) {
    const int after = page->first + page->count;
    const int64_t steps = (int64_t)strips * (ATTENTION_PAGE / 8) / WORD_VALUES; /* at least, for each dimension */
    page->next_listed = width == LANES && a->listed ? (int)min64(ATTENTION_PAGE, end - after) : 0;
    page->next_keys = page->next_values = (struct strip_ahead){(uintptr_t)page->scores, 0};
    if (a->listed || after >= end) return;
    const int64_t key_steps = steps * (a->key_dim + (a->values == a->keys ? a->value_dim : 0));
    page->next_keys =
        (struct strip_ahead){(uintptr_t)attention_key(a, after), ceil_div(ATTENTION_PAGE * a->key_stride, key_steps)};
    page->next_values =
        a->values == a->keys
            ? (struct strip_ahead){page->next_keys.at + page->next_keys.step * steps * a->key_dim, page->next_keys.step}
            : (struct strip_ahead){(uintptr_t)attention_value(a, after),
                                   ceil_div(ATTENTION_PAGE * a->value_stride, steps * a->value_dim)};
}

INLINE void fill_page(const struct attention *a, struct page *page, int end) {
    for (int64_t k = 0; k < page->count; k++) {
        int key = page->first + (int)k;
        if (a->listed && !page->next_listed) prefetch_key(a, key + ATTENTION_PAGE, end);
        if (WORD_VALUES == 1) {
            KERNEL(from_cache)(a->type, attention_key(a, key), page->keys + k * a->key_dim, a->key_dim);
            if (page->values == page->keys) continue;
            KERNEL(from_cache)(a->type, attention_value(a, key), page->values + k * page->value_stride, a->value_dim);
        } else if (k % 2 == 0 && a->type == CACHE_F16) {
            pair_keys(CACHE_F16, a, page, (int)k);
        } else if (k % 2 == 0) {
            pair_keys(CACHE_Q8, a, page, (int)k);
        }
    }
}
