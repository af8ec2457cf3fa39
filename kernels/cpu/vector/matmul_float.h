/* Matmuls of F32, F16 and BF16 weights. They are widened in registers, with no unpacking. */
#pragma once

#include "kernels/cpu/vector/bfloats.h"
#include "kernels/cpu/vector/tile.h"

enum { FLOAT_TOKENS = LANES == 16 ? 8 : 6, FLOAT_BATCH_TOKENS = 240 };
enum { TILE_PANELS = TILE_ROWS / PANEL_ROWS, FLOAT_PREFETCH_BYTES = 4096 };

typedef vfloat float_sums[FLOAT_TOKENS][TILE_VECTORS];

#define EACH_FLOAT_SUM(tokens)                                                                                         \
    HOT_UNROLLED for (int t = 0; t < (tokens); t++) HOT_UNROLLED for (int v = 0; v < TILE_VECTORS; v++)

HOT_INLINE vfloat float_column(enum weight_type type, struct lanes lanes, int64_t col) {
    if (type == TYPE_F32) return (vfloat)lanes_line(lanes, col);
    if (type == TYPE_F16) return widen_halves(load_halves(lanes_tail_at(lanes, type) + col * layout_block_bytes(type)));
    vuint pairs = lanes_line(lanes, col >> 1);
    return (vfloat)(col & 1 ? pairs & 0xFFFF0000 : pairs << 16);
}

HOT_INLINE void add_column(enum weight_type type, const struct lanes *lanes, const uint8_t *const *inputs, int tokens,
                           int64_t col, float_sums sums) {
#ifdef BF16_DOT
    if (col & 1) return;
    vuint first = lanes_line(lanes[0], col >> 1), second = lanes_line(lanes[1], col >> 1);
    HOT_UNROLLED
    for (int t = 0; t < tokens; t++) {
        vuint pair = splat_word(inputs[t] + 2 * col);
        sums[t][0] = dot_bfloats(sums[t][0], first, pair);
        sums[t][1] = dot_bfloats(sums[t][1], second, pair);
    }
    (void)type;
#else
    vfloat weights[TILE_VECTORS];
    HOT_UNROLLED
    for (int v = 0; v < TILE_VECTORS; v++) weights[v] = float_column(type, lanes[v], col);
    EACH_FLOAT_SUM(tokens) sums[t][v] += weights[v] * ((const float *)inputs[t])[col];
#endif
}

/* What a tile prefetches: for each pair of columns, as many lines as each of its panels has. */
struct float_prefetch {
    uintptr_t at;
    int64_t apart, step; /* bytes from one panel's lines to the next panel's, and from pair to pair */
};

/* The next tile's bytes, in order. A matmul of one unit has no next tile, and runs a little ahead in its own panels. */
INLINE struct float_prefetch float_prefetch_of(const struct matmul *p, enum weight_type type, int64_t row,
                                               struct prefetch_cursor *cursor) {
    const int64_t pair = layout_panel_bytes(type, 2), panel = layout_panel_bytes(type, p->matrix.cols);
    if (p->rows > MATMUL_ROWS || p->next)
        return (struct float_prefetch){cursor_take(cursor, panel * TILE_PANELS), pair, pair * TILE_PANELS};
    return (struct float_prefetch){(uintptr_t)panel_at(p, type, row) + FLOAT_PREFETCH_BYTES,
                                   row + PANEL_ROWS < p->rows ? panel : 0, pair};
}

HOT_INLINE void matmul_float_tile(const struct matmul *p, enum weight_type type, int64_t row, int first, int tokens,
                                  struct float_prefetch ahead) {
    const int64_t pair_lines = layout_panel_bytes(type, 2) / LINE_BYTES;
    const int64_t pairs = p->matrix.cols / 2;
    struct lanes lanes[TILE_VECTORS];
    tile_all_lanes(p, type, row, lanes);
    const uint8_t *inputs[FLOAT_TOKENS];
    float_sums sums;
    HOT_UNROLLED
    for (int t = 0; t < tokens; t++) inputs[t] = matmul_input(p, first + t);
    EACH_FLOAT_SUM(tokens) sums[t][v] = (vfloat){0};
    for (int64_t pair = 0; pair < pairs; pair++, ahead.at += ahead.step) {
        HOT_UNROLLED
        for (int64_t panel = 0; panel < TILE_PANELS; panel++)
            prefetch_lines(ahead.at + panel * ahead.apart, pair_lines);
        add_column(type, lanes, inputs, tokens, 2 * pair, sums);
        add_column(type, lanes, inputs, tokens, 2 * pair + 1, sums);
    }
    if (p->matrix.cols % 2) add_column(type, lanes, inputs, tokens, 2 * pairs, sums);
    float_sums results;
    EACH_FLOAT_SUM(tokens) results[t][v] = sums[t][v];
#pragma GCC unroll 1
    for (int t = 0; t < tokens; t++) tile_store(p, first + t, row, results[t], TILE_VECTORS);
}

HOT_INLINE void matmul_floats(const struct matmul *p, enum weight_type type) {
    const int64_t bytes = layout_panel_bytes(type, p->matrix.cols) * TILE_PANELS;
    const int batch = batch_tokens(p, FLOAT_TOKENS, FLOAT_BATCH_TOKENS);
    for (int first = 0; first < p->tokens; first += batch) {
        int end = (int)min64(first + batch, p->tokens);
        struct prefetch_cursor cursor = cursor_start(p, type, bytes);
        for (int64_t row = 0; row < p->rows; row += TILE_ROWS) {
            struct float_prefetch ahead = float_prefetch_of(p, type, row, &cursor);
            for (int t = first, count; t < end; t += count) {
                int left = end - t;
                count = left >= FLOAT_TOKENS ? FLOAT_TOKENS : left >= 4 ? 4 : left >= 2 ? 2 : 1;
                if (count == FLOAT_TOKENS) matmul_float_tile(p, type, row, t, FLOAT_TOKENS, ahead);
                if (count == 4) matmul_float_tile(p, type, row, t, 4, ahead);
                if (count == 2) matmul_float_tile(p, type, row, t, 2, ahead);
                if (count == 1) matmul_float_tile(p, type, row, t, 1, ahead);
            }
        }
    }
}

static void KERNEL(matmul_bf16)(const struct matmul *p) {
    matmul_floats(p, TYPE_BF16);
}

#ifndef BF16_DOT
static void KERNEL(matmul_f16)(const struct matmul *p) {
    matmul_floats(p, TYPE_F16);
}

static void KERNEL(matmul_f32)(const struct matmul *p) {
    matmul_floats(p, TYPE_F32);
}
#endif
