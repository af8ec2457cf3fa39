/* The products of 256 quantised inputs with a tile's levels, for a few tokens. */
#pragma once

#include "kernels/cpu/vector/sum_low_bits.h"
#include "kernels/cpu/vector/sum_signed.h"

#ifdef I8MM
/* Two tokens, two rows and two steps at a time, from the levels that pair_steps has left. */
INLINE void sum_run_in_pairs(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                             int64_t group, int first_step, run_sums sums) {
    UNROLLED
    for (int t = 0; t < shape.tokens; t += 2) {
        const uint8_t *one = from->inputs[t], *other = from->inputs[t + 1 < shape.tokens ? t + 1 : t];
        vint squares[TILE_VECTORS][2] = {0};
        UNROLLED
        for (int i = 0; i < shape.method.run_steps; i++) {
            int64_t at = group * GROUP_VALUES + (int64_t)4 * (first_step + i / 2 * 2);
            UNROLLED
            for (int v = 0; v < shape.vectors; v++)
                squares[v][i % 2] =
                    dot_square(squares[v][i % 2], block->levels[v][group][first_step + i], one + at, other + at);
        }
        UNROLLED
        for (int v = 0; v < shape.vectors; v++) {
            sums[t][v] = __builtin_shufflevector(squares[v][0], squares[v][1], 0, 1, 4, 5);
            sums[t + 1][v] = __builtin_shufflevector(squares[v][0], squares[v][1], 2, 3, 6, 7);
        }
    }
}
#endif

INLINE void add_steps(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                      int64_t group, int first_step, int steps, run_sums sums) {
    UNROLLED
    for (int step = first_step; step < first_step + steps; step++) {
        vuint levels[TILE_VECTORS];
        UNROLLED
        for (int v = 0; v < shape.vectors; v++)
            levels[v] = shape.direct ? step_levels(shape.type, from->lanes[v], (int)group, step)
                                     : block->levels[v][group][step];
        EACH_SUM(shape) {
            const uint8_t *inputs = from->inputs[t] + group * GROUP_VALUES;
            sums[t][v] = shape.vectors == 1 ? dot_bytes_once(sums[t][v], levels[v], inputs, step)
                                            : dot_bytes(sums[t][v], levels[v], inputs, step);
            PIN(sums[t][v]);
        }
    }
}

INLINE void sum_run(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                    int64_t group, int first_step, run_sums sums) {
#ifdef I8MM
    if (!shape.direct) {
        sum_run_in_pairs(shape, block, from, group, first_step, sums);
        return;
    }
#endif
    if (shape.direct && (shape.type == TYPE_Q1_0 || shape.type == TYPE_Q2_0)) {
        sum_paired_steps(shape, from, group, sums);
        return;
    }
    EACH_SUM(shape) sums[t][v] = (vsum){0};
    add_steps(shape, block, from, group, first_step, shape.method.run_steps, sums);
}

/* The steps of a group that sum_run takes. */
INLINE int unsigned_steps(struct method method) {
    return method.signs ? 0 : GROUP_STEPS;
}

/* A part of a whole block sums to 16 bits, which are the low ones of 32. */
INLINE vint add_part(struct method method, vint total, vsum sums, vint scale) {
    total = has_integer_totals(method) ? dot_shorts(total, (vshort)sums, (vshort)scale)
                                       : (vint)((vfloat)total + to_floats((vint)sums) * (vfloat)scale);
    if (VNNI) PIN(total);
    return total;
}

INLINE void add_base3_groups(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                             tile_sums totals) {
    prefetch_lines(from->ahead, ceil_div(layout_block_bytes(TYPE_TQ1_0), LINE_BYTES));
    EACH_SUM(shape) {
        vsum sums[8];
        __asm__ volatile("" ::: "memory"); /* inputs are quicker to read again than to spill */
        sum_base3(from->lanes[v], from->inputs[t], sums);
        UNROLLED
        for (int g = 0; g < 8; g++)
            totals[t][v] = add_part(shape.method, totals[t][v], sums[g], block->scales[v].of_part[g]);
    }
}

