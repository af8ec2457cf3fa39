/* Matmuls of small FP32 matrices, one of which is a strip: one or two vectors wide. */
#pragma once

#include "kernels/cpu/vector/bfloats.h"
#include "kernels/cpu/vector/tile.h"

enum { STRIP_ROWS = 2 * LANES };

/* With BF16 products, each float of a and b is a word with two steps' values. */
#ifdef BF16_DOT
enum { WORD_VALUES = 2 };
#define STRIP_ADD(sum, a, b) ((sum) = dot_bfloats(sum, splat_word(a), (vuint)(b)))
#else
enum { WORD_VALUES = 1 };
#define STRIP_ADD(sum, a, b) ((sum) += *(a) * (b))
#endif

/* What to prefetch with each step of a tile. */
struct strip_ahead {
    uintptr_t at, step;
};

/* c[i] = c[i] * keep + the sum over k of a[i * a_row + k * a_step] * b[k], where rows of b and c are `vectors` wide.
 * Without `keep`, c starts at zero. */
struct strip_operands {
    const float *a;
    int64_t a_row, a_step, steps;
    const vfloat *b, *keep;
    vfloat *c;
    struct strip_ahead *ahead; /* optional */
};

/* Adds the products of `rows` rows of a, from `first` on, to `sums`. */
INLINE void strip_add_products(const struct strip_operands *p, int64_t first, int rows, int vectors, vfloat *sums) {
    const float *a = p->a + first * p->a_row;
    for (int64_t k = 0; k < p->steps; k++, a += p->a_step) {
        if (p->ahead) prefetch(p->ahead->at += p->ahead->step);
        UNROLLED
        for (int i = 0; i < rows * vectors; i++)
            STRIP_ADD(sums[i], a + i / vectors * p->a_row, p->b[k * vectors + i % vectors]);
    }
}

INLINE void strip_tile(const struct strip_operands *p, int64_t first, int rows, int vectors) {
    vfloat sums[16], *c = p->c + first * vectors;
    UNROLLED
    for (int i = 0; i < rows * vectors; i++) sums[i] = p->keep ? c[i] * p->keep[i % vectors] : (vfloat){0};
    strip_add_products(p, first, rows, vectors, sums);
    UNROLLED
    for (int i = 0; i < rows * vectors; i++) c[i] = sums[i];
}

INLINE void strip_matmul(struct strip_operands p, int64_t rows, int vectors) {
    const int tile = LANES == 8 && vectors == 2 ? 6 : 8;
    int64_t i = 0;
    for (; i + tile <= rows; i += tile) strip_tile(&p, i, tile, vectors);
    for (; i + 2 <= rows; i += 2) strip_tile(&p, i, 2, vectors);
    if (i < rows) strip_tile(&p, i, 1, vectors);
}
