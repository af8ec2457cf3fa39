/* Products of wide weights on AMX's 8-bit tiles.
 *
 * A tile sums 64 inputs, and the weights' scales change every 16 or 32. So each level is multiplied by its part's
 * integer scale first, and the result is split into two planes of bytes, which loses nothing. The sums of a whole block
 * then need one scale. While the tiles work, the vector units finish the sums before. */
#pragma once

#include <stddef.h>

#include "kernels/cpu/amx/batch.h"
#include "kernels/cpu/vector/unpack.h"

enum { BLOCK_TILES = INPUT_BLOCK / LINE_BYTES, WIDE_LINES = BLOCK_TILES + 1 };

/* A panel's block. With a centre, a weight is low + 256 * high, where high is signed. Without, it is low + 8 * high. */
typedef amx_tile planes[BLOCK_TILES][2];
typedef uint16_t vushort __attribute__((vector_size(4 * LANES)));

/* The place of a member of struct wide_input in its last line. */
#define WIDE_REST(member) (offsetof(struct wide_input, member) - INPUT_BLOCK)

/* The scale is in both halves of each word. */
INLINE void split_step(enum weight_type type, vuint levels, vshort scale, vuint *low, vuint *high) {
    if (!layout_centre(type)) {
        *low = (vuint)((vushort)levels * (vushort)(scale & 7));
        *high = (vuint)((vushort)levels * (vushort)(scale >> 3));
        return;
    }
    vshort centre = scale * (int16_t)layout_centre(type);
    vushort even = (vushort)((vshort)X86(maddubs_epi16)((x86_ints)levels, (x86_ints)(scale & 255)) - centre);
    vushort odd = (vushort)((vshort)X86(maddubs_epi16)((x86_ints)levels, (x86_ints)((vushort)scale << 8)) - centre);
    *low = (vuint)((even & 255) | odd << 8);
    *high = (vuint)(even >> 8 | (odd & 0xFF00));
}

INLINE vshort scale_of_part(enum weight_type type, struct lanes lanes, int part) {
    vint scale = (vint)(part_scales(type, lanes, part / 4) << (24 - 8 * (part % 4))) >> 24;
    return (vshort)(((vuint)scale & 0xFFFF) | (vuint)scale << 16);
}

INLINE void split_block(enum weight_type type, const uint8_t *restrict block, amx_tile (*restrict out)[2],
                        struct scales *restrict scales) {
    const struct lanes lanes = {block, 0};
    const int steps = part_steps(layout_of(type).parts);
    vuint looked_up[8][GROUP_STEPS];
    if (layout_has_codebook(type)) unpack_codebook(type, lanes, looked_up);
    scales->block = (vfloat)block_scale(type, lanes) * level_unit(type);
    UNROLLED
    for (int part = 0; part < layout_of(type).parts; part++) {
        vshort scale = scale_of_part(type, lanes, part);
        UNROLLED
        for (int line = part * steps; line < (part + 1) * steps; line++) {
            int group = line / GROUP_STEPS, step = line % GROUP_STEPS;
            vuint levels = layout_has_codebook(type) ? looked_up[group][step] : unpack_step(type, lanes, group, step);
            split_step(type, levels, scale, &out[line / AMX_LINES][0][line % AMX_LINES],
                       &out[line / AMX_LINES][1][line % AMX_LINES]);
        }
    }
    if (layout_centre(type)) return;
    scales->offset_scale = -(vfloat)block_offset(type, lanes);
    UNROLLED
    for (int64_t w = 0; w < layout_of(type).parts / 4; w++) {
        vuint minimums = part_minimums(type, lanes, (int)w);
        scales->offsets[2 * w] = (vshort)minimums & 255;
        scales->offsets[2 * w + 1] = (vshort)minimums >> 8;
    }
}

typedef void splitter(const uint8_t *block, planes out, struct scales *scales);

