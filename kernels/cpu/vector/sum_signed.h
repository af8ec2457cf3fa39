/* Levels of 8 bits without VNNI. A level's magnitude is multiplied by its input, which takes the sign. One step then
 * fills 16 bits, so each is widened at once.
 *
 * Negating needs the multipliers' ports. So tiles flip an input's bits instead, which leaves the product short by the
 * level's magnitude whatever the input is, and add that back once for each group. */
#pragma once

#include "kernels/cpu/vector/block.h"

#if VNNI
#define split_signs(...) (void)0
#define add_signed_group(...) (void)0
#else
INLINE vint add_widened(vint total, vshort sums, int parts, const struct scales *scales, int64_t group) {
    return dot_shorts(total, sums, parts > 1 ? (vshort)scales->of_part[group] : (vshort){0} + 1);
}

INLINE void split_signs(enum weight_type type, struct unpacked_block *block, int v, int groups) {
    for (int g = 0; g < groups; g++) {
        vshort shortfall = {0};
        UNROLLED
        for (int step = 0; step < GROUP_STEPS; step++) {
            vuint levels = block->levels[v][g][step], negative = (vuint)((signed_bytes)levels < 0);
            block->levels[v][g][step] = byte_magnitudes(levels);
            block->negative[v][g][step] = negative;
            shortfall -= dot_byte_pairs(byte_magnitudes(levels), negative);
        }
        block->shortfalls[v][g] = add_widened((vint){0}, shortfall, layout_of(type).parts, &block->scales[v], g);
    }
}

INLINE vshort signed_products(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                              int v, int64_t group, int step, vuint inputs) {
    if (!shape.direct) return dot_byte_pairs(block->levels[v][group][step], inputs ^ block->negative[v][group][step]);
    vuint levels = step_levels(shape.type, from->lanes[v], (int)group, step);
    return dot_byte_pairs(byte_magnitudes(levels), negate_bytes(inputs, levels));
}

INLINE void add_signed_group(struct tile_shape shape, const struct unpacked_block *block, const struct operands *from,
                             int64_t group, tile_sums totals) {
    EACH_SUM(shape) totals[t][v] += shape.direct ? (vint){0} : block->shortfalls[v][group];
    UNROLLED
    for (int step = 0; step < GROUP_STEPS; step++) {
        EACH_SUM(shape) {
            vuint inputs = splat_word(from->inputs[t] + group * GROUP_VALUES + (int64_t)4 * step);
            vshort sums = signed_products(shape, block, from, v, group, step, inputs);
            totals[t][v] = add_widened(totals[t][v], sums, shape.method.parts, &block->scales[v], group);
            PIN(totals[t][v]);
        }
    }
}
#endif
