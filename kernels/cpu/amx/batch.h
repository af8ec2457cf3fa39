/* What AMX's products share. Their inputs lie anywhere, so a batch of tokens and columns is first copied into tiles. */
#pragma once

#include "kernels/cpu/amx/tiles.h"

/* The copy is on the stack, and stays in L2. */
enum { PACKED_TILES = 640, MOST_BATCH_TOKENS = 256, AHEAD_BYTES = 8192 };

struct batch {
    int first, tokens;
    int64_t first_block, blocks; /* of INPUT_BLOCK columns */
    int64_t stride;              /* in `packed`, from one tile of tokens to the next */
    bool add;
    const void *next; /* the weights that are read after this batch's */
    float *outputs[MOST_BATCH_TOKENS], factors[MOST_BATCH_TOKENS];
    amx_tile packed[PACKED_TILES]; /* [tokens / 16][blocks][the lines of a block] */
};

/* Columns past the last are zeros. */
static void pack_inputs(const struct product *p, struct batch *batch) {
    const int64_t start = input_bytes(p->form, batch->first_block * INPUT_BLOCK);
    const int64_t bytes = min64(batch->stride * LINE_BYTES, input_bytes(p->form, p->matrix.cols) - start);
    for (int t = 0; t < batch->tokens; t++) {
        const uint8_t *input = product_input(p, batch->first + t) + start;
        amx_tile *tiles = batch->packed + t / AMX_LINES * batch->stride;
        int64_t line = 0;
        for (; line < bytes / LINE_BYTES; line++) tiles[line][t % AMX_LINES] = load_words(input + line * LINE_BYTES);
        if (bytes % LINE_BYTES) {
            tiles[line][t % AMX_LINES] = (vuint){0};
            memcpy(&tiles[line][t % AMX_LINES], input + line * LINE_BYTES, bytes % LINE_BYTES);
        }
        batch->outputs[t] = product_output(p, batch->first + t);
        batch->factors[t] = product_factor(p, batch->first + t);
    }
}

INLINE const uint8_t *batch_weights(const struct product *p, int64_t row, int64_t block) {
    return panel_at(p, p->matrix.type, row) + layout_panel_bytes(p->matrix.type, block * INPUT_BLOCK);
}

INLINE void batch_store(const struct product *p, const struct batch *batch, int token, int64_t row, vfloat sums) {
    float *out = batch->outputs[token] + row;
    vfloat before = batch->add ? load_some(out, p->rows - row, 0) : (vfloat){0};
    store_some(out, before + sums * batch->factors[token], p->rows - row);
}

/* Batches are of even size. */
static void for_each_batch(const struct product *p, int most_tokens,
                           void (*multiply)(const struct product *p, struct batch *batch)) {
    const int64_t lines = input_bytes(p->form, INPUT_BLOCK) / LINE_BYTES, all = ceil_div(p->matrix.cols, INPUT_BLOCK);
    const int tokens = (int)round_up(ceil_div(p->tokens, ceil_div(p->tokens, most_tokens)), AMX_PAIR);
    const int64_t blocks = ceil_div(all, ceil_div(all, PACKED_TILES / (tokens / AMX_LINES) / lines));
    struct batch batch;
    amx_begin();
    for (batch.first_block = 0; batch.first_block < all; batch.first_block += blocks) {
        batch.blocks = min64(blocks, all - batch.first_block);
        batch.stride = batch.blocks * lines;
        batch.add = p->add || batch.first_block;
        batch.next = batch.first_block + blocks < all ? batch_weights(p, 0, batch.first_block + blocks) : p->next;
        for (batch.first = 0; batch.first < p->tokens; batch.first += tokens) {
            batch.tokens = (int)min64(tokens, p->tokens - batch.first);
            pack_inputs(p, &batch);
            multiply(p, &batch);
        }
    }
    amx_end();
}

/* Prefetches a batch's part of each panel in turn, and then runs on from `next`. */
struct scout {
    uintptr_t at, end, next;
    int64_t bytes, stride, panels_left;
};

INLINE struct scout scout_start(const struct product *p, const struct batch *batch) {
    uintptr_t start = (uintptr_t)batch_weights(p, 0, batch->first_block);
    int64_t cols = min64(batch->blocks * INPUT_BLOCK, p->matrix.cols - batch->first_block * INPUT_BLOCK);
    int64_t bytes = layout_panel_bytes(p->matrix.type, cols);
    return (struct scout){start,
                          start + bytes,
                          batch->next ? (uintptr_t)batch->next : start,
                          bytes,
                          layout_panel_bytes(p->matrix.type, p->matrix.cols),
                          ceil_div(p->rows, PANEL_ROWS)};
}

INLINE void scout_turn(struct scout *scout) {
    bool last = --scout->panels_left == 0;
    scout->at = last ? scout->next : scout->end - scout->bytes + scout->stride;
    scout->end = last ? UINTPTR_MAX : scout->at + scout->bytes;
}

INLINE void scout_fetch(struct scout *scout, int64_t lines) {
    for (int64_t i = 0; i < lines; i++, scout->at += LINE_BYTES) {
        if (scout->at >= scout->end) scout_turn(scout);
        prefetch(scout->at);
    }
}

/* Whatever ran before has fetched so far. */
INLINE void scout_lead(struct scout *scout, int64_t bytes) {
    for (; bytes >= (int64_t)(scout->end - scout->at) && scout->panels_left; scout_turn(scout))
        bytes -= (int64_t)(scout->end - scout->at);
    scout->at += bytes;
}