#define SPLITTER(name, ...)                                                                                            \
    static void KERNEL(split_##name)(const uint8_t *block, planes out, struct scales *scales) {                        \
        split_block(TYPE_##name, block, out, scales);                                                                  \
    }
#define SPLITTER_ROW(name, ...) [TYPE_##name] = KERNEL(split_##name),

WIDE_LAYOUTS(SPLITTER)
CODEBOOK_LAYOUTS(SPLITTER)

static splitter *const splitters[TYPE_ID_LIMIT] = {WIDE_LAYOUTS(SPLITTER_ROW) CODEBOOK_LAYOUTS(SPLITTER_ROW)};

/* The sums of up to AMX_PAIR tokens over one block, which have yet to be scaled. */
struct pending {
    const struct scales *scales;
    int first, tokens;
    int64_t row, block;
};

/* `minimums` is the number of parts, or 0 for a type with a centre. Takes those of the tokens from `from` on that lie
 * in one half of a tile. */
INLINE void finish_sums(const struct product *p, const struct batch *batch, struct pending pending, int minimums,
                        amx_tile *sums, int from, vfloat *restrict totals) {
    const int count = (int)min64(AMX_LINES / 2, pending.tokens - from), first = pending.first + from;
    if (count <= 0) return;
    const vuint *low = &sums[from / AMX_LINES * 2L][from % AMX_LINES], *high = low + AMX_LINES;
    const vuint *rest =
        &batch->packed[first / AMX_LINES * batch->stride + pending.block * WIDE_LINES + BLOCK_TILES][first % AMX_LINES];
    const struct scales *restrict scales = pending.scales;
    for (int t = 0; t < count; t++) {
        const uint8_t *line = (const uint8_t *)(rest + t);
        vfloat sum = to_floats((vint)(low[t] + (high[t] << (minimums ? 3 : 8)))) * scales->block;
        if (minimums) {
            const uint8_t *words = line + (minimums == 16 ? WIDE_REST(sums_of_16) : WIDE_REST(sums_of_32));
            vint offset = {0};
            UNROLLED
            for (int64_t i = 0; i < minimums / 2; i++)
                offset = dot_shorts(offset, scales->offsets[i], (vshort)splat_word(words + 4 * i));
            sum += to_floats(offset) * scales->offset_scale;
        }
        vfloat before = pending.block ? totals[first + t] : (vfloat){0};
        totals[first + t] = before + sum * (vfloat)splat_word(line + WIDE_REST(scale));
    }
    if (pending.block < batch->blocks - 1) return;
    for (int t = first; t < first + count; t++) batch_store(p, batch, t, pending.row, totals[t]);
}

INLINE void add_planes(amx_tile *inputs, int64_t stride, amx_tile weights[2], bool centred) {
    AMX_LOAD(4, inputs);
    AMX_LOAD(6, weights[0]);
    AMX_DOT(bsud, 0, 4, 6);
    AMX_LOAD(7, weights[1]);
    if (centred) AMX_DOT(bssd, 1, 4, 7);
    if (!centred) AMX_DOT(bsud, 1, 4, 7);
    if (!stride) return;
    AMX_LOAD(5, inputs + stride);
    AMX_DOT(bsud, 2, 5, 6);
    if (centred) AMX_DOT(bssd, 3, 5, 7);
    if (!centred) AMX_DOT(bsud, 3, 5, 7);
}

/* A tile cannot be loaded from lines that are still being written, so each block is split one turn early. */
INLINE void multiply_planes(const struct product *p, struct batch *batch, int minimums) {
    splitter *const split = splitters[p->matrix.type];
    const int64_t bytes = layout_block_bytes(p->matrix.type), turns = ceil_div(p->rows, PANEL_ROWS) * batch->blocks;
    const int64_t lines = ceil_div(bytes, ceil_div(batch->tokens, AMX_PAIR) * BLOCK_TILES * LINE_BYTES);
    planes weights[2];
    struct scales scales[4];
    amx_tile sums[4];
    vfloat totals[MOST_BATCH_TOKENS];
    struct pending pending = {0};
    struct scout scout = scout_start(p, batch);
    scout_lead(&scout, AHEAD_BYTES);
    const uint8_t *next = batch_weights(p, 0, batch->first_block);
    split(next, weights[0], &scales[0]);
    for (int64_t turn = 0, row = 0, block = 0, owed = 0; turn < turns; turn++) {
        bool ends_row = block + 1 == batch->blocks;
        next += ends_row ? scout.stride - scout.bytes + bytes : bytes;
        if (turn + 1 < turns) split(next, weights[(turn + 1) % 2], &scales[(turn + 1) % 4]);
        owed += bytes;
        for (int first = 0; first < batch->tokens; first += AMX_PAIR) {
            amx_tile *inputs = batch->packed + first / AMX_LINES * batch->stride + block * WIDE_LINES;
            int tokens = (int)min64(AMX_PAIR, batch->tokens - first);
            amx_zero_sums();
            UNROLLED
            for (int i = 0; i < BLOCK_TILES; i++) {
                add_planes(inputs + i, tokens > AMX_LINES ? batch->stride : 0, weights[turn % 2][i], !minimums);
                int64_t fetched = min64(lines, owed / LINE_BYTES);
                scout_fetch(&scout, fetched);
                owed -= fetched * LINE_BYTES;
                finish_sums(p, batch, pending, minimums, sums, i * AMX_LINES / 2, totals);
            }
            amx_store_sums(sums, tokens > AMX_LINES ? 2 : 0, 1);
            pending = (struct pending){&scales[turn % 4], first, tokens, row, block};
        }
        block = ends_row ? 0 : block + 1;
        row += ends_row ? PANEL_ROWS : 0;
    }
    for (int from = 0; from < AMX_PAIR; from += AMX_LINES / 2)
        finish_sums(p, batch, pending, minimums, sums, from, totals);
}

static void KERNEL(multiply_wide_batch)(const struct product *p, struct batch *batch) {
    if (layout_centre(p->matrix.type))
        multiply_planes(p, batch, 0);
    else if (layout_of(p->matrix.type).parts == 8)
        multiply_planes(p, batch, 8);
    else
        multiply_planes(p, batch, 16);
}
