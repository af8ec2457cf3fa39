/* What AMX's matmuls share. Their inputs lie anywhere, so a batch of tokens and columns is first copied into tiles. */
#pragma once

#include "kernels/cpu/amx/tiles.h"

/* The copy is on the stack, and stays in L2. */
enum { PACKED_TILES = 512, MAX_BATCH_TOKENS = 256 };

struct amx_batch {
    int first, tokens;
    int64_t first_block, blocks; /* of INPUT_BLOCK columns */
    int64_t stride;              /* in `packed`, from one tile of tokens to the next */
    bool add;
    const void *next; /* the weights that are read after this batch's */
    float *outputs[MAX_BATCH_TOKENS], factors[MAX_BATCH_TOKENS];
    float scales[PACKED_TILES * 4 + AMX_LINES]; /* INPUT_WIDE: [blocks][tokens], and zeros */
    amx_tile packed[PACKED_TILES];              /* [tokens / 16][the lines of a token] */
};

static void pack_wide(const struct wide_input *input, int t, struct amx_batch *batch) {
    amx_tile *tiles = batch->packed + t / AMX_LINES * batch->stride;
    for (int64_t b = 0; b < batch->blocks; b++, tiles += INPUT_BLOCK / LINE_BYTES) {
        UNROLLED
        for (int64_t i = 0; i < INPUT_BLOCK / LINE_BYTES; i++)
            tiles[i][t % AMX_LINES] = load_words(input[b].levels + i * LINE_BYTES);
        batch->scales[b * batch->tokens + t] = input[b].scale;
    }
}

/* Columns past the last are zeros. */
static void pack_bfloats(const uint8_t *input, int64_t bytes, int t, struct amx_batch *batch) {
    amx_tile *tiles = batch->packed + t / AMX_LINES * batch->stride;
    for (; bytes >= LINE_BYTES; bytes -= LINE_BYTES, input += LINE_BYTES) (*tiles++)[t % AMX_LINES] = load_words(input);
    if (!bytes) return;
    (*tiles)[t % AMX_LINES] = (vuint){0};
    memcpy(&(*tiles)[t % AMX_LINES], input, bytes);
}

static void pack_inputs(const struct matmul *p, struct amx_batch *batch) {
    const int64_t start = input_bytes(p->form, batch->first_block * INPUT_BLOCK);
    const int64_t bytes = min64(batch->stride * LINE_BYTES, input_bytes(p->form, p->matrix.cols) - start);
    for (int t = 0; t < batch->tokens; t++) {
        const uint8_t *input = matmul_input(p, batch->first + t) + start;
        if (p->form == INPUT_WIDE)
            pack_wide((const struct wide_input *)input, t, batch);
        else
            pack_bfloats(input, bytes, t, batch);
        batch->outputs[t] = matmul_output(p, batch->first + t);
        batch->factors[t] = matmul_factor(p, batch->first + t);
    }
    if (p->form == INPUT_WIDE) store(batch->scales + batch->blocks * batch->tokens, (vfloat){0});
}

INLINE const uint8_t *batch_weights(const struct matmul *p, int64_t row, int64_t block) {
    return panel_at(p, p->matrix.type, row) + layout_panel_bytes(p->matrix.type, block * INPUT_BLOCK);
}

/* Also fetches where the next tile's results go, since the rows of many tokens seldom fit in L2. */
INLINE void batch_store(const struct matmul *p, const struct amx_batch *batch, int token, int64_t row, vfloat first,
                        vfloat second) {
    float *out = batch->outputs[token] + row, factor = batch->factors[token];
    int64_t left = p->rows - row;
    if (left > TILE_ROWS) prefetch_lines((uintptr_t)(out + TILE_ROWS), 2);
    store_some(out, (batch->add ? load_some(out, left, 0) : (vfloat){0}) + first * factor, left);
    if ((left -= LANES) <= 0) return;
    store_some(out + LANES, (batch->add ? load_some(out + LANES, left, 0) : (vfloat){0}) + second * factor, left);
}

/* Batches are of even size. */
static void for_each_batch(const struct matmul *p, int max_tokens,
                           void (*matmul)(const struct matmul *p, struct amx_batch *batch)) {
    const int64_t lines = (p->form == INPUT_WIDE ? 1 : 2) * INPUT_BLOCK / LINE_BYTES;
    const int64_t all = ceil_div(p->matrix.cols, INPUT_BLOCK);
    const int tokens = (int)round_up(ceil_div(p->tokens, ceil_div(p->tokens, max_tokens)), AMX_PAIR);
    const int64_t blocks = ceil_div(all, ceil_div(all, PACKED_TILES / (tokens / AMX_LINES) / lines));
    struct amx_batch batch;
    amx_begin();
    for (batch.first_block = 0; batch.first_block < all; batch.first_block += blocks) {
        batch.blocks = min64(blocks, all - batch.first_block);
        batch.stride = batch.blocks * lines;
        batch.add = p->add || batch.first_block;
        const void *after =
            batch.first_block + blocks < all ? batch_weights(p, 0, batch.first_block + blocks) : p->next;
        for (batch.first = 0; batch.first < p->tokens; batch.first += tokens) {
            batch.tokens = (int)min64(tokens, p->tokens - batch.first);
            batch.next = batch.first + tokens < p->tokens || !after ? batch_weights(p, 0, batch.first_block) : after;
            pack_inputs(p, &batch);
            matmul(p, &batch);
        }
    }
    amx_end();
}

/* Two panels by one block of the batch's. Past the last turn, `row` is past the last row. */
struct turn {
    int64_t row, block;
    const uint8_t *panels[2]; /* from the batch's first block on. Past the last panel, the first is repeated */
    uintptr_t ahead[2]; /* those of the next rows. Whoever reads a line of a panel prefetches that line of these */
};

INLINE struct turn turn_at(const struct matmul *p, const struct amx_batch *batch, int64_t row) {
    if (row >= p->rows) return (struct turn){.row = row};
    const uint8_t *first = batch_weights(p, row, batch->first_block);
    const int64_t stride = layout_panel_bytes(p->matrix.type, p->matrix.cols);
    const uintptr_t ahead = (uintptr_t)(row + TILE_ROWS < p->rows ? first + 2 * stride : batch->next);
    return (struct turn){row, 0, {first, row + LANES < p->rows ? first + stride : first}, {ahead, ahead + stride}};
}

INLINE void turn_advance(const struct matmul *p, const struct amx_batch *batch, struct turn *turn) {
    if (++turn->block == batch->blocks) *turn = turn_at(p, batch, turn->row + TILE_ROWS);
}

/* Step `i` of `steps` takes its share of the bytes. A core stalls on more than a dozen prefetches in a row. */
INLINE void prefetch_share(uintptr_t start, int64_t bytes, int64_t i, int64_t steps) {
    const int64_t lines = ceil_div(bytes, LINE_BYTES);
    UNROLLED
    for (int64_t line = lines * i / steps; line < lines * (i + 1) / steps; line++) prefetch(start + line * LINE_BYTES);
    __asm__ volatile(""); /* or the compiler gathers them */
}
