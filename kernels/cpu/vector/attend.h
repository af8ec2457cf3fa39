/* Attention with an online softmax, a page of keys at a time.
 *
 * With many rows, each lane is a row: both products are then broadcasts and FMAs, and the softmax needs no sum across
 * lanes. With few, lanes run along a head instead. */
#pragma once

#include "kernels/cpu/vector/rows.h"
#include "kernels/cpu/vector/strip.h"

enum { FEW_ROWS = LANES == 16 ? 8 : 4 };

/* The running softmax of up to STRIP_ROWS rows. */
struct strip {
    vfloat largest[2], sum[2];
    vint start[2], end[2];
    vfloat *queries, *outputs; /* [dim][vectors] */
    int most_start, least_end, most_end;
};

/* A page of keys and values as floats, with room for its scores. */
struct page {
    int first, count;
    float *keys, *values;
    int64_t value_stride;
    vfloat *scores;
};

INLINE void strip_add_page(const struct attention *a, struct strip *strip, const struct page *page, int vectors) {
    int count = (int)min64(page->count, strip->most_end - page->first);
    if (count <= 0) return;
    vfloat *scores = page->scores, keep[2];
    strip_multiply((struct strip_product){page->keys, a->key_dim, 1, a->key_dim, strip->queries, NULL, scores}, count,
                   vectors);
    for (int v = 0; v < vectors; v++) {
        for (int k = (int)max64(0, strip->least_end - page->first); k < count; k++)
            scores[k * vectors + v] = blend(page->first + k < strip->end[v], scores[k * vectors + v], splat(-INFINITY));
        for (int k = 0; k < min64(count, strip->most_start - page->first); k++)
            scores[k * vectors + v] =
                blend(page->first + k < strip->start[v], splat(-INFINITY), scores[k * vectors + v]);
        vfloat largest = strip->largest[v];
        for (int k = 0; k < count; k++) largest = larger(largest, scores[k * vectors + v]);
        keep[v] = exponential(strip->largest[v] - largest);
        vfloat sum = strip->sum[v] * keep[v];
        for (int k = 0; k < count; k++) sum += scores[k * vectors + v] = exponential(scores[k * vectors + v] - largest);
        strip->largest[v] = largest;
        strip->sum[v] = sum;
    }
    strip_multiply((struct strip_product){page->values, 1, page->value_stride, count, scores, keep, strip->outputs},
                   a->value_dim, vectors);
}

/* Lanes past the last row repeat it. */
static void strip_start(const struct attention *a, struct strip *strip, int first, int width) {
    int last = a->tokens * a->heads - 1;
    strip->most_start = attention_row_start(a, (int)min64(first + width - 1, last));
    strip->least_end = attention_row_end(a, first);
    strip->most_end = attention_row_end(a, (int)min64(first + width - 1, last));
    memset(strip->outputs, 0, sizeof(float) * a->value_dim * width);
    for (int i = 0; i < width; i++) {
        int row = (int)min64(first + i, last);
        attention_gather_query(a, row, (float *)strip->queries + i, width);
        strip->end[i / LANES][i % LANES] = attention_row_end(a, row);
        strip->start[i / LANES][i % LANES] = attention_row_start(a, row);
        strip->largest[i / LANES][i % LANES] = attention_opening(a, row, (float *)strip->sum + i);
        const float *before = head_row(&a->outputs, a->heads, row);
        for (int64_t d = 0; a->resume && d < a->value_dim; d++) ((float *)strip->outputs)[d * width + i] = before[d];
    }
}

INLINE void finish_row(const struct attention *a, int row, const float *totals, int64_t stride, float largest,
                       float sum) {
    float *out = head_row(&a->outputs, a->heads, row), inverse = 1 / sum;
    for (int64_t d = 0; d < a->value_dim; d++) out[d] = totals[d * stride] * inverse;
    if (a->log_sums.values) *head_row(&a->log_sums, a->heads, row) = largest + logf(sum);
}

INLINE int keys_in_page(int first, int end) {
    return (int)min64(ATTENTION_PAGE - first % ATTENTION_PAGE, end - first);
}

