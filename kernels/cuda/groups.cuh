/* Unpacks 32 columns of a quantised panel to bytes and scales, for the GEMV and the GEMM alike. */
#pragma once

#include "kernels/cuda/codebooks.cuh"
#include "kernels/cuda/fields.cuh"
#include "kernels/cuda/nibble_values.cuh"
#include "kernels/formats/half.h"

LAYOUT_FUNCTION bool has_nibble_table(weight_type type) {
    return type == TYPE_IQ4_NL || type == TYPE_IQ4_XS || type == TYPE_MXFP4 || type == TYPE_NVFP4;
}

/* Whether its parts have offsets that do not follow from their scales. */
LAYOUT_FUNCTION bool has_offsets(weight_type type) {
    return !layout_is_float(type) && !layout_centre(type);
}

/* Whether a level times its part's integer scale fits a byte. */
LAYOUT_FUNCTION bool folds_scales(weight_type type) {
    return type == TYPE_Q2_K || type == TYPE_Q3_K;
}

/* The first `count` digits of four bytes of TQ1_0, as a number in base 3: what overflows a byte times 3^count. */
DEVICE_FUNCTION uint32_t leading_digits(uint32_t bytes, int count) {
    const uint32_t power = 0xF3511B090301ULL >> 8 * count & 255;
    return permute((bytes & 0x00FF00FF) * power, permute(bytes, 0, 0x4341) * power, 0x7351);
}

DEVICE_FUNCTION uint32_t base3_digit(uint32_t bytes, int place) {
    return leading_digits(bytes, place + 1) - 3 * leading_digits(bytes, place);
}

/* A weight is its part's scale times (level - CENTRE), less its part's offset. Levels are signed bytes. */
template <weight_type TYPE, int ROWS>
struct Group {
    using F = Fields<ROWS, TYPE>;
    using Lanes = typename F::row_lanes;
    static constexpr int PARTS = layout_group_parts(TYPE), TOP = layout_of(TYPE).top;
    static constexpr int CENTRE = layout_has_codebook(TYPE) || has_nibble_table(TYPE) || TOP > 127
                                      ? 0
                                      : layout_centre(TYPE);
    static constexpr bool OFFSETS = has_offsets(TYPE);
    static constexpr bool BIT_PAIRS = layout_is_wide(TYPE) && TOP < 8 && TYPE != TYPE_TQ1_0;
    static constexpr bool SIGNED_SCALES = TYPE == TYPE_Q3_K || TYPE == TYPE_Q6_K || TYPE == TYPE_IQ4_XS;

    Line<ROWS> steps[GROUP_STEPS];
    float scales[PARTS][ROWS], offsets[PARTS][ROWS];
    Line<ROWS> block_scales, integers = {}; /* of a wide block: the factors of `scales`, but for level_unit */

    /* The `next` group's steps are so many times its levels, which saves their shift. */
    static DEVICE_FUNCTION int gain(int next) {
        return BIT_PAIRS && next ? 4 : 1;
    }

    /* Takes group `first + next`, where `first` is even unless `next` is 0. Neighbours that are given so share their
     * loads. `codebook` is the type's, if it has one. */
    DEVICE_FUNCTION void unpack(const uint8_t *panel, unsigned first, int next, int row, const uint32_t *codebook) {
        enum : unsigned { BLOCK_GROUPS = layout_groups(TYPE), BLOCK_BYTES = layout_block_bytes(TYPE) };
        const Lanes lanes = {panel + static_cast<size_t>(first / BLOCK_GROUPS * BLOCK_BYTES), row};
        const int even = static_cast<int>(first % BLOCK_GROUPS), g = even + next;
        if constexpr (is_iq1(TYPE))
            unpack_iq1(lanes, g, codebook);
        else if constexpr (layout_has_codebook(TYPE) && codebook_entry_weights(TYPE) == 8)
            unpack_iq2(lanes, g, codebook);
        else if constexpr (layout_has_codebook(TYPE))
            unpack_iq3(lanes, g, codebook);
        else if constexpr (TYPE == TYPE_TQ1_0)
            unpack_base3(lanes, g);
        else if constexpr (has_nibble_table(TYPE))
            unpack_nibbles(lanes, g);
        else if constexpr (BIT_PAIRS)
            unpack_bit_pairs(lanes, even, next);
        else
            unpack_fields(lanes, g);
        if constexpr (TYPE == TYPE_NVFP4)
            unpack_nvfp4_scales(lanes, g);
        else if constexpr (layout_has_zero_point(TYPE))
            unpack_zero_points(lanes);
        else
            unpack_scales(lanes, g);
    }