INLINE void add_codebook_group(struct tile_shape shape, const struct scales *scales, const struct operands *from,
                               codebook_group *group, int64_t g, vint totals[TILE_TOKENS]) {
    const struct method method = shape.method;
    vsum sums[TILE_TOKENS];
    UNROLLED
    for (int step = 0; step < GROUP_STEPS; step++) {
        vuint levels = codebook_step(shape.type, group, step);
        vint scale = scales->of_part[g * (method.parts / 8) + step / part_steps(method.parts)];
        UNROLLED
        for (int t = 0; t < shape.tokens; t++) {
            sums[t] = dot_bytes_once(step % method.run_steps ? sums[t] : (vsum){0}, levels,
                                     from->inputs[t] + g * GROUP_VALUES, step);
            KEEP(sums[t]);
            if ((step + 1) % method.run_steps) continue;
            totals[t] = add_part(method, totals[t], sums[t], scale);
            PIN(totals[t]);
        }
    }
}

/* One vector of rows at a time, whose levels never leave the registers. A group is looked up while the one before is
 * summed, since each is a long chain of dependent steps. */
INLINE void add_codebook_groups(struct tile_shape shape, const struct unpacked_block *block,
                                const struct operands *from, tile_sums totals) {
    codebook_block indices[TILE_VECTORS];
    UNROLLED
    for (int v = 0; v < shape.vectors; v++) codebook_begin(shape.type, from->lanes[v], &indices[v]);
#pragma GCC unroll 1
    for (int v = 0; v < shape.vectors; v++) {
        vint sums[TILE_TOKENS] = {0};
        codebook_group next = codebook_take_group(shape.type, from->lanes[v], &indices[v], 0);
        CODEBOOK_GROUP_LOOP
        for (int g = 0; g < 8; g++) {
            if (!v) prefetch_lines(from->ahead + g * from->lines * LINE_BYTES, from->lines);
            codebook_group group = next;
            next = codebook_take_group(shape.type, from->lanes[v], &indices[v], (g + 1) & 7);
            if (g < 7) codebook_keep(shape.type, &next);
            add_codebook_group(shape, &block->scales[v], from, &group, g, sums);
        }
        UNROLLED
        for (int t = 0; t < shape.tokens; t++) totals[t][v] = sums[t];
    }
}

INLINE void add_wide_group(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                           int64_t group, tile_sums totals) {
    const struct method method = shape.method;
    prefetch_lines(from->ahead + group * from->lines * LINE_BYTES, from->lines);
    /* Groups share lines, which are quicker to read again than to spill. */
    if (shape.direct) __asm__ volatile("" ::: "memory");
    if (method.signs) add_signed_group(shape, block, from, group, totals);
    if (method.whole && !shape.direct) {
        add_steps(shape, block, from, group, 0, GROUP_STEPS, (vsum(*)[TILE_VECTORS])totals);
        return;
    }
    UNROLLED
    for (int step = 0; step < unsigned_steps(method); step += method.run_steps) {
        run_sums sums;
        sum_run(shape, block, from, group, step, sums);
        int64_t part = group * (method.parts / 8) + step / part_steps(method.parts);
        EACH_SUM(shape) {
            totals[t][v] = add_part(method, totals[t][v], sums[t][v], block->scales[v].of_part[part]);
            if (shape.direct) PIN(totals[t][v]);
        }
    }
}