static void KERNEL(attend_many)(const struct attention *a) {
    const int rows = a->tokens * a->heads, width = rows <= LANES ? LANES : STRIP_ROWS;
    const int count = (int)ceil_div(rows, width), end = attention_row_end(a, rows - 1);
    struct strip strips[ATTENTION_ROWS / STRIP_ROWS];
    float *free_space = a->scratch;
    for (int s = 0; s < count; s++) {
        strips[s].queries = (vfloat *)free_space;
        strips[s].outputs = (vfloat *)(free_space + (int64_t)a->key_dim * width);
        free_space += (int64_t)(a->key_dim + a->value_dim) * width;
        strip_start(a, &strips[s], s * width, width);
    }
    bool latent = a->values == a->keys; /* a value is the start of its key */
    struct page page = {.scores = (vfloat *)free_space, .keys = free_space + (int64_t)ATTENTION_PAGE * width};
    page.values = latent ? page.keys : page.keys + (int64_t)ATTENTION_PAGE * a->key_dim;
    page.value_stride = latent ? a->key_dim : a->value_dim + LANES; /* a power of two would crowd few cache sets */
    for (page.first = attention_row_start(a, 0); page.first < end; page.first += page.count) {
        page.count = keys_in_page(page.first, end);
        for (int64_t k = 0; k < page.count; k++) {
            int key = page.first + (int)k;
            prefetch_key(a, key + ATTENTION_PAGE, end);
            KERNEL(from_cache)(a->type, attention_key(a, key), page.keys + k * a->key_dim, a->key_dim);
            if (latent) continue;
            KERNEL(from_cache)(a->type, attention_value(a, key), page.values + k * page.value_stride, a->value_dim);
        }
        for (int s = 0; s < count; s++) {
            if (width == LANES)
                strip_add_page(a, &strips[s], &page, 1);
            else
                strip_add_page(a, &strips[s], &page, 2);
        }
    }
    for (int row = 0; row < rows; row++) {
        const struct strip *strip = &strips[row / width];
        int i = row % width;
        finish_row(a, row, (const float *)strip->outputs + i, width, strip->largest[i / LANES][i % LANES],
                   strip->sum[i / LANES][i % LANES]);
    }
}

/* The scores of `rows` rows for two keys. */
INLINE void score_two_keys(enum cache_type type, int rows, const float *queries, int64_t dim,
                           const uint8_t *const keys[2], float (*scores)[ATTENTION_PAGE], int key) {
    vfloat sums[2][FEW_ROWS] = {0};
    for (int64_t d = 0; d < dim; d += LANES) {
        const vfloat two[2] = {load_cached(type, keys[0], dim, d), load_cached(type, keys[1], dim, d)};
        UNROLLED
        for (int64_t r = 0; r < rows; r++) {
            vfloat query = load(queries + d * rows + r * LANES);
            PIN(query);
            sums[0][r] += two[0] * query, sums[1][r] += two[1] * query;
        }
    }
    UNROLLED
    for (int r = 0; r < rows; r += 2) {
        quad four = sum_lanes_of_four(sums[0][r], sums[1][r], sums[0][r + 1], sums[1][r + 1]);
        memcpy(&scores[r][key], &four, 2 * sizeof(float));
        memcpy(&scores[r + 1][key], (const float *)&four + 2, 2 * sizeof(float));
    }
}

/* totals = totals * keep + weights . values. Prefetches as many bytes as it reads, from `ahead` on. */
INLINE void weigh_values(enum cache_type type, int rows, const struct attention *a, const uint8_t *values, int count,
                         float (*weights)[ATTENTION_PAGE], const float *keep, float *totals, uintptr_t ahead) {
    const int64_t stored = attention_value_row(a), step = a->value_stride * 2 * LANES / a->value_dim;
    for (int64_t d = 0; d < a->value_dim; d += (int64_t)2 * LANES) {
        vfloat sums[FEW_ROWS][2];
        UNROLLED
        for (int64_t i = 0; i < 2L * rows; i++)
            sums[i / 2][i % 2] = load(totals + i / 2 * a->value_dim + d + i % 2 * LANES) * keep[i / 2];
        for (int64_t k = 0; k < count; k++, ahead += step) {
            const uint8_t *value = values + k * a->value_stride;
            const vfloat two[2] = {load_cached(type, value, stored, d), load_cached(type, value, stored, d + LANES)};
            prefetch(ahead);
            UNROLLED
            for (int64_t i = 0; i < 2L * rows; i++) sums[i / 2][i % 2] += two[i % 2] * weights[i / 2][k];
        }
        UNROLLED
        for (int64_t i = 0; i < 2L * rows; i++)
            store(totals + i / 2 * a->value_dim + d + i % 2 * LANES, sums[i / 2][i % 2]);
    }
}