    /* Takes CENTRE from the levels, and multiplies in the integer scales that fit. Q3_K's do once they are negated. */
    DEVICE_FUNCTION void centre() {
        constexpr bool FOLDS = folds_scales(TYPE);
        constexpr int SIGN = TYPE == TYPE_Q3_K ? -1 : 1;
#pragma unroll
        for (int i = 0; i < GROUP_STEPS * ROWS; i++) {
            const int step = i / ROWS, r = i % ROWS;
            const uint32_t factor = FOLDS ? SIGN * static_cast<int8_t>(integers.word[r] >> step / 4 * 8) : 1;
            uint32_t &levels = steps[step].word[r];
            levels = CENTRE ? (levels * factor + BYTES(128 - CENTRE * factor)) ^ BYTES(128) : levels * factor;
            if (FOLDS) scales[step % PARTS][r] = SIGN * __uint_as_float(block_scales.word[r]);
        }
    }

  private:
    /* The indices of four entries from `first` on, which is a multiple of 4. */
    struct Indices {
        Line<ROWS> lows, highs = {};

        DEVICE_FUNCTION Indices(Lanes lanes, int g, int first)
            : lows(F::lanes_line(lanes, F::index_line({}, g, first))) {
            constexpr int HIGH_BITS = codebook_index_bits(TYPE) - 8;
            if constexpr (HIGH_BITS > 0) {
                const int start = F::high_index_bit({}, first), stride = F::high_index_bit({}, first + 1) - start;
                Line<ROWS> fields = F::high_index_word({}, lanes, g) >> start;
                highs = spread(fields, stride) & BYTES((1 << HIGH_BITS) - 1);
            }
        }

        /* To a byte each, by a product where no carry reaches a field. IQ1_M's middle two then change places. */
        static DEVICE_FUNCTION Line<ROWS> spread(const Line<ROWS> &fields, int stride) {
            if (TYPE == TYPE_IQ1_M) return (fields & 0x7777) * 0x1001;
            if (TYPE == TYPE_IQ2_XS) return (fields & 0x55) * 0x00041041;
            return TYPE == TYPE_IQ3_S ? (fields & 15) * 0x00204081 : F::spread_fields(fields, stride);
        }

        DEVICE_FUNCTION uint32_t of(int entry, int r) const {
            const int high = TYPE == TYPE_IQ1_M ? entry / 2 + entry % 2 * 2 : entry;
            return permute(lows.word[r], highs.word[r], 0xCC40 + 16 * high + entry);
        }
    };

    DEVICE_FUNCTION void select_entry(int entry, int r, uint32_t low, uint32_t high, uint32_t selectors) {
        steps[2 * entry].word[r] = permute(low, high, selectors);
        steps[2 * entry + 1].word[r] = permute(low, high, high_selectors(selectors));
    }

    DEVICE_FUNCTION void unpack_iq1(Lanes lanes, int g, const uint32_t *codebook) {
        const Indices indices(lanes, g, 0);
        const Line<ROWS> rest = F::iq1_rest(lanes, g);
#pragma unroll
        for (int i = 0; i < 4 * ROWS; i++) {
            const int e = i / ROWS, r = i % ROWS, sign = TYPE == TYPE_IQ1_S ? 15 : 4 * e + 3;
            const uint32_t values = rest.word[r] & 1U << sign ? nibble_values<TYPE>(8) : nibble_values<TYPE>(0);
            select_entry(e, r, values, 0, codebook[indices.of(e, r)]);
        }
    }