INLINE void add_wide_block(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                           vfloat (*out)[TILE_VECTORS]) {
    tile_sums totals;
    EACH_SUM(shape) totals[t][v] = (vint){0};
    if (shape.direct && shape.type == TYPE_TQ1_0) {
        add_base3_groups(shape, block, from, totals);
    } else if (shape.direct && layout_has_codebook(shape.type)) {
        add_codebook_groups(shape, block, from, totals);
    } else if (shape.direct) {
        UNROLLED
        for (int64_t g = 0; g < 8; g++) add_wide_group(shape, block, from, g, totals);
    } else {
#pragma GCC unroll 1
        for (int64_t g = 0; g < 8; g++) add_wide_group(shape, block, from, g, totals);
    }
    EACH_SUM(shape) {
        const struct wide_input *input = (const struct wide_input *)from->inputs[t];
        const struct scales *scales = &block->scales[v];
        const int16_t *sums = shape.method.parts == 16 ? input->sums_of_16 : input->sums_of_32;
        vint offset = {0};
        UNROLLED
        for (int64_t i = 0; i < shape.method.parts / 2; i++)
            offset = dot_shorts(offset, scales->offsets[i], (vshort)splat_word(sums + 2 * i));
        if (shape.method.whole && !shape.method.offsets) {
            /* Either way this is the sum of the weights' integers times the inputs'. */
            vint total = shape.direct ? totals[t][v] - offset * layout_centre(shape.type)
                                      : totals[t][v] - WHOLE_CENTRE * input->sum;
            out[t][v] += to_floats(total) * (scales->block * input->scale);
            continue;
        }
        vfloat total =
            has_integer_totals(shape.method) ? to_floats(totals[t][v]) * scales->block : (vfloat)totals[t][v];
        if (shape.method.whole) PIN(total); /* so that every kernel fuses the same one of two products */
        out[t][v] += (total + to_floats(offset) * scales->offset_scale) * input->scale;
    }
}

/* With VNNI a group is one run. */
INLINE vint add_run(vint dot, vsum sums) {
    return VNNI ? (vint)sums : dot_shorts(dot, (vshort)sums, (vshort){0} + 1);
}

INLINE void add_narrow_block(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                             vfloat (*out)[TILE_VECTORS]) {
    const struct method method = shape.method;
    vfloat totals[TILE_TOKENS][TILE_VECTORS];
    EACH_SUM(shape) totals[t][v] = out[t][v];
#pragma GCC unroll 1
    for (int64_t g = 0; g < from->groups; g++) {
        prefetch_lines(from->ahead + g * from->lines * LINE_BYTES, from->lines);
        tile_sums dots;
        run_sums sums;
        EACH_SUM(shape) dots[t][v] = (vint){0};
        if (method.signs) add_signed_group(shape, block, from, g, dots);
        UNROLLED
        for (int step = 0; step < unsigned_steps(method); step += method.run_steps) {
            sum_run(shape, block, from, g, step, sums);
            EACH_SUM(shape) dots[t][v] = add_run(dots[t][v], sums[t][v]);
        }
        EACH_SUM(shape) {
            const struct narrow_input *input = (const struct narrow_input *)from->inputs[t];
            vfloat dot = to_floats(dots[t][v]) * input->scales[g];
            if (method.offsets)
                totals[t][v] += (vfloat)block->scales[v].offsets[g] * input->sums[g];
            else if (!method.signs)
                dot -= input->sums[g] * block->scales[0].centre;
            totals[t][v] += dot * (vfloat)block->scales[v].of_part[g];
        }
    }
    EACH_SUM(shape) out[t][v] = totals[t][v];
}

/* NVFP4, whose groups have a scale for each half. */
INLINE void add_halved_block(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                             vfloat (*out)[TILE_VECTORS]) {
    vfloat totals[TILE_TOKENS][TILE_VECTORS];
    EACH_SUM(shape) totals[t][v] = out[t][v];
#pragma GCC unroll 1
    for (int64_t g = 0; g < from->groups; g++) {
        prefetch_lines(from->ahead + g * from->lines * LINE_BYTES, from->lines);
        UNROLLED
        for (int half = 0; half < 2; half++) {
            run_sums sums;
            sum_run(shape, block, from, g, half * GROUP_STEPS / 2, sums);
            EACH_SUM(shape) {
                const struct narrow_input *input = (const struct narrow_input *)from->inputs[t];
                vfloat dot =
                    to_floats(add_run((vint){0}, sums[t][v])) * input->scales[g] + input->nvfp4_offsets[2 * g + half];
                totals[t][v] += dot * (vfloat)block->scales[v].of_part[2 * g + half];
                PIN(totals[t][v]);
            }
        }
    }
    EACH_SUM(shape) out[t][v] = totals[t][v];
}

INLINE void add_block(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                      vfloat (*out)[TILE_VECTORS]) {
    if (shape.method.parts > 2)
        add_wide_block(shape, block, from, out);
    else if (shape.method.parts == 2)
        add_halved_block(shape, block, from, out);
    else
        add_narrow_block(shape, block, from, out);
}
