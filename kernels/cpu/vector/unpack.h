/* From a quantised panel's lines to unsigned bytes and scales, for one vector of rows and 256 inputs. */
#pragma once

#include "kernels/cpu/vector/tile.h"

#define BYTES(value) ((uint32_t)(value)*0x01010101U)

/* The levels of one step of one group, as layout.h places them. */
INLINE vuint unpack_step(enum weight_type type, struct lanes lanes, int64_t group, int step) {
    if (!layout_is_wide(type)) lanes = lanes_after(lanes, group * layout_block_bytes(type));
    switch (type) {
    case TYPE_Q4_0:
        return lanes_line(lanes, step % 4) >> (step / 4 * 4) & BYTES(15);
    case TYPE_Q5_0: {
        vuint fifths = step < 4 ? lanes_line(lanes, 0) << (4 - step) : lanes_line(lanes, 0) >> (step - 4);
        return (lanes_line(lanes, 1 + step % 4) >> (step / 4 * 4) & BYTES(15)) | (fifths & BYTES(16));
    }
    case TYPE_Q4_K:
        return lanes_line(lanes, 4 + group / 2 * 8 + step) >> (group % 2 * 4) & BYTES(15);
    case TYPE_Q5_K: {
        vuint bits = lanes_line(lanes, 4 + step), fifths = group < 4 ? bits << (4 - group) : bits >> (group - 4);
        return (lanes_line(lanes, 12 + group / 2 * 8 + step) >> (group % 2 * 4) & BYTES(15)) | (fifths & BYTES(16));
    }
    case TYPE_Q6_K: {
        int64_t shift = group % 4 * 2;
        vuint bits = lanes_line(lanes, 32 + group / 4 * 8 + step);
        vuint tops = shift < 4 ? bits << (4 - shift) : bits >> (shift - 4);
        vuint lows = lanes_line(lanes, group / 4 * 16 + group % 2 * 8 + step) >> (group / 2 % 2 * 4);
        return (lows & BYTES(15)) | (tops & BYTES(48));
    }
    default:
        return lanes_line(lanes, step) ^ BYTES(128);
    }
}

/* The inputs that share a scale. */
INLINE int scale_steps(enum weight_type type) {
    return type == TYPE_Q6_K ? 4 : GROUP_STEPS;
}

struct scales {
    /* Floats; but for the wide types without VNNI, the integer scale in both halves of each word. */
    vint of_part[16];
    vshort offsets[8];   /* wide types: what multiplies the inputs' sums, in their order */
    vfloat block;        /* wide types without VNNI: multiplies the integer scales */
    vfloat offset_scale; /* wide types: multiplies the offsets */
};

INLINE vint part_scale(vint integer, vfloat block) {
    return VNNI ? (vint)(to_floats(integer) * block) : (vint)(((vuint)integer & 0xFFFF) | (vuint)integer << 16);
}

INLINE void unpack_scales_with_minimums(struct lanes lanes, struct scales *out) {
    vuint halves = lanes_line(lanes, 0), a = lanes_line(lanes, 1), b = lanes_line(lanes, 2), c = lanes_line(lanes, 3);
    vuint scales[2] = {a & BYTES(63), (c & BYTES(15)) | (a >> 2 & BYTES(48))};
    vuint minimums[2] = {b & BYTES(63), (c >> 4 & BYTES(15)) | (b >> 2 & BYTES(48))};
    out->block = widen_halves(__builtin_convertvector(halves, vhalf));
    out->offset_scale = -widen_halves(__builtin_convertvector(halves >> 16, vhalf));
    UNROLLED
    for (int g = 0; g < 8; g++) out->of_part[g] = part_scale((vint)(scales[g / 4] >> (g % 4 * 8) & 255), out->block);
    UNROLLED
    for (int i = 0; i < 4; i++) out->offsets[i] = (vshort)(minimums[i / 2] >> (i % 2 * 8) & 0x00FF00FF);
}

INLINE void unpack_scales_q6_k(struct lanes lanes, struct scales *out) {
    out->block = lanes_halves(lanes, TYPE_Q6_K);
    out->offset_scale = out->block * (float)-layout_centre(TYPE_Q6_K);
    UNROLLED
    for (int64_t w = 0; w < 4; w++) {
        vuint word = lanes_line(lanes, 48 + w);
        UNROLLED
        for (int i = 0; i < 4; i++)
            out->of_part[4 * w + i] = part_scale((vint)(word << (24 - 8 * i)) >> 24, out->block);
        out->offsets[2 * w] = (vshort)(word << 8) >> 8;
        out->offsets[2 * w + 1] = (vshort)word >> 8;
    }
}

INLINE void unpack_scales(enum weight_type type, struct lanes lanes, int groups, struct scales *out) {
    if (type == TYPE_Q6_K)
        unpack_scales_q6_k(lanes, out);
    else if (layout_is_wide(type))
        unpack_scales_with_minimums(lanes, out);
    else
        for (int g = 0; g < groups; g++)
            out->of_part[g] = (vint)lanes_halves(lanes_after(lanes, g * layout_block_bytes(type)), type);
}
