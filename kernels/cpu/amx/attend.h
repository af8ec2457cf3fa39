/* Attention on AMX's BF16 tiles, with an online softmax over blocks of keys.
 *
 * Scores come with a line for each key and a lane for each row, so the softmax needs no sum across lanes. Its weights
 * are then transposed, and the outputs have a line for each row. Scores are in powers of two. */
#pragma once

#include "kernels/cpu/amx/tiles.h"
#include "kernels/cpu/vector/cached.h"
#include "kernels/cpu/vector/transpose.h"

enum { BLOCK_KEYS = 128, KEY_GROUPS = BLOCK_KEYS / AMX_PAIR, KEY_TILES = BLOCK_KEYS / AMX_LINES };

/* The running softmax of 16 rows. */
struct amx_strip {
    vfloat largest, sum;
    vint start, end;
    int min_start, max_start, min_end, max_end;
    amx_tile *queries; /* [key_groups] */
    amx_tile *outputs; /* [value_vectors] */
};

/* A word of a key or a query has values d and d + 16 of a group. A word of the values has one of each of two keys. */
struct key_block {
    int first, count;
    int64_t key_groups, value_vectors;
    amx_tile *keys;    /* [KEY_TILES][key_groups] */
    amx_tile *values;  /* [KEY_GROUPS][value_vectors] */
    amx_tile *scores;  /* [2 strips][KEY_TILES] */
    amx_tile *weights; /* [2 strips][KEY_GROUPS] */
};

/* Lanes past the last row repeat it. `spare` has room for 16 queries. */
static void strip_start(const struct attention *a, struct amx_strip *strip, int first, float *spare) {
    const int last = (int)min64(first + LANES, (int64_t)a->tokens * a->heads) - 1;
    for (int i = 0; i < LANES; i++) {
        int row = (int)min64(first + i, last);
        float sum;
        attention_gather_query(a, row, spare + (int64_t)i * a->key_dim);
        strip->start[i] = attention_row_start(a, row);
        strip->end[i] = attention_row_end(a, row);
        strip->largest[i] = fmaxf(attention_opening(a, row, &sum) * LOG2_E, -FLT_MAX);
        strip->sum[i] = sum;
        const float *before = head_row(&a->outputs, a->heads, row);
        for (int64_t v = 0; v < a->value_dim / LANES; v++)
            strip->outputs[v][i] = a->resume ? load_words(before + v * LANES) : (vuint){0};
    }
    strip->min_start = strip->start[0], strip->max_start = strip->start[LANES - 1];
    strip->min_end = strip->end[0], strip->max_end = strip->end[LANES - 1];
    for (int64_t g = 0; g < a->key_dim / AMX_PAIR; g++) {
        amx_tile lines;
        UNROLLED
        for (int64_t i = 0; i < LANES; i++) {
            const float *query = spare + i * a->key_dim + g * AMX_PAIR;
            lines[i] = round_pair(load(query) * LOG2_E, load(query + LANES) * LOG2_E);
        }
        transpose(lines);
        memcpy(strip->queries[g], lines, sizeof lines);
    }
}

static void strip_finish(const struct attention *a, const struct amx_strip *strip, int first) {
    const vfloat inverses = 1 / strip->sum;
    for (int i = 0; i < LANES && first + i < a->tokens * a->heads; i++) {
        float *out = head_row(&a->outputs, a->heads, first + i);
        for (int64_t v = 0; v < a->value_dim / LANES; v++)
            store(out + v * LANES, (vfloat)strip->outputs[v][i] * inverses[i]);
        if (a->log_sums.values)
            *head_row(&a->log_sums, a->heads, first + i) = strip->largest[i] / LOG2_E + logf(strip->sum[i]);
    }
}

/* Up to a whole group, the last key is repeated. No row sees those. */
INLINE void fill_block(enum cache_type type, const struct attention *a, const struct key_block *block, int end) {
    const int64_t groups = block->key_groups, vectors = block->value_vectors;
    const int64_t key_dim = a->key_dim, stored = attention_value_row(a);
    for (int k = 0; k < round_up(block->count, AMX_PAIR); k += 2) {
        const uint8_t *values[2];
        for (int i = 0; i < 2; i++) {
            int key = block->first + (int)min64(k + i, block->count - 1);
            const uint8_t *row = attention_key(a, key);
            amx_tile *tiles = block->keys + k / AMX_LINES * groups;
            values[i] = attention_value(a, key);
            prefetch_key(a, key + ATTENTION_PAGE, end);
            for (int64_t g = 0; g < groups; g++)
                tiles[g][k % AMX_LINES + i] = round_pair(load_cached(type, row, key_dim, g * AMX_PAIR),
                                                         load_cached(type, row, key_dim, g * AMX_PAIR + LANES));
        }
        amx_tile *tiles = block->values + k / AMX_PAIR * vectors;
        for (int64_t v = 0; v < vectors; v++)
            tiles[v][k % AMX_PAIR / 2] = round_pair(load_cached(type, values[0], stored, v * LANES),
                                                    load_cached(type, values[1], stored, v * LANES));
    }
}

