/* Products on AMX's BF16 tiles: of BF16 weights, and of those whose scales are floats, which are widened in L1. */
#pragma once

#include "kernels/cpu/amx/batch.h"
#include "kernels/cpu/vector/unpack.h"
#include "kernels/cpu/vector/unpack_fp8.h"

enum { BF16_BATCH_TOKENS = 128, BLOCK_GROUPS = INPUT_BLOCK / GROUP_VALUES };

/* Writes the GROUP_VALUES columns of a panel from `col` on. The matrix has `cols`. */
typedef void widener(const uint8_t *panel, int64_t col, int64_t cols, amx_tile out);

/* A byte is converted where it lies in its word, and its scale makes up for that. */
INLINE void widen_narrow(enum weight_type type, const uint8_t *restrict panel, int64_t col, vuint *restrict out) {
    const struct lanes lanes = {panel + (uint64_t)col / GROUP_VALUES * layout_block_bytes(type), 0};
    const vfloat scale = (vfloat)block_scale(type, lanes) * (level_unit(type) * CUT_LOSS);
    vfloat offset =
        layout_centre(type) ? scale * (float)-layout_centre(type) : (vfloat)block_offset(type, lanes) * CUT_LOSS;
    PIN(offset); /* or its own multiplication is the one that is fused */
    const vfloat second = scale * 0x1p-8F, third = scale * 0x1p-16F;
    UNROLLED
    for (int64_t step = 0; step < GROUP_STEPS; step++) {
        vuint levels = unpack_step(type, lanes, 0, (int)step);
        out[2 * step] = cut_pair(to_floats((vint)levels & 0xFF) * scale + offset,
                                 to_floats((vint)levels & 0xFF00) * second + offset);
        out[2 * step + 1] = cut_pair(to_floats((vint)levels & 0xFF0000) * third + offset,
                                     to_floats((vint)(levels >> 24)) * scale + offset);
    }
}

INLINE void widen_fp8(enum weight_type type, const uint8_t *restrict panel, int64_t col, vuint *restrict out) {
    const struct lanes lanes = {panel + col / FP8_BLOCK * layout_block_bytes(type), 0};
    const vfloat scale = fp8_scale(type, lanes, col % FP8_BLOCK / FP8_GROUP) * CUT_LOSS;
    const struct lanes group = lanes_after(lanes, col % FP8_BLOCK * PANEL_ROWS);
    UNROLLED
    for (int64_t i = 0; i < AMX_LINES; i++)
        out[i] = cut_pair(fp8_column(group, 2 * i) * scale, fp8_column(group, 2 * i + 1) * scale);
}

INLINE void widen_group(enum weight_type type, const uint8_t *panel, int64_t col, int64_t cols, amx_tile out) {
    if (type == TYPE_BF16) {
        UNROLLED
        for (int64_t i = 0; i < AMX_LINES; i++)
            out[i] = col + 2 * i < cols ? load_words(panel + (col / 2 + i) * LINE_BYTES) : (vuint){0};
    } else if (layout_is_fp8(type)) {
        widen_fp8(type, panel, col, out);
    } else {
        widen_narrow(type, panel, col, out);
    }
}

#define WIDENED(X) X(BF16, ) X(FP8, ) X(FP8_ROWS, ) NARROW_LAYOUTS(X)
#define WIDENER(name, ...)                                                                                             \
    static void KERNEL(widen_##name)(const uint8_t *panel, int64_t col, int64_t cols, amx_tile out) {                  \
        widen_group(TYPE_##name, panel, col, cols, out);                                                               \
    }
#define WIDENER_ROW(name, ...) [TYPE_##name] = KERNEL(widen_##name),

WIDENED(WIDENER)

static widener *const wideners[TYPE_ID_LIMIT] = {WIDENED(WIDENER_ROW)};

/* Two panels by one block of columns, which are widened a tile at a time while the tiles work on those before. */
struct widening {
    widener *widen;
    const uint8_t *panels[2];
    int64_t col, cols, tiles, done;
    int64_t tile_bytes, owed; /* to the scout */
    amx_tile *out;            /* [BLOCK_GROUPS][2] */
};

INLINE void widening_aim(struct widening *w, const struct product *p, int64_t row, int64_t block, amx_tile *out) {
    w->col = block * INPUT_BLOCK;
    w->tiles = row < p->rows ? 2 * min64(BLOCK_GROUPS, ceil_div(w->cols - w->col, GROUP_VALUES)) : 0;
    w->done = 0;
    w->out = out;
    for (int v = 0; w->tiles && v < 2; v++) w->panels[v] = tile_lanes(p, p->matrix.type, row, v).block;
}

INLINE void widening_advance(struct widening *w, struct scout *scout, int64_t tiles) {
    for (int64_t end = min64(w->done + tiles, w->tiles); w->done < end; w->done++) {
        w->owed += w->tile_bytes;
        scout_fetch(scout, w->owed / LINE_BYTES);
        w->owed %= LINE_BYTES;
        w->widen(w->panels[w->done % 2], w->col + w->done / 2 * GROUP_VALUES, w->cols, w->out[w->done]);
    }
}

static void KERNEL(multiply_bf16_batch)(const struct product *p, struct batch *batch) {
    const int64_t pairs = ceil_div(batch->tokens, AMX_PAIR), end = batch->first_block + batch->blocks;
    amx_tile weights[2][2 * BLOCK_GROUPS], sums[BF16_BATCH_TOKENS / AMX_LINES][2];
    struct scout scout = scout_start(p, batch);
    scout_lead(&scout, 2 * scout.bytes + AHEAD_BYTES / 2);
    struct widening next = {.widen = wideners[p->matrix.type],
                            .cols = p->matrix.cols,
                            .tile_bytes = layout_panel_bytes(p->matrix.type, INPUT_BLOCK) / BLOCK_GROUPS};
    widening_aim(&next, p, 0, batch->first_block, weights[0]);
    for (int64_t row = 0, turn = 0; row < p->rows; row += TILE_ROWS) {
        for (int64_t block = batch->first_block; block < end; block++, turn++) {
            widening_advance(&next, &scout, next.tiles);
            const int64_t groups = next.tiles / 2;
            widening_aim(&next, p, block + 1 < end ? row : row + TILE_ROWS,
                         block + 1 < end ? block + 1 : batch->first_block, weights[(turn + 1) % 2]);
            for (int64_t pair = 0; pair < pairs; pair++) {
                amx_tile *inputs =
                    batch->packed + 2 * pair * batch->stride + (block - batch->first_block) * BLOCK_GROUPS;
                const bool two = batch->tokens > pair * AMX_PAIR + AMX_LINES;
                if (block == batch->first_block)
                    amx_zero_sums();
                else if (pairs > 1)
                    amx_load_sums(sums[2 * pair], two ? 2 : 0, 1);
                for (int64_t g = 0; g < groups; g++) {
                    amx_add_bfloats(inputs + g, two ? batch->stride : 0, weights[turn % 2] + 2 * g, 1);
                    widening_advance(&next, &scout, pairs == 1 ? 2 : pairs < 4 || g % 2);
                }
                if (pairs > 1 || block + 1 == end) amx_store_sums(sums[2 * pair], two ? 2 : 0, 1);
            }
        }
        for (int t = 0; t < batch->tokens; t++)
            for (int64_t v = 0; v < 2 && row + v * LANES < p->rows; v++)
                batch_store(p, batch, t, row + v * LANES, (vfloat)sums[t / AMX_LINES][v][t % AMX_LINES]);
    }
}
