/* From a quantised panel's lines to unsigned bytes and scales, for one vector of rows and 256 inputs. */
#pragma once

#ifdef VBMI
#include "kernels/cpu/avx512/permute_codebook.h"
#else
#include "kernels/cpu/vector/load_codebook.h"
#endif

/* Where levels of 8 bits are multiplied as signed ones, they are moved down by this. */
INLINE int level_shift(enum weight_type type) {
    return (SIGNED_LEVELS || !VNNI) && layout_of(type).top > 127 ? 128 : 0;
}

INLINE vuint step_levels(enum weight_type type, struct lanes lanes, int group, int step) {
    return unpack_step(type, lanes, group, step) ^ BYTES(level_shift(type));
}

/* How a type's levels are summed. Types that agree in this share their tiled kernels. */
struct method {
    int parts;     /* 8 or 16 of a wide block, or 1 or 2 of a narrow type's group */
    int run_steps; /* that are summed before they are scaled. Without VNNI the sums have 16 bits */
    bool signs;    /* unsigned 8-bit levels would saturate those, so a level's sign moves to its input */
    bool offsets;  /* a narrow or whole block has one of its own, and no centre */
    bool whole;    /* a level times its part's scale fits a byte, so tiles take a wide block as one run */
};

/* What a whole block with a centre adds to those products. Q3_K's lie from -124 to 128. */
enum { WHOLE_CENTRE = 124 };

INLINE int part_steps(int parts) {
    return parts == 16 || parts == 2 ? GROUP_STEPS / 2 : GROUP_STEPS;
}

INLINE struct method method_of(enum weight_type type) {
    const struct layout l = layout_of(type);
    const int parts = layout_is_wide(type) ? l.parts : layout_group_parts(type);
    const bool whole = VNNI && !SIGNED_LEVELS && layout_is_wide(type) && l.top <= 7;
    const bool offsets = (whole || !layout_is_wide(type)) && !l.centre;
    if (VNNI || l.top > 127) return (struct method){parts, part_steps(parts), !VNNI, offsets, whole};
    int fitting = l.top <= 15 ? 8 : l.top <= 31 ? 4 : l.top <= 63 ? 2 : 1;
    return (struct method){parts, (int)min64(fitting, part_steps(parts)), false, offsets, false};
}

struct scales {
    /* Floats; but a wide type has its integer scale in both halves of each word without VNNI, and in the low one if it
     * is whole. */
    vint of_part[16];
    /* Wide types: what multiplies the inputs' sums, in their order. Narrow ones: each group's offset, as floats. */
    vshort offsets[8];
    vfloat block;        /* wide types with integer totals: multiplies those */
    vfloat offset_scale; /* wide types: multiplies the offsets */
    float centre;
};

/* Whether a wide block's parts are added up as integers, or else as floats. */
INLINE bool has_integer_totals(struct method method) {
    return !VNNI || method.whole;
}

/* From one of a word's signed bytes. */
INLINE vint part_scale(enum weight_type type, vuint integers, int byte, vfloat block) {
#if VNNI
    if (!method_of(type).whole) return (vint)(to_floats((vint)(integers << (24 - 8 * byte)) >> 24) * block);
    vuint two = (vuint)((vshort)(byte % 2 ? integers : integers << 8) >> 8);
    return (vint)(byte < 2 ? two & 0xFFFF : two >> 16);
#else
    (void)type, (void)block;
    return (vint)((vshort)repeat_byte(integers, byte) >> 8);
#endif
}

INLINE void unpack_wide_scales(enum weight_type type, struct lanes lanes, struct scales *out) {
    vfloat block = out->block = (vfloat)block_scale(type, lanes) * level_unit(type);
    out->offset_scale = layout_centre(type) ? block * (float)(level_shift(type) - layout_centre(type))
                                            : -(vfloat)block_offset(type, lanes);
    UNROLLED
    for (int64_t w = 0; w < layout_of(type).parts / 4; w++) {
        vuint scales = part_scales(type, lanes, (int)w);
        vuint offsets = layout_centre(type) ? scales : part_minimums(type, lanes, (int)w);
        UNROLLED
        for (int i = 0; i < 4; i++) out->of_part[4 * w + i] = part_scale(type, scales, i, block);
        out->offsets[2 * w] = (vshort)(offsets << 8) >> 8;
        out->offsets[2 * w + 1] = (vshort)offsets >> 8;
    }
}

/* The scale of a part of a narrow block. E4M3's bits are read as a normal number's, which is too large for exponent 0;
 * there the second term is right. Through FP32's own subnormals, small scales would be slow. */
INLINE vfloat narrow_scale(enum weight_type type, struct lanes lanes, int part) {
    if (type != TYPE_NVFP4) return (vfloat)block_scale(type, lanes) * level_unit(type);
    vfloat normal = (vfloat)(nvfp4_scale(lanes, part, 20) + float_bits(0x1p-7F * level_unit(type)));
    return smaller(normal, normal * 2 - 0x1p-6F * level_unit(type));
}

