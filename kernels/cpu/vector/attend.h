/* Attention with an online softmax, a page of keys at a time. With few rows, lanes run along a head. */
#pragma once

#include "kernels/cpu/vector/attend_many.h"
#include "kernels/cpu/vector/rows.h"

/* The sums of FEW_ROWS rows fit in the registers. More rows take turns at each page, as long as that is faster than
 * giving each a lane: with AVX2, widening the page to floats would overflow L1. */
enum { FEW_ROWS = LANES == 16 ? 8 : 4, MAX_FEW = LANES == 4 ? FEW_ROWS : 16, FEW_SUMS = 2 * FEW_ROWS };
enum { MAX_TURNS = MAX_FEW / 4 };

/* scores[key][row], for FEW_SUMS / rows keys. Any `ahead` is prefetched, a step for each two vectors that it reads. */
INLINE void score_keys(enum cache_type type, int rows, const float *queries, int64_t dim, const uint8_t *const *keys,
                       float *scores, struct strip_ahead *ahead) {
    vfloat sums[FEW_SUMS] = {0};
    for (int64_t d = 0; d < dim; d += LANES) {
        vfloat widened[FEW_SUMS / 2];
        UNROLLED
        for (int k = 0; k < FEW_SUMS / rows; k += 2)
            if (ahead) prefetch(ahead->at), ahead->at += ahead->step;
        UNROLLED
        for (int64_t k = 0; k < FEW_SUMS / rows; k++) widened[k] = load_cached(type, keys[k], dim, d);
        UNROLLED
        for (int64_t r = 0; r < rows; r++) {
            vfloat query = load(queries + d * rows + r * LANES);
            PIN(query);
            UNROLLED
            for (int64_t k = 0; k < FEW_SUMS / rows; k++) sums[k * rows + r] += widened[k] * query;
        }
    }
    UNROLLED
    for (int i = 0; i < FEW_SUMS; i += LANES) store(scores + i, sum_each(sums + i));
}

/* The vectors of a value that are summed at once. */
INLINE int value_vectors(int rows) {
    return rows < FEW_ROWS ? 4 : 2;
}

/* totals = totals * keep + weights . values. It prefetches likewise; for `listed` keys, within each of those at `next`.
 */
INLINE void weigh_values(enum cache_type type, int rows, const struct attention *a, int first, int count,
                         const float *weights, vfloat keep, float *totals, struct strip_ahead *ahead, bool listed,
                         const struct kv_row *next) {
    const int64_t stored = attention_value_row(a), width = value_vectors(rows);
    const uint8_t *values = attention_value(a, first);
    for (int64_t d = 0; d < a->value_dim; d += width * LANES) {
        vfloat sums[FEW_SUMS];
        UNROLLED
        for (int64_t i = 0; i < width * rows; i++)
            sums[i] = load(totals + i / width * a->value_dim + d + i % width * LANES) * keep[i / width];
        for (int64_t k = 0; k < count; k++) {
            const uint8_t *value = listed ? a->listed[first + k].value : values + k * a->value_stride;
            vfloat widened[4];
            UNROLLED
            for (int64_t i = 0; i < width; i++) widened[i] = load_cached(type, value, stored, d + i * LANES);
            UNROLLED
            for (int i = 0; i < width; i += 2, ahead->at += listed ? 0 : ahead->step)
                prefetch(listed ? (uintptr_t)next[k].key + ahead->at : ahead->at);
            UNROLLED
            for (int64_t i = 0; i < width * rows; i++) sums[i] += widened[i % width] * weights[k * rows + i / width];
        }
        UNROLLED
        for (int64_t i = 0; i < width * rows; i++)
            store(totals + i / width * a->value_dim + d + i % width * LANES, sums[i]);
        if (listed) ahead->at += ahead->step;
    }
}

/* From scores[key][row] to their weights. Lane i of the vectors is for row i % rows. Returns what multiplies the sums
 * so far. */
INLINE vfloat weigh_scores(int rows, float *scores, int count, vfloat *largest, vfloat *sum) {
    vfloat higher = *largest;
    for (int i = count * rows; i % LANES; i++) scores[i] = -INFINITY;
    for (int i = 0; i < count * rows; i += LANES) higher = larger(higher, load(scores + i));
    UNROLLED
    for (int distance = rows; distance < LANES; distance *= 2) {
        vfloat swapped = higher;
        UNROLLED
        for (int i = 0; i < LANES; i++) swapped[i] = higher[i ^ distance];
        higher = larger(higher, swapped);
    }
    const vfloat keep = exponential(*largest - higher);
    vfloat total = *sum * keep;
    for (int i = 0; i < count * rows; i += LANES) {
        vfloat weights = exponential(load(scores + i) - higher);
        store(scores + i, weights);
        total += weights;
    }
    *largest = higher, *sum = total;
    return keep;
}

/* Hides the keys of a page that a token's causal mask or its window leaves out, in the `rows` rows from `row` on. */
INLINE void mask_scores(const struct attention *a, int row, int rows, int first, int count, float *scores) {
    for (int r = 0; r < rows; r++) {
        const int seen = (int)min64(row + r, a->tokens * a->heads - 1);
        for (int k = 0; k < min64(attention_row_start(a, seen) - first, count); k++) scores[k * rows + r] = -INFINITY;
        for (int k = (int)max64(attention_row_end(a, seen) - first, 0); k < count; k++)
            scores[k * rows + r] = -INFINITY;
    }
}