/* From the scores of `groups` groups of keys, to their weights. */
INLINE void strip_weigh(struct amx_strip *strip, const struct key_block *block, int groups, vfloat *restrict scores,
                        amx_tile *restrict weights) {
    const int count = groups * AMX_PAIR;
    for (int k = (int)max64(0, strip->min_end - block->first); k < count; k++)
        scores[k] = blend(block->first + k < strip->end, scores[k], splat(-INFINITY));
    for (int k = 0; k < min64(count, strip->max_start - block->first); k++)
        scores[k] = blend(block->first + k < strip->start, splat(-INFINITY), scores[k]);
    vfloat largest = strip->largest;
    for (int k = 0; k < count; k += 4)
        largest = larger(largest, larger(larger(scores[k], scores[k + 1]), larger(scores[k + 2], scores[k + 3])));
    const vfloat keep = exponential((strip->largest - largest) / LOG2_E);
    for (int i = 0; i < LANES; i++)
        for (int64_t v = 0; keep[i] != 1 && v < block->value_vectors; v++)
            strip->outputs[v][i] = (vuint)((vfloat)strip->outputs[v][i] * keep[i]);
    vfloat sum = {0};
    for (int g = 0; g < groups; g++, scores += AMX_PAIR) {
        amx_tile lines;
        UNROLLED
        for (int64_t i = 0; i < AMX_LINES; i++) {
            vfloat even = power_of_two(scores[2 * i] - largest, CUT_LOSS);
            vfloat odd = power_of_two(scores[2 * i + 1] - largest, CUT_LOSS);
            sum += even + odd;
            lines[i] = cut_pair(even, odd);
        }
        transpose(lines);
        UNROLLED
        for (int i = 0; i < AMX_LINES; i++) weights[g][i] = lines[i];
    }
    strip->largest = largest;
    strip->sum = strip->sum * keep + sum / CUT_LOSS;
}

/* One strip, or `two` that follow one another. */
INLINE void strips_add_block(struct amx_strip *strips, bool two, const struct key_block *block) {
    const int groups = (int)ceil_div(min64(block->count, strips[two].max_end - block->first), AMX_PAIR);
    if (groups <= 0 || strips->min_start >= block->first + block->count) return;
    for (int64_t g = 0; g < groups; g++) {
        amx_zero_sums();
        for (int64_t d = 0; d < block->key_groups; d++)
            AMX_ADD(bf16ps, AMX_STREAM, block->keys + 2 * g * block->key_groups + d, block->key_groups, AMX_LOAD,
                    strips->queries + d, two ? block->key_groups : 0);
        amx_store_sums(block->scores + 2 * g, 1, two ? KEY_TILES : 0);
    }
    for (int64_t s = 0; s <= two; s++)
        strip_weigh(strips + s, block, groups, (vfloat *)(block->scores + s * KEY_TILES),
                    block->weights + s * KEY_GROUPS);
    for (int64_t v = 0; v < block->value_vectors; v += 2) {
        amx_load_sums(strips->outputs + v, two ? block->value_vectors : 0, 1);
        for (int64_t g = 0; g < groups; g++)
            AMX_ADD(bf16ps, AMX_LOAD, block->weights + g, two ? KEY_GROUPS : 0, AMX_STREAM,
                    block->values + g * block->value_vectors + v, 1);
        amx_store_sums(strips->outputs + v, two ? block->value_vectors : 0, 1);
    }
}

/* Both dimensions are multiples of AMX_PAIR. */
static void KERNEL(attend_tiles)(const struct attention *a) {
    const int rows = a->tokens * a->heads, count = (int)ceil_div(rows, LANES), end = attention_row_end(a, rows - 1);
    struct key_block block = {.key_groups = a->key_dim / AMX_PAIR, .value_vectors = a->value_dim / LANES};
    block.keys = (amx_tile *)a->scratch;
    block.values = block.keys + KEY_TILES * block.key_groups;
    block.scores = block.values + KEY_GROUPS * block.value_vectors;
    block.weights = block.scores + (int64_t)2 * KEY_TILES;
    amx_tile *queries = block.weights + (int64_t)2 * KEY_GROUPS, *outputs = queries + count * block.key_groups;
    struct amx_strip strips[ATTENTION_ROWS / LANES];
    for (int s = 0; s < count; s++) {
        strips[s].queries = queries + s * block.key_groups;
        strips[s].outputs = outputs + s * block.value_vectors;
        strip_start(a, &strips[s], s * LANES, a->scratch);
    }
    amx_begin();
    for (block.first = attention_row_start(a, 0); block.first < end; block.first += block.count) {
        block.count = (int)min64(BLOCK_KEYS, end - block.first);
        if (a->type == CACHE_F16)
            fill_block(CACHE_F16, a, &block, end);
        else
            fill_block(CACHE_Q8, a, &block, end);
        for (int s = 0; s + 1 < count; s += 2) strips_add_block(strips + s, true, &block);
        if (count % 2) strips_add_block(strips + count - 1, false, &block);
    }
    amx_end();
    for (int s = 0; s < count; s++) strip_finish(a, &strips[s], s * LANES);
}
