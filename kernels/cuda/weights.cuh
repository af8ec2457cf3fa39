/* Reading panels on a GPU. A thread takes one unit of columns for ROWS rows, 1 or 4, into registers.
 *
 * A quantised unit is GROUPS groups of 32 weights, in PARTS parts each. A weight is its part's scale times
 * (level - CENTRE), less its part's offset if the unit has OFFSETS. Levels are signed bytes. */
#pragma once

#include "kernels/cuda/float_units.cuh"
#include "kernels/cuda/groups.cuh"

/* Where a unit does not say otherwise. */
struct PlainLevels {
    /* Whether a part's scale is also block_scale(r) times integer_scale(g, part, r). */
    static constexpr bool INTEGER_SCALES = false;

    /* levels() gives so many times a group's levels. */
    static DEVICE_FUNCTION int gain(int /*g*/) {
        return 1;
    }
};

/* Q4_0, Q5_0 and Q8_0: one block. */
template <weight_type TYPE, int ROWS>
struct NarrowUnit : PlainLevels {
    static constexpr int VALUES = GROUP_VALUES, GROUPS = 1, PARTS = 1, WORDS = layout_words(TYPE);
    static constexpr int CENTRE = TYPE == TYPE_Q8_0 ? 0 : layout_centre(TYPE);
    static constexpr bool OFFSETS = false;
    Line<ROWS> lines[WORDS];
    HalfLine<ROWS> scales;

    DEVICE_FUNCTION void load(weight_type /*type*/, const uint8_t *panel, int unit, int row) {
        const uint8_t *block = panel + unit * layout_block_bytes(TYPE);
        load_lines(lines, block, 0, row);
        scales.load(block, int64_t{2} * WORDS, row);
    }

    static DEVICE_FUNCTION int group(int unit, int /*g*/) {
        return unit;
    }

    DEVICE_FUNCTION uint32_t levels(int /*g*/, int step, int r) const {
        if constexpr (TYPE == TYPE_Q8_0) {
            return lines[step].word[r];
        } else {
            uint32_t low = lines[WORDS - 4 + step % 4].word[r] >> step / 4 * 4 & NIBBLES;
            return TYPE == TYPE_Q5_0 ? low | (lines[0].word[r] >> step & LOWEST_BITS) << 4 : low;
        }
    }

    DEVICE_FUNCTION float scale(int /*g*/, int /*part*/, int r) const {
        return scales.value(r);
    }
};

/* Q4_K and Q5_K: the two groups that share their nibbles' bytes. */
template <weight_type TYPE, int ROWS>
struct MinimumUnit : PlainLevels {
    static constexpr int VALUES = 2 * GROUP_VALUES, GROUPS = 2, PARTS = 1, CENTRE = 0;
    static constexpr bool OFFSETS = true, FIFTHS = TYPE == TYPE_Q5_K;
    Line<ROWS> head[4], nibbles[GROUP_STEPS], fifths[FIFTHS ? GROUP_STEPS : 1];
    int pair;

    DEVICE_FUNCTION void load(weight_type /*type*/, const uint8_t *panel, int unit, int row) {
        const uint8_t *block = panel + unit / 4 * layout_block_bytes(TYPE);
        pair = unit % 4;
        load_lines(head, block, 0, row);
        load_lines(nibbles, block, (FIFTHS ? 12 : 4) + GROUP_STEPS * pair, row);
        if constexpr (FIFTHS) load_lines(fifths, block, 4, row);
    }

    static DEVICE_FUNCTION int group(int unit, int g) {
        return 2 * unit + g;
    }

    DEVICE_FUNCTION uint32_t levels(int g, int step, int r) const {
        uint32_t low = nibbles[step].word[r] >> 4 * g & NIBBLES;
        if constexpr (FIFTHS) low |= (fifths[step].word[r] >> (2 * pair + g) & LOWEST_BITS) << 4;
        return low;
    }

    /* `which` is 0 for the scale and 1 for the minimum. */
    DEVICE_FUNCTION float six_bits(int which, int g, int r) const {
        uint32_t early = head[1 + which].word[r];
        uint32_t four =
            pair < 2 ? early & 0x3F3F3F3F : (head[3].word[r] >> 4 * which & NIBBLES) | (early >> 2 & 0x30303030);
        return half_value(head[0].word[r] >> 16 * which) * byte_value(four, pair % 2 * 2 + g);
    }

    DEVICE_FUNCTION float scale(int g, int /*part*/, int r) const {
        return six_bits(0, g, r);
    }

    DEVICE_FUNCTION float offset(int g, int /*part*/, int r) const {
        return six_bits(1, g, r);
    }
};