/* For a narrow block without a centre: what it adds to its weights, if its levels are moved down by `shift`. */
INLINE vfloat narrow_offset(enum weight_type type, struct lanes lanes, vfloat scale, int shift) {
    if (!layout_has_zero_point(type)) return (vfloat)block_offset(type, lanes);
    const uint8_t *zeros = lanes_tail_at((struct lanes){lanes.block, PANEL_ROWS}, type);
    return to_floats(shift - (vint)widen_bytes(zeros + lanes.first)) * scale;
}

INLINE void unpack_scales(enum weight_type type, struct lanes lanes, int groups, struct scales *out) {
    if (layout_is_wide(type)) {
        unpack_wide_scales(type, lanes, out);
        return;
    }
    out->centre = (float)(layout_centre(type) - level_shift(type));
#pragma GCC unroll 1
    for (int g = 0; g < groups; g += layout_groups(type), lanes = lanes_after(lanes, layout_block_bytes(type))) {
        vint scales[4];
        vshort offset = {0};
        UNROLLED
        for (int part = 0; part < layout_of(type).parts; part++) scales[part] = (vint)narrow_scale(type, lanes, part);
        if (!layout_centre(type)) offset = (vshort)narrow_offset(type, lanes, (vfloat)scales[0], level_shift(type));
        UNROLLED
        for (int i = 0; i < layout_groups(type) * layout_group_parts(type); i++) {
            out->of_part[g * layout_group_parts(type) + i] = scales[i % layout_of(type).parts];
            if (!layout_centre(type)) out->offsets[g + i] = offset;
        }
    }
}

INLINE void unpack_codebook(enum weight_type type, struct lanes lanes, vuint (*restrict levels)[GROUP_STEPS]) {
    codebook_block block;
    codebook_begin(type, lanes, &block);
#pragma GCC unroll 1
    for (int g = 0; g < 8; g++) {
        codebook_group group = codebook_take_group(type, lanes, &block, g);
        UNROLLED
        for (int step = 0; step < GROUP_STEPS; step++) levels[g][step] = codebook_step(type, &group, step);
    }
}

/* A byte of TQ1_0 is a fraction of 256 in base 3. Its first digit tells which third it lies in, and times 3 it has the
 * next digit first. Less 128, it can be compared as a signed byte, and tripling keeps that difference. */
INLINE vuint first_digits(vuint fractions_less_128) {
    return bytes_above(fractions_less_128, 85 - 128, 170 - 128);
}

INLINE vuint triple_bytes(vuint bytes) {
    typedef uint8_t unsigned_bytes __attribute__((vector_size(4 * LANES)));
    unsigned_bytes twice = (unsigned_bytes)bytes + (unsigned_bytes)bytes;
    PIN(twice); /* or the two additions become a multiplication, which bytes lack */
    return (vuint)(twice + (unsigned_bytes)bytes);
}

INLINE int base3_digits(int line) {
    return base3_run_lines(line) > 1 ? 5 : 4;
}

/* The step of its block that a line's digit is. */
INLINE int base3_step(int line, int digit) {
    return 4 * base3_run_start(line) + digit * base3_run_lines(line) + line;
}

INLINE void unpack_base3(struct lanes lanes, vuint *restrict steps) {
    UNROLLED
    for (int line = 0; line < layout_words(TYPE_TQ1_0); line++) {
        vuint fractions = lanes_line(lanes, line) ^ BYTES(128);
        UNROLLED
        for (int digit = 0; digit < base3_digits(line); digit++, fractions = triple_bytes(fractions))
            steps[base3_step(line, digit)] = first_digits(fractions);
    }
}

/* A block of one of CODED_LAYOUTS. */
INLINE void unpack_coded(enum weight_type type, struct lanes lanes, vuint (*levels)[GROUP_STEPS]) {
    if (type == TYPE_TQ1_0)
        unpack_base3(lanes, (vuint *)levels);
    else
        unpack_codebook(type, lanes, levels);
}

INLINE void unpack_group(enum weight_type type, struct lanes lanes, int group, vuint *restrict levels) {
    UNROLLED
    for (int step = 0; step < GROUP_STEPS; step++) levels[step] = step_levels(type, lanes, group, step);
}

INLINE void unpack_levels(enum weight_type type, struct lanes lanes, int groups, vuint (*levels)[GROUP_STEPS]) {
    if (layout_is_coded(type)) {
        unpack_coded(type, lanes, levels);
    } else if (layout_is_wide(type)) {
        UNROLLED
        for (int g = 0; g < 8; g++) unpack_group(type, lanes, g, levels[g]);
    } else {
#pragma GCC unroll 1
        for (int g = 0; g < groups; g++) unpack_group(type, lanes, g, levels[g]);
    }
#ifdef I8MM
    for (int g = 0; g < groups; g++) pair_steps(levels[g], GROUP_STEPS);
#endif
}