INLINE void finish_row(const struct attention *a, int row, const float *totals, float largest, float sum) {
    float *out = head_row(&a->outputs, a->heads, row), inverse = 1 / sum;
    for (int64_t d = 0; d < a->value_dim; d++) out[d] = totals[d] * inverse;
    if (a->log_sums.values) *head_row(&a->log_sums, a->heads, row) = largest + logf(sum);
}

/* Rows past the last repeat it. Prefetches are spread evenly, so that memory is never idle. They run half a page ahead,
 * from a page's keys to its values and on to the next keys, or a whole page where memory bounds the speed. */
INLINE void attend_few(enum cache_type type, int rows, bool listed, const struct attention *a) {
    const int last = a->tokens * a->heads - 1, turns = last / rows + 1, together = FEW_SUMS / rows;
    const int max_start = attention_row_start(a, last), min_end = attention_row_end(a, 0);
    const int end = attention_row_end(a, last);
    const int64_t all = (int64_t)turns * rows, share = a->value_stride / turns; /* of a key's prefetch, for a turn */
    const bool far = rows < FEW_ROWS;
    const int64_t key_step = ceil_div(a->key_stride * 2 * LANES, (int64_t)turns * a->key_dim);
    const int64_t value_step =
        ceil_div((far ? a->value_stride : a->key_stride) * 2 * LANES, (int64_t)turns * a->value_dim);
    float *queries = a->scratch, *totals = queries + all * a->key_dim; /* [turns][key_dim / LANES][rows][LANES] */
    float scores[MAX_TURNS][ATTENTION_PAGE * FEW_ROWS];
    vfloat largest[MAX_TURNS], sum[MAX_TURNS] = {0};
    for (int64_t r = 0; r < all; r++) {
        int row = (int)min64(r, last);
        float *query = queries + r / rows * rows * a->key_dim + r % rows * LANES;
        attention_gather_query(a, row, totals);
        for (int64_t d = 0; d < a->key_dim; d += LANES) store(query + d * rows, load(totals + d));
        for (int64_t i = r % rows; i < LANES; i += rows)
            largest[r / rows][i] = attention_opening(a, row, (float *)&sum[r / rows] + r % rows);
    }
    memset(totals, 0, sizeof(float) * all * a->value_dim);
    for (int first = attention_row_start(a, 0), count; first < end; first += count) {
        count = keys_in_page(first, end);
        const uint8_t *page = attention_key(a, first);
        const int following = !listed && first + count < attention_reach(a) ? first + count : first;
        struct strip_ahead ahead = {(uintptr_t)(far ? attention_key(a, following) : attention_value(a, first)),
                                    key_step};
        for (int64_t turn = 0; turn < turns; turn++)
            for (int k = 0; k < count; k += together) {
                const uint8_t *keys[FEW_SUMS / 2];
                UNROLLED
                for (int i = 0; i < together; i++) {
                    const int64_t key = min64(k + i, count - 1);
                    keys[i] = listed ? a->listed[first + key].key : page + key * a->key_stride;
                    if (listed)
                        prefetch_lines((uintptr_t)a->listed[first + key].value + turn * share,
                                       ceil_div(share, LINE_BYTES));
                }
                if (!listed && !far)
                    prefetch_lines(ahead.at + (turn * count + k) * share, ceil_div(together * share, LINE_BYTES));
                score_keys(type, rows, queries + turn * rows * a->key_dim, a->key_dim, keys,
                           scores[turn] + (int64_t)k * rows, far ? &ahead : NULL);
            }
        for (int turn = 0; (first < max_start || first + count > min_end) && turn < turns; turn++)
            mask_scores(a, turn * rows, rows, first, count, scores[turn]);
        const struct kv_row *next = listed ? a->listed + min64(first + count, end - count) : NULL;
        const uint8_t *second = far ? attention_value(a, following) : attention_key(a, following);
        ahead = (struct strip_ahead){listed ? 0 : (uintptr_t)second, value_step};
        for (int64_t turn = 0; turn < turns; turn++)
            weigh_values(type, rows, a, first, count, scores[turn],
                         weigh_scores(rows, scores[turn], count, &largest[turn], &sum[turn]),
                         totals + turn * rows * a->value_dim, &ahead, listed, next);
    }
    for (int r = 0; r <= last; r++) {
        float total = 0;
        for (int i = r % rows; i < LANES; i += rows) total += sum[r / rows][i];
        finish_row(a, r, totals + (int64_t)r * a->value_dim, largest[r / rows][r % rows], total);
    }
}

static void KERNEL(attend)(const struct attention *a) {
    const int rows = a->tokens * a->heads;
    if (rows > (a->type == CACHE_F16 ? MAX_FEW : FEW_ROWS) || a->resume || (a->listed && a->type != CACHE_F16) ||
        a->key_dim % LANES || a->value_dim % (2 * LANES))
        KERNEL(attend_many)(a);
    else if (a->listed)
        attend_few(CACHE_F16, FEW_ROWS, true, a);
    else if (a->type != CACHE_F16)
        attend_few(CACHE_Q8, FEW_ROWS, false, a);
    else if (rows <= 2 && a->value_dim % (4 * LANES) == 0)
        attend_few(CACHE_F16, 2, false, a);
    else if (FEW_ROWS == 8 && (rows - 1) % 8 < 4 &&
             a->value_dim % (4 * LANES) == 0) /* half of a turn of 8 would idle */
        attend_few(CACHE_F16, 4, false, a);
    else
        attend_few(CACHE_F16, FEW_ROWS, false, a);
}