/* Q6_K: the two groups that share their nibbles' bytes, which lie two apart. */
template <int ROWS>
struct SixBitUnit : PlainLevels {
    static constexpr int VALUES = 2 * GROUP_VALUES, GROUPS = 2, PARTS = 2, CENTRE = layout_centre(TYPE_Q6_K);
    static constexpr bool OFFSETS = false;
    Line<ROWS> nibbles[GROUP_STEPS], tops[GROUP_STEPS], scales[2];
    HalfLine<ROWS> factors;
    int odd;

    DEVICE_FUNCTION void load(weight_type /*type*/, const uint8_t *panel, int unit, int row) {
        const uint8_t *block = panel + unit / 4 * layout_block_bytes(TYPE_Q6_K);
        odd = unit % 2;
        load_lines(nibbles, block, unit % 4 * GROUP_STEPS, row);
        load_lines(tops, block, 32 + unit % 4 / 2 * GROUP_STEPS, row);
        load_lines(scales, block, 48 + unit % 4 / 2 * 2, row);
        factors.load(block, int64_t{2} * layout_words(TYPE_Q6_K), row);
    }

    static DEVICE_FUNCTION int group(int unit, int g) {
        return unit / 2 * 4 + unit % 2 + 2 * g;
    }

    DEVICE_FUNCTION uint32_t levels(int g, int step, int r) const {
        uint32_t top = g ? tops[step].word[r] >> 2 * odd : tops[step].word[r] << (4 - 2 * odd);
        return (nibbles[step].word[r] >> 4 * g & NIBBLES) | (top & 0x30303030);
    }

    DEVICE_FUNCTION float scale(int g, int part, int r) const {
        return factors.value(r) * (byte_value(scales[g].word[r] ^ 0x80808080, 2 * odd + part) - 128);
    }
};

/* Any other quantised type, unpacked as it is loaded. Two groups of a wide block share much of that. */
template <weight_type TYPE, int ROWS>
struct GroupUnit {
    using Part = Group<TYPE, ROWS>;
    static constexpr int GROUPS = layout_is_wide(TYPE) ? 2 : 1, VALUES = GROUPS * GROUP_VALUES;
    static constexpr int PARTS = Part::PARTS, CENTRE = Part::CENTRE;
    static constexpr bool OFFSETS = Part::OFFSETS, INTEGER_SCALES = layout_is_wide(TYPE) && PARTS == 2;
    Part groups[GROUPS];

    static DEVICE_FUNCTION int gain(int g) {
        return Part::gain(g);
    }

    DEVICE_FUNCTION void unpack(const uint8_t *panel, int unit, int row, const uint32_t *codebook) {
#pragma unroll
        for (int g = 0; g < GROUPS; g++) groups[g].unpack(panel, GROUPS * unit, g, row, codebook);
    }

    static DEVICE_FUNCTION int group(int unit, int g) {
        return GROUPS * unit + g;
    }

    DEVICE_FUNCTION uint32_t levels(int g, int step, int r) const {
        return groups[g].steps[step].word[r];
    }

    DEVICE_FUNCTION float scale(int g, int part, int r) const {
        return groups[g].scales[part][r];
    }

    DEVICE_FUNCTION float offset(int g, int part, int r) const {
        return groups[g].offsets[part][r];
    }

    DEVICE_FUNCTION float block_scale(int r) const {
        return __uint_as_float(groups[0].block_scales.word[r]) * level_unit(TYPE);
    }

    DEVICE_FUNCTION int integer_scale(int g, int part, int r) const {
        return static_cast<int>(
            permute(groups[g].integers.word[r], 0, Part::SIGNED_SCALES ? 0x8880 + 0x1111 * part : 0x4440 + part));
    }
};

/* TQ1_0: a quarter of each group of a block, steps `quarter` and `quarter` + 4. Those are all digits of three lines,
 * each of which follows from the one before, and one digit of the last line. */
template <int ROWS>
struct Base3Unit {
    static constexpr int VALUES = WIDE_VALUES / 4, BLOCK_GROUPS = WIDE_VALUES / GROUP_VALUES, DIGITS = 5;
    Line<ROWS> lines[4];
    HalfLine<ROWS> scales;
    int quarter;

    DEVICE_FUNCTION void unpack(const uint8_t *panel, unsigned unit, int row, const uint32_t * /*codebook*/) {
        const uint8_t *block = panel + unit / 4 * layout_block_bytes(TYPE_TQ1_0);
        quarter = static_cast<int>(unit % 4);
#pragma unroll
        for (int i = 0; i < 4; i++) lines[i].load(block, 4 * i + (i < 3 ? quarter : 0), row);
        scales.load(block, int64_t{2} * layout_words(TYPE_TQ1_0), row);
    }

    DEVICE_FUNCTION uint32_t levels(int g, int half, int r) const {
        const int digit = g < DIGITS ? g : 2 * (g - DIGITS) + half;
        if (digit == DIGITS) return base3_digit(lines[3].word[r], quarter);
        const uint32_t bytes = lines[g < DIGITS ? half : 2].word[r];
        return digit ? base3_digit(bytes, digit) : leading_digits(bytes, 1);
    }
};

