/* Attention for many rows, each in a lane: both matmuls are then broadcasts, and the softmax needs no sum across
 * lanes. */
#pragma once

#include "kernels/cpu/vector/attend_page.h"
#include "kernels/cpu/vector/transpose.h"

/* BF16 weights need only a rough exponential, which is cheapest of a score in powers of two. */
#ifdef BF16_DOT
#define SCORE_FACTOR LOG2_E
#define WEIGHT_FACTOR CUT_LOSS
#define WEIGHT_OF(score) power_of_two(score, WEIGHT_FACTOR)
#else
#define SCORE_FACTOR 1.0F
#define WEIGHT_FACTOR 1.0F
#define WEIGHT_OF(score) exponential(score)
#endif

/* The running softmax of up to STRIP_ROWS rows. Weights are relative to `largest`, which a later score may exceed. */
struct strip {
    vfloat largest[2], sum[2];
    vint start[2], end[2];
    vfloat *queries, *outputs; /* [dim][vectors] */
    int max_start, min_end, max_end;
};

/* A strip_matmul for one vector of rows. Between its tiles it prefetches the keys or the values of a list's next page.
 * A tile has as many sums as keep two BF16 units busy, or as the registers can address. */
INLINE void matmul_with_listed(const struct attention *a, const struct page *page, struct strip_operands p,
                               int64_t rows, bool values) {
    const int tile = LANES < 16 ? 8 : values ? 16 : 12;
    const int64_t lines = ceil_div(values ? a->value_stride : a->key_stride, LINE_BYTES);
    const struct kv_row *next = a->listed + page->first + page->count;
    int64_t done = 0, share = ceil_div(page->next_listed, max64(rows / tile, 1));
    for (int64_t k = 0; done + tile <= rows; done += tile) {
        for (int64_t end = min64(k + share, page->next_listed); k < end; k++)
            prefetch_lines((uintptr_t)(values ? next[k].value : next[k].key), lines);
        strip_tile(&p, done, tile, 1);
    }
    for (; done + 4 <= rows; done += 4) strip_tile(&p, done, 4, 1);
    for (; done < rows; done++) strip_tile(&p, done, 1, 1);
}

/* For `count` keys, with the causal mask and the window. `keep` gets what multiplies the outputs so far. */
INLINE void weigh_scores_of_strip(struct strip *strip, const struct page *page, int count, int vectors, vfloat *keep) {
    vfloat *scores = page->scores;
    for (int v = 0; v < vectors; v++) {
        for (int k = (int)max64(0, strip->min_end - page->first); k < count; k++)
            scores[k * vectors + v] = blend(page->first + k < strip->end[v], scores[k * vectors + v], splat(-INFINITY));
        for (int k = 0; k < min64(count, strip->max_start - page->first); k++)
            scores[k * vectors + v] =
                blend(page->first + k < strip->start[v], splat(-INFINITY), scores[k * vectors + v]);
        vfloat largest = strip->largest[v], sum = {0};
        for (int k = 0; k < count; k++) largest = larger(largest, scores[k * vectors + v]);
        keep[v] = exponential((strip->largest[v] - largest) / SCORE_FACTOR);
        for (int k = 0; k < count; k++) sum += scores[k * vectors + v] = WEIGHT_OF(scores[k * vectors + v] - largest);
        strip->largest[v] = largest;
        strip->sum[v] = strip->sum[v] * keep[v] + sum / WEIGHT_FACTOR;
        for (int k = 0; WORD_VALUES == 2 && k < count; k += 2)
            scores[k / 2 * vectors + v] =
                (vfloat)cut_pair(scores[k * vectors + v], k + 1 < count ? scores[(k + 1) * vectors + v] : (vfloat){0});
    }
}

/* The largest sum of a page's weights that leaves the outputs far from overflow. */
#define MAX_PAGE_WEIGHT 0x1p30F

/* Most pages are whole, unmasked, and have no score far above the earlier ones. Their BF16 weights are made in the
 * registers that hold the scores, with no search for a maximum. False, with the strip unchanged, for any other page. */
INLINE bool weigh_plain_page(struct strip *strip, const struct page *page, const struct strip_operands *keys) {
    enum { TILE = 8 };
    if (page->count < ATTENTION_PAGE || page->first + ATTENTION_PAGE > strip->min_end ||
        page->first <= strip->max_start)
        return false;
    vfloat sum[2] = {0};
    for (int64_t k = 0; k < ATTENTION_PAGE; k += TILE) {
        vfloat scores[2 * TILE];
        UNROLLED
        for (int i = 0; i < 2 * TILE; i++) scores[i] = -strip->largest[i % 2];
        strip_add_products(keys, k, TILE, 2, scores);
        UNROLLED
        for (int i = 0; i < TILE; i++) {
            const vfloat even = WEIGHT_OF(scores[i / 2 * 4 + i % 2]), odd = WEIGHT_OF(scores[i / 2 * 4 + i % 2 + 2]);
            sum[i % 2] += even + odd;
            page->scores[k + i] = (vfloat)cut_pair(even, odd);
        }
    }
    if (largest_int_lane(~(sum[0] + sum[1] < MAX_PAGE_WEIGHT) & 1)) return false;
    for (int v = 0; v < 2; v++) strip->sum[v] += sum[v] / WEIGHT_FACTOR;
    return true;
}