    /* A weight's sign becomes bit 2 of its selector. Swapping the middle nibbles of each half of the signs gathers
     * those of steps 0 to 3 in the even bytes, a nibble for each of a step's weights, and those of steps 4 to 7 in the
     * odd. */
    DEVICE_FUNCTION void unpack_iq2(Lanes lanes, int g, const uint32_t *codebook) {
        const Indices indices(lanes, g, 0);
        const Line<ROWS> stored = F::group_signs({}, lanes, g), differences = (stored ^ stored >> 4) & 0x00F000F0;
        const Line<ROWS> swapped = stored ^ differences ^ differences << 4;
#pragma unroll
        for (int i = 0; i < 4 * ROWS; i++) {
            const int e = i / ROWS, r = i % ROWS;
            const uint32_t signs = permute(swapped.word[r], swapped.word[r] >> 1, e < 2 ? 0x6420 : 0x7531);
            select_entry(e, r, in_register(nibble_values<TYPE>(0)), nibble_values<TYPE>(8),
                         codebook[indices.of(e, r)] | (signs << (e % 2 ? 0 : 2) & 0x44444444));
        }
    }

    /* Negates the bytes whose sign is set in bit `step`. None is 0, and IQ3_S's are odd. A mask is 255 times its
     * bytes' lowest bits, so 0x01010101 times it is minus those. */
    static DEVICE_FUNCTION uint32_t with_signs(uint32_t magnitudes, uint32_t signs, int step) {
        const uint32_t mask = permute(signs << (7 - step), 0, 0xBA98);
        return TYPE == TYPE_IQ3_S ? magnitudes ^ (mask & BYTES(0xFE)) : (magnitudes + mask * BYTES(1)) ^ mask;
    }

    DEVICE_FUNCTION void unpack_iq3(Lanes lanes, int g, const uint32_t *codebook) {
        const Line<ROWS> signs = F::group_signs({}, lanes, g);
#pragma unroll
        for (int first = 0; first < GROUP_STEPS; first += 4) {
            const Indices indices(lanes, g, first);
#pragma unroll
            for (int i = 0; i < 4 * ROWS; i++) {
                const int r = i % ROWS, step = first + i / ROWS;
                steps[step].word[r] = with_signs(codebook[indices.of(i / ROWS, r)], signs.word[r], step);
            }
        }
    }

