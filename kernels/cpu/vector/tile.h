/* What all matmuls share: a tile of a few vectors of rows, the prefetch ahead of it, and writing its results. */
#pragma once

#include "kernels/cpu/vector/vector.h"
#include "kernels/formats/layout.h"

enum { TILE_VECTORS = LANES == 4 ? 4 : 2, TILE_ROWS = TILE_VECTORS * LANES, PANEL_VECTORS = PANEL_ROWS / LANES };

/* One vector's rows in one block of a panel: where its words and its halves begin within their lines. */
struct lanes {
    const uint8_t *block;
    int64_t first;
};

INLINE vuint lanes_line(struct lanes lanes, int64_t line) {
    return load_words(lanes.block + line * LINE_BYTES + 4 * lanes.first);
}

INLINE const uint8_t *lanes_tail_at(struct lanes lanes, enum weight_type type) {
    return lanes.block + (int64_t)layout_words(type) * LINE_BYTES + layout_scale_bytes(type) * lanes.first;
}

INLINE struct lanes lanes_after(struct lanes lanes, int64_t bytes) {
    return (struct lanes){lanes.block + bytes, lanes.first};
}

INLINE const uint8_t *panel_at(const struct matmul *p, enum weight_type type, int64_t row) {
    return (const uint8_t *)p->matrix.panels +
           (p->first_row + row) / PANEL_ROWS * layout_panel_bytes(type, p->matrix.cols);
}

/* Vector `v` of the tile at `row`. Past the last panel it repeats the first, and its results are dropped. */
INLINE struct lanes tile_lanes(const struct matmul *p, enum weight_type type, int64_t row, int64_t v) {
    if (PANEL_VECTORS > 1) return (struct lanes){panel_at(p, type, row), v * LANES};
    return (struct lanes){panel_at(p, type, row + v * LANES < p->rows ? row + v * LANES : row), 0};
}

INLINE void tile_all_lanes(const struct matmul *p, enum weight_type type, int64_t row, struct lanes *lanes) {
    UNROLLED
    for (int v = 0; v < TILE_VECTORS; v++) lanes[v] = tile_lanes(p, type, row, v);
}

INLINE void tile_store(const struct matmul *p, int token, int64_t row, const vfloat *sums, int vectors) {
    float *out = matmul_output(p, token), factor = matmul_factor(p, token);
    for (int v = 0; v < vectors && row < p->rows; v++, row += LANES) {
        vfloat before = p->add ? load_some(out + row, p->rows - row, 0) : (vfloat){0};
        store_some(out + row, before + sums[v] * factor, p->rows - row);
    }
}

INLINE void tile_prefetch_output(const struct matmul *p, int token, int64_t row) {
    for (int64_t r = row; r < min64(row + TILE_ROWS, p->rows); r += LINE_BYTES / sizeof(float))
        __builtin_prefetch(matmul_output(p, token) + r, 1);
}

/* Runs through the matmul's panels at a distance ahead of the reads, then on into `next`. The hardware's prefetchers
 * stop at each 4 KiB page, and cannot know where the next expert lies. */
struct prefetch_cursor {
    uintptr_t at, end, next;
};

INLINE struct prefetch_cursor cursor_start(const struct matmul *p, enum weight_type type, int64_t distance) {
    uintptr_t start = (uintptr_t)panel_at(p, type, 0);
    return (struct prefetch_cursor){.at = start + distance,
                                    .end = (uintptr_t)panel_at(p, type, p->rows + PANEL_ROWS - 1),
                                    .next = p->next ? (uintptr_t)p->next : start};
}

/* Returns the address of the next `bytes` to prefetch. */
INLINE uintptr_t cursor_take(struct prefetch_cursor *cursor, int64_t bytes) {
    if (cursor->at >= cursor->end) *cursor = (struct prefetch_cursor){.at = cursor->next, .end = UINTPTR_MAX};
    cursor->at += bytes;
    return cursor->at - bytes;
}

/* Into L2. The address may lie outside any object. */
INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2); // NOLINT(performance-no-int-to-ptr)
}

INLINE void prefetch_lines(uintptr_t address, int64_t lines) {
    for (int64_t i = 0; i < lines; i++) prefetch(address + i * LINE_BYTES);
}

/* For a matmul that the one before it has not prefetched. Lines that are there already cost a cycle each. */
INLINE void cursor_catch_up(const struct matmul *p, enum weight_type type, struct prefetch_cursor cursor) {
    uintptr_t start = (uintptr_t)panel_at(p, type, 0);
    prefetch_lines(start, (int64_t)((cursor.at < cursor.end ? cursor.at : cursor.end) - start) / LINE_BYTES);
}

/* How many tokens to take through the weights at a time, so that their inputs stay in L2. Batches are of even size. */
INLINE int batch_tokens(const struct matmul *p, int tile_tokens, int max) {
    int64_t fitting = min64(max, max64((384 << 10) / input_bytes(p->form, p->matrix.cols), (int64_t)4 * tile_tokens));
    return (int)round_up(ceil_div(p->tokens, ceil_div(p->tokens, fitting)), tile_tokens);
}