INLINE void strip_add_page(const struct attention *a, struct strip *strip, struct page *page, int vectors) {
    int count = (int)min64(page->count, strip->max_end - page->first);
    if (count <= 0) return;
    vfloat keep[2] = {splat(1), splat(1)};
    const int64_t words = a->key_dim / WORD_VALUES, steps = ceil_div(count, WORD_VALUES);
    struct strip_operands keys = {page->keys, words, 1, words, strip->queries, NULL, page->scores, NULL};
    struct strip_operands values = {page->values, 1,    page->value_stride, steps,
                                    page->scores, keep, strip->outputs,     NULL};
    if (vectors == 1 && a->listed) {
        matmul_with_listed(a, page, keys, count, false);
        weigh_scores_of_strip(strip, page, count, 1, keep);
        matmul_with_listed(a, page, values, a->value_dim, true);
        return;
    }
    keys.ahead = &page->next_keys, values.ahead = &page->next_values;
    if (WORD_VALUES == 1 || vectors == 1 || !weigh_plain_page(strip, page, &keys)) {
        strip_matmul(keys, count, vectors);
        weigh_scores_of_strip(strip, page, count, vectors, keep);
    }
    strip_matmul(values, a->value_dim, vectors);
}

/* Lanes past the last row repeat it. `spare` has room for LANES queries. */
static void strip_start(const struct attention *a, struct strip *strip, int first, int width, float *spare) {
    const int last = a->tokens * a->heads - 1, vectors = width / LANES;
    strip->max_start = attention_row_start(a, (int)min64(first + width - 1, last));
    strip->min_end = attention_row_end(a, first);
    strip->max_end = attention_row_end(a, (int)min64(first + width - 1, last));
    if (!a->resume) memset(strip->outputs, 0, sizeof(float) * a->value_dim * width);
    for (int v = 0; v < vectors; v++) {
        float *queries[LANES], *before[LANES];
        for (int i = 0; i < LANES; i++) {
            int row = (int)min64(first + v * LANES + i, last);
            attention_gather_query(a, row, queries[i] = spare + (int64_t)i * a->key_dim);
            before[i] = head_row(&a->outputs, a->heads, row);
            strip->end[v][i] = attention_row_end(a, row);
            strip->start[v][i] = attention_row_start(a, row);
            strip->largest[v][i] =
                fmaxf(attention_opening(a, row, (float *)&strip->sum[v] + i) * SCORE_FACTOR, -FLT_MAX);
        }
        rows_to_columns(queries, a->key_dim, strip->queries + v, vectors);
        if (a->resume) rows_to_columns(before, a->value_dim, strip->outputs + v, vectors);
    }
    const int64_t group = width; /* vectors, for LANES values of each row */
    for (int64_t i = 0; WORD_VALUES == 2 && i < (int64_t)a->key_dim / 2 * (width / LANES); i++) {
        const vfloat *low = strip->queries + i + i / group * group;
        strip->queries[i] = (vfloat)round_pair(low[0] * SCORE_FACTOR, low[group] * SCORE_FACTOR);
    }
}

/* Lanes past the last row go to `spare`. */
static void strip_finish(const struct attention *a, const struct strip *strip, int first, int width, float *spare) {
    const int rows = a->tokens * a->heads, vectors = width / LANES;
    for (int v = 0; v < vectors && first < rows; v++, first += LANES) {
        float *outputs[LANES];
        for (int i = 0; i < LANES; i++)
            outputs[i] = first + i < rows ? head_row(&a->outputs, a->heads, first + i) : spare;
        columns_to_rows(strip->outputs + v, vectors, 1 / strip->sum[v], a->value_dim, outputs);
        for (int i = 0; a->log_sums.values && i < LANES && first + i < rows; i++)
            *head_row(&a->log_sums, a->heads, first + i) = strip->largest[v][i] / SCORE_FACTOR + logf(strip->sum[v][i]);
    }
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
    }
    for (int s = 0; s < count; s++) strip_start(a, &strips[s], s * width, width, free_space);
    bool latent = WORD_VALUES == 1 && a->values == a->keys; /* a value is the start of its key */
    struct page page = {.scores = (vfloat *)free_space, .keys = free_space + (int64_t)ATTENTION_PAGE * width};
    page.values = latent ? page.keys : page.keys + (int64_t)ATTENTION_PAGE * a->key_dim / WORD_VALUES;
    page.value_stride = latent ? a->key_dim : a->value_dim + LANES; /* a power of two would crowd few cache sets */
    for (page.first = attention_row_start(a, 0); page.first < end; page.first += page.count) {
        page.count = keys_in_page(page.first, end);
        aim_prefetches(a, &page, width, count, attention_reach(a));
        fill_page(a, &page, attention_reach(a));
        for (int s = 0; s < count; s++) {
            if (width == LANES)
                strip_add_page(a, &strips[s], &page, 1);
            else
                strip_add_page(a, &strips[s], &page, 2);
        }
    }
    for (int s = 0; s < count; s++) strip_finish(a, &strips[s], s * width, width, free_space);
}