/* From a row's scores to its weights. Returns what multiplies the sums so far. */
INLINE float weigh_scores(float *scores, int count, float *largest, vfloat *sum) {
    vfloat highest = splat(*largest);
    for (int k = count; k % LANES; k++) scores[k] = -INFINITY;
    for (int k = 0; k < count; k += LANES) highest = larger(highest, load(scores + k));
    const float higher = largest_lane(highest), keep = higher == *largest ? 1 : expf(*largest - higher);
    *largest = higher;
    *sum *= keep;
    for (int k = 0; k < count; k += LANES) {
        vfloat weights = exponential(load(scores + k) - higher);
        store(scores + k, weights);
        *sum += weights;
    }
    return keep;
}

/* One token. Rows past the last repeat it. While a page's keys are read its values are prefetched, and while those are
 * read the next page's keys, so that memory is never idle. */
INLINE void attend_few(enum cache_type type, int rows, const struct attention *a) {
    const int end = attention_row_end(a, 0);
    float *queries = a->scratch, *totals = queries + (int64_t)rows * a->key_dim; /* [key_dim / LANES][rows][LANES] */
    float scores[FEW_ROWS][ATTENTION_PAGE], largest[FEW_ROWS], keep[FEW_ROWS];
    vfloat sum[FEW_ROWS] = {0};
    for (int64_t r = 0; r < rows; r++) {
        int row = (int)min64(r, a->heads - 1);
        attention_gather_query(a, row, totals, 1);
        for (int64_t d = 0; d < a->key_dim; d += LANES) store(queries + d * rows + r * LANES, load(totals + d));
        largest[r] = attention_opening(a, row, (float *)&sum[r]);
    }
    memset(totals, 0, sizeof(float) * rows * a->value_dim);
    for (int first = attention_row_start(a, 0), count; first < end; first += count) {
        count = keys_in_page(first, end);
        const uint8_t *keys = attention_key(a, first), *values = attention_value(a, first);
        for (int k = 0; k < count; k += 2) {
            const uint8_t *key = keys + k * a->key_stride;
            const uint8_t *const two[2] = {key, k + 1 < count ? key + a->key_stride : key};
            prefetch_lines((uintptr_t)values + k * a->value_stride, ceil_div(2 * a->value_stride, LINE_BYTES));
            score_two_keys(type, rows, queries, a->key_dim, two, scores, k);
        }
        for (int r = 0; r < rows; r++) keep[r] = weigh_scores(scores[r], count, &largest[r], &sum[r]);
        weigh_values(type, rows, a, values, count, scores, keep, totals,
                     (uintptr_t)(first + count < end ? attention_key(a, first + count) : keys));
    }
    for (int r = 0; r < a->heads; r++)
        finish_row(a, r, totals + (int64_t)r * a->value_dim, 1, largest[r], sum_lanes(sum[r]));
}

static void KERNEL(attend)(const struct attention *a) {
    if (a->tokens > 1 || a->heads > FEW_ROWS || a->resume || a->lists || a->key_dim % LANES ||
        a->value_dim % (2 * LANES))
        KERNEL(attend_many)(a);
    else if (a->type != CACHE_F16)
        attend_few(CACHE_Q8, FEW_ROWS, a);
    else if (a->heads > FEW_ROWS / 2)
        attend_few(CACHE_F16, FEW_ROWS, a);
    else
        attend_few(CACHE_F16, FEW_ROWS / 2, a);
}