    /* Four steps have one digit of four lines, but for the block's last four, which are four digits of one line. */
    DEVICE_FUNCTION void unpack_base3(Lanes lanes, int g) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const bool last = half && g == 7;
            const Lanes own = F::lanes_after(lanes, int64_t{g < 5 ? 4 * half : 8} * LINE_BYTES);
            const int digit = g < 5 ? g : 2 * (g - 5) + half;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const Line<ROWS> bytes = F::lanes_line(own, last ? 4 : i);
                steps[4 * half + i] =
                    each_row<ROWS>([&](int r) { return base3_digit(bytes.word[r], last ? i : digit); });
            }
        }
    }

    DEVICE_FUNCTION void unpack_nibbles(Lanes lanes, int g) {
        constexpr int FIRST_LINE = TYPE == TYPE_IQ4_XS ? 2 : TYPE == TYPE_NVFP4 ? 1 : 0;
#pragma unroll
        for (int line = 0; line < GROUP_STEPS / 2; line++) {
            const Line<ROWS> nibbles =
                F::lanes_line(F::lanes_after(lanes, int64_t{4} * g * LINE_BYTES), FIRST_LINE + line);
            const int step = TYPE == TYPE_NVFP4 ? line / 2 * 4 + line % 2 : line, other = step + 4 / PARTS;
#pragma unroll
            for (int r = 0; r < ROWS; r++) look_up<TYPE>(nibbles.word[r], steps[step].word[r], steps[other].word[r]);
        }
    }

    /* Each half of a block of TQ2_0, Q2_K or Q3_K has eight lines. Q3_K's third bits are rotated into place. */
    DEVICE_FUNCTION void unpack_bit_pairs(Lanes lanes, int first, int next) {
        constexpr int FIRST_LINE = TYPE == TYPE_Q3_K ? 8 : TYPE == TYPE_Q2_K ? 4 : 0;
        const Lanes own = F::lanes_after(lanes, int64_t{first / 4} * GROUP_STEPS * LINE_BYTES);
        const int turn = first - 2 - next;
#pragma unroll
        for (int step = 0; step < GROUP_STEPS; step++) {
            steps[step] = F::lanes_line(own, FIRST_LINE + step) >> first % 4 * 2 & BYTES(3 * gain(next));
            if constexpr (TYPE == TYPE_Q3_K) {
                const Line<ROWS> thirds = F::lanes_line(lanes, step);
                steps[step] = steps[step] | ((thirds >> (turn & 31) | thirds << (-turn & 31)) & BYTES(4 * gain(next)));
            }
        }
    }

    /* Levels of 8 bits are moved down by 128. */
    DEVICE_FUNCTION void unpack_fields(Lanes lanes, int g) {
#pragma unroll
        for (int step = 0; step < GROUP_STEPS; step++)
            steps[step] = F::unpack_step({}, lanes, g, step) ^ BYTES(TOP > 127 ? 128 : 0);
    }

    DEVICE_FUNCTION void unpack_nvfp4_scales(Lanes lanes, int g) {
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const Line<ROWS> bytes = F::lanes_line(lanes, 0) >> 8 * (PARTS * g + part);
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                scales[part][r] = half_value(bytes.word[r] << 7 & 0x3F80) * (level_unit(TYPE) / E4M3_AS_HALF);
        }
    }

    DEVICE_FUNCTION void unpack_zero_points(Lanes lanes) {
        const Line<ROWS> scale = F::block_scale({}, lanes), zeros = F::last_bytes(lanes);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            scales[0][r] = __uint_as_float(scale.word[r]);
            offsets[0][r] = scales[0][r] * (byte_value(zeros.word[r], 0) - (TOP > 127 ? 128 : 0));
        }
    }

    /* The integer scales of the group's parts, in the lowest bytes. Two types keep each group's in its own words. */
    static DEVICE_FUNCTION Line<ROWS> integer_scales(Lanes lanes, int g) {
        if constexpr (TYPE == TYPE_IQ1_S) return (F::iq1_rest(lanes, g) >> 11 & 14) | 1;
        if constexpr (TYPE == TYPE_IQ2_XXS || TYPE == TYPE_IQ3_XXS) {
            const Line<ROWS> bits = F::stored_signs({}, lanes, g) >> 25 & 0x55;
            return each_row<ROWS>([&](int r) { return __dp4a(permute(0x200, 0x604, bits.word[r]), 0x401U, 1U); });
        }
        return F::part_scales({}, lanes, g * PARTS / 4) >> g * PARTS % 4 * 8;
    }

    /* A half times a byte, exactly. The byte is put into the mantissa of 32768, and that is taken away again. */
    template <bool SIGNED>
    static DEVICE_FUNCTION float times_byte(float half, uint32_t word, int byte) {
        const uint32_t bits = permute(word ^ BYTES(SIGNED ? 128 : 0), 0x47000000, 0x7404 + 16 * byte);
        return fmaf(__uint_as_float(bits), half, half * (SIGNED ? -32896.0F : -32768.0F));
    }

    DEVICE_FUNCTION void unpack_scales(Lanes lanes, int g) {
        constexpr bool INTEGERS = layout_is_wide(TYPE) && !layout_is_ternary(TYPE);
        Line<ROWS> offset = {}, minimums = {};
        block_scales = F::block_scale({}, lanes);
        if constexpr (OFFSETS) offset = F::block_offset({}, lanes);
        if constexpr (INTEGERS) integers = integer_scales(lanes, g);
        if constexpr (INTEGERS && OFFSETS) minimums = F::part_minimums({}, lanes, g * PARTS / 4) >> g * PARTS % 4 * 8;
#pragma unroll
        for (int i = 0; i < PARTS * ROWS; i++) {
            const int part = i / ROWS, r = i % ROWS;
            const float scale = __uint_as_float(block_scales.word[r]) * level_unit(TYPE),
                        added = __uint_as_float(offset.word[r]);
            scales[part][r] = INTEGERS ? times_byte<SIGNED_SCALES>(scale, integers.word[r], part) : scale;
            offsets[part][r] = INTEGERS ? times_byte<false>(added, minimums.word[r], part) : -added;
        }
    }
};

template <weight_type KNOWN>
struct TypeTag {
    static constexpr weight_type TYPE = KNOWN;
};

/* Calls function(TypeTag<type>()) if the type is quantised. */
template <typename Function>
DEVICE_FUNCTION void with_quantised_type(weight_type type, Function function) {
#define TYPE_CASE(name, ...)                                                                                           \
    case TYPE_##name:                                                                                                  \
        return function(TypeTag<TYPE_##name>());
    switch (type) {
        QUANTISED_LAYOUTS(TYPE_CASE)
    default:
        return;
    }
#undef TYPE_CASE
}