/* One row of any quantised type that has no unit of its own, for kernels that need no loop for each. */
struct AnyUnit {
    static constexpr int VALUES = GROUP_VALUES, GROUPS = 1, PARTS = 2, CENTRE = 0;
    static constexpr bool OFFSETS = true;
    uint32_t steps[GROUP_STEPS] = {};
    float scales[PARTS] = {}, offsets[PARTS] = {};

    DEVICE_FUNCTION void load(weight_type type, const uint8_t *panel, int unit, int row) {
        /* Or every type's addresses are worked out ahead of the caller's loop, and all stay in registers. */
        asm volatile("" : "+r"(row));
        with_quantised_type(type, [&](auto tag) {
            if constexpr (!has_own_unit(decltype(tag)::TYPE)) {
                Group<decltype(tag)::TYPE, 1> group;
                group.unpack(panel, unit, 0, row, global_codebook(decltype(tag)::TYPE));
                group.centre();
#pragma unroll
                for (int step = 0; step < GROUP_STEPS; step++) steps[step] = group.steps[step].word[0];
#pragma unroll
                for (int part = 0; part < PARTS; part++) {
                    scales[part] = group.scales[part % group.PARTS][0];
                    offsets[part] = group.OFFSETS ? group.offsets[part % group.PARTS][0] : 0;
                }
            }
        });
    }

    static DEVICE_FUNCTION int group(int unit, int /*g*/) {
        return unit;
    }

    DEVICE_FUNCTION uint32_t levels(int /*g*/, int step, int /*r*/) const {
        return steps[step];
    }

    DEVICE_FUNCTION float scale(int /*g*/, int part, int /*r*/) const {
        return scales[part];
    }

    DEVICE_FUNCTION float offset(int /*g*/, int part, int /*r*/) const {
        return offsets[part];
    }
};

/* The first column of piece `piece` of a unit. */
template <typename Unit>
DEVICE_FUNCTION int piece_column(int unit, int piece) {
    if constexpr (Unit::GROUPS == 0)
        return unit * PIECE;
    else
        return Unit::group(unit, piece / 4) * GROUP_VALUES + piece % 4 * PIECE;
}

/* Eight consecutive weights of a unit of one row. */
template <typename Unit>
DEVICE_FUNCTION void decode_piece(const Unit &unit, int piece, float (&values)[PIECE]) {
#pragma unroll
    for (int k = 0; k < PIECE; k++) {
        if constexpr (Unit::GROUPS == 0) {
            values[k] = unit.value(piece * PIECE + k, 0) * unit.scale(0);
        } else {
            int g = piece / 4, part = piece % 4 * Unit::PARTS / 4;
            uint32_t levels = unit.levels(g, piece % 4 * 2 + k / 4, 0);
            values[k] = unit.scale(g, part, 0) * (byte_value(levels ^ 0x80808080, k % 4) - (128 + Unit::CENTRE));
            if constexpr (Unit::OFFSETS) values[k] -= unit.offset(g, part, 0);
        }
    }
}

template <int ROWS, typename Work>
DEVICE_FUNCTION void with_own_unit(weight_type type, Work &work) {
    switch (type) {
    case TYPE_F32:
        return work.template run<FloatUnit<TYPE_F32, ROWS>>();
    case TYPE_BF16:
        return work.template run<FloatUnit<TYPE_BF16, ROWS>>();
    case TYPE_F16:
        return work.template run<HalfUnit<ROWS>>();
    case TYPE_Q4_0:
        return work.template run<NarrowUnit<TYPE_Q4_0, ROWS>>();
    case TYPE_Q5_0:
        return work.template run<NarrowUnit<TYPE_Q5_0, ROWS>>();
    case TYPE_Q8_0:
        return work.template run<NarrowUnit<TYPE_Q8_0, ROWS>>();
    case TYPE_Q4_K:
        return work.template run<MinimumUnit<TYPE_Q4_K, ROWS>>();
    case TYPE_Q5_K:
        return work.template run<MinimumUnit<TYPE_Q5_K, ROWS>>();
    case TYPE_Q6_K:
        return work.template run<SixBitUnit<ROWS>>();
    default:
        return;
    }
}

/* Calls work.run<Unit>() for the type's unit. OWN is has_own_unit(type). */
template <int ROWS, bool OWN, typename Work>
DEVICE_FUNCTION void with_unit(weight_type type, Work &work) {
    static_assert(ROWS == 1);
    if constexpr (OWN)
        with_own_unit<ROWS>(type, work);
    else if (layout_is_fp8(type))
        work.template run<Fp8Unit<ROWS, 1>>();
    else
        work.template run<AnyUnit>();
}
