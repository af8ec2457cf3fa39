/* From the lines of a quantised panel to levels and scales, for several rows at once and one block of 256 inputs.
 *
 * The CPU's vector kernels and the CUDA kernels both include this, after they define:
 *   known_type                   what holds a weight_type that is a constant where a kernel is compiled
 *   vuint                        32 bits for each row, with C's operators
 *   row_lanes                    where those rows are, with lanes_after, lanes_line, lanes_tail and lanes_tail_as_half
 *   half_bits(word)              the bits of the float that equals its low half
 *   map_nibbles(type, nibbles)   each byte's nibble_levels
 * The decoders in this folder describe the files' blocks, and layout.h how panels differ from them. */

#define BYTES(value) ((uint32_t)(value)*0x01010101U)

INLINE vuint move_bits(vuint word, int from, int to) {
    return from < to ? word << (to - from) : word >> (from - to);
}

/* Steps 0 to 3 are the low nibbles of four lines, and steps 4 to 7 the high ones. */
INLINE vuint group_nibbles(row_lanes lanes, int first_line, int step) {
    return lanes_line(lanes, first_line + step % 4) >> (step / 4 * 4) & BYTES(15);
}

/* The lanes of a narrow type's group, counted from the block of `lanes`. Its levels begin at line 0. */
INLINE row_lanes narrow_group(known_type type, row_lanes lanes, int group) {
    const int lines = type == TYPE_Q1_0 ? 1 : type == TYPE_Q2_0 ? 2 : layout_words(type) / layout_groups(type) / 4 * 4;
    const int others = layout_words(type) - lines * layout_groups(type);
    const uint32_t blocks = (uint32_t)group / layout_groups(type), level_bytes = lines * LINE_BYTES;
    const uint32_t other_bytes = (uint32_t)layout_block_bytes(type) - layout_groups(type) * level_bytes;
    return lanes_after(lanes, (int64_t)others * LINE_BYTES + (group * level_bytes + blocks * other_bytes));
}

/* `lanes` are narrow_group's. */
INLINE vuint narrow_step(known_type type, row_lanes lanes, int step) {
    switch (type) {
    case TYPE_Q8_0:
        return lanes_line(lanes, step) ^ BYTES(128);
    case TYPE_Q5_0:
    case TYPE_Q5_1:
        return group_nibbles(lanes, 0, step) | (move_bits(lanes_line(lanes, -1), step, 4) & BYTES(16));
    case TYPE_IQ4_NL:
    case TYPE_MXFP4:
        return map_nibbles(type, group_nibbles(lanes, 0, step));
    case TYPE_NVFP4:
        return map_nibbles(type, lanes_line(lanes, step / 4 * 2 + step % 2) >> (step / 2 % 2 * 4) & BYTES(15));
    case TYPE_Q1_0:
        return move_bits(lanes_line(lanes, 0), step, 1) & BYTES(2);
    case TYPE_Q2_0:
        return lanes_line(lanes, step / 4) >> (step % 4 * 2) & BYTES(3);
    default:
        return layout_of(type).top > 15 ? lanes_line(lanes, step) : group_nibbles(lanes, 0, step);
    }
}

/* TQ1_0 has runs of 8, 4 and 1 lines. The first digits of a run's lines are consecutive steps, then the second ones. */
INLINE int base3_run_lines(int line) {
    return line < 8 ? 8 : line < 12 ? 4 : 1;
}

INLINE int base3_run_start(int line) {
    return line < 8 ? 0 : line < 12 ? 8 : 12;
}

/* The levels of one step of one group, for a type that is not in CODED_LAYOUTS. */
INLINE vuint unpack_step(known_type type, row_lanes lanes, int group, int step) {
    if (!layout_is_wide(type)) return narrow_step(type, narrow_group(type, lanes, group), step);
    switch (type) {
    case TYPE_TQ2_0:
        return lanes_line(lanes, group / 4 * 8 + step) >> (group % 4 * 2) & BYTES(3);
    case TYPE_Q2_K:
        return lanes_line(lanes, 4 + group / 4 * 8 + step) >> (group % 4 * 2) & BYTES(3);
    case TYPE_Q3_K:
        return (lanes_line(lanes, 8 + group / 4 * 8 + step) >> (group % 4 * 2) & BYTES(3)) |
               (move_bits(lanes_line(lanes, step), group, 2) & BYTES(4));
    case TYPE_Q4_K:
        return lanes_line(lanes, 4 + group / 2 * 8 + step) >> (group % 2 * 4) & BYTES(15);
    case TYPE_Q5_K:
        return (lanes_line(lanes, 12 + group / 2 * 8 + step) >> (group % 2 * 4) & BYTES(15)) |
               (move_bits(lanes_line(lanes, 4 + step), group, 4) & BYTES(16));
    case TYPE_Q6_K:
        return (lanes_line(lanes, group / 4 * 16 + group % 2 * 8 + step) >> (group / 2 % 2 * 4) & BYTES(15)) |
               (move_bits(lanes_line(lanes, 32 + group / 4 * 8 + step), group % 4 * 2, 4) & BYTES(48));
    default:
        return map_nibbles(type, group_nibbles(lanes, 2 + 4 * group, step));
    }
}

/* Where a file has 7 signs for 8 weights: the places of the eighths. */
#define SPARE_SIGNS 0xAA000000U

INLINE vuint stored_signs(known_type type, row_lanes lanes, int group) {
    return lanes_line(lanes, type == TYPE_IQ2_S     ? 8 + group
                             : type == TYPE_IQ3_XXS ? 16 + group
                             : type == TYPE_IQ3_S   ? 18 + group
                                                    : 2 * group + 1);
}

/* The 16 bits that a group of IQ1 has beside its indices' low bytes, with other bits above them. */
INLINE vuint iq1_rest(row_lanes lanes, int group) {
    return lanes_line(lanes, 8 + group / 2) >> (group % 2 * 16);
}

/* Bit s of each byte is the top bit of step s's nibble. */
INLINE vuint group_signs(known_type type, row_lanes lanes, int group) {
    if (type == TYPE_IQ1_S) return ((iq1_rest(lanes, group) >> 15 & 1U) ^ 1U) + ~0U;
    if (type == TYPE_IQ1_M) {
        vuint bits = iq1_rest(lanes, group) >> 3 & 0x1111U;
        bits = (bits | bits >> 2) & 0x0505U;
        return ((bits | bits >> 4) & 0x55U) * BYTES(3);
    }
    vuint signs = stored_signs(type, lanes, group);
    if (type == TYPE_IQ2_S || type == TYPE_IQ3_S) return signs;
    /* The sum includes the spare bit, so adding it takes that bit out again. */
    vuint parity = signs ^ signs << 16;
    parity = parity ^ parity << 8;
    return signs ^ ((parity ^ parity << 1) & SPARE_SIGNS);
}

INLINE int group_entries(known_type type) {
    return GROUP_VALUES / codebook_entry_weights(type);
}

/* The line with the low bytes of four entries' indices. */
INLINE int index_line(known_type type, int group, int entry) {
    bool paired = type == TYPE_IQ2_XXS || type == TYPE_IQ2_XS || codebook_entry_weights(type) == 4;
    return (paired ? 2 * group : group) + entry / 4;
}

/* Where indices have more than 8 bits: the word with the others of a group. An entry's start at high_index_bit. */
INLINE vuint high_index_word(known_type type, row_lanes lanes, int group) {
    if (type == TYPE_IQ1_S || type == TYPE_IQ1_M) return iq1_rest(lanes, group);
    if (type == TYPE_IQ2_XS) return stored_signs(type, lanes, group);
    return lanes_line(lanes, 16 + group / 4) >> (group % 4 * 8);
}

INLINE int high_index_bit(known_type type, int entry) {
    if (type == TYPE_IQ2_XS) return 25 + 2 * entry;
    return type == TYPE_IQ1_M ? 4 * entry : (codebook_index_bits(type) - 8) * entry;
}

/* From the four lowest fields of `bits` bits, to a byte each. */
INLINE vuint spread_fields(vuint word, int bits) {
    uint32_t two = (1U << 2 * bits) - 1;
    word = (word & two) | (word << (16 - 2 * bits) & two << 16);
    return (word | word << (8 - bits)) & BYTES((1 << bits) - 1);
}

/* Four groups' scales, from the spare bits of their signs. */
INLINE vuint spare_scales(known_type type, row_lanes lanes, int word) {
    vuint bits = stored_signs(type, lanes, 4 * word) >> 25 & 0x55U;
    UNROLLED
    for (int i = 1; i < 4; i++)
        bits = bits | (stored_signs(type, lanes, 4 * word + i) >> (25 - 8 * i) & 0x55U << 8 * i);
    bits = (bits | bits >> 1) & BYTES(0x33);
    return (bits | bits >> 2) & BYTES(15);
}

INLINE vuint codebook_scales(known_type type, row_lanes lanes, int word) {
    if (type == TYPE_IQ1_M) return spread_fields(lanes_line(lanes, 12 + word / 2) >> (word % 2 * 16), 3);
    if (type == TYPE_IQ2_XXS || type == TYPE_IQ3_XXS) return spare_scales(type, lanes, word);
    if (type != TYPE_IQ1_S) {
        const int first_line = layout_words(type) - layout_parts(type) / 8;
        return spread_fields(lanes_line(lanes, first_line + word / 2) >> (word % 2 * 16), 4);
    }
    vuint early = lanes_line(lanes, 8 + 2 * word), late = lanes_line(lanes, 9 + 2 * word);
    return (early >> 12 & 7U) | (early >> 20 & 0x700U) | (late << 4 & 0x70000U) | (late >> 4 & 0x7000000U);
}

/* Q4_K's and Q5_K's scales, or their minimums. */
INLINE vuint six_bit_fields(row_lanes lanes, int minimums, int word) {
    vuint early = lanes_line(lanes, 1 + minimums);
    return word ? (lanes_line(lanes, 3) >> (4 * minimums) & BYTES(15)) | (early >> 2 & BYTES(48)) : early & BYTES(63);
}

/* Bytes of 6 bits less 32, from their nibbles and top bit pairs. */
INLINE vuint centred_six_bits(vuint nibbles, vuint pairs) {
    return ((nibbles | pairs << 4) + BYTES(96)) ^ BYTES(128);
}

/* The integer scales of a wide block's parts, from 4 * word on, as signed bytes. */
INLINE vuint part_scales(known_type type, row_lanes lanes, int word) {
    switch (type) {
    case TYPE_TQ1_0:
    case TYPE_TQ2_0:
        return (lanes_line(lanes, 0) & 0U) | BYTES(1);
    case TYPE_Q2_K:
        return lanes_line(lanes, word) & BYTES(15);
    case TYPE_Q3_K:
        return centred_six_bits(lanes_line(lanes, 24 + word % 2) >> (word / 2 * 4) & BYTES(15),
                                lanes_line(lanes, 26) >> (2 * word) & BYTES(3));
    case TYPE_Q4_K:
    case TYPE_Q5_K:
        return six_bit_fields(lanes, 0, word);
    case TYPE_Q6_K:
        return lanes_line(lanes, 48 + word);
    case TYPE_IQ4_XS:
        return centred_six_bits(spread_fields(lanes_line(lanes, 1) >> (16 * word), 4),
                                spread_fields(lanes_line(lanes, 0) >> (16 + 8 * word), 2));
    default:
        return codebook_scales(type, lanes, word) << 1 | BYTES(1);
    }
}

/* Likewise their minimums, where the centre is 0. */
INLINE vuint part_minimums(known_type type, row_lanes lanes, int word) {
    return type == TYPE_Q2_K ? lanes_line(lanes, word) >> 4 & BYTES(15) : six_bit_fields(lanes, 1, word);
}

INLINE vuint block_halves(known_type type, row_lanes lanes) {
    return lanes_line(lanes, type == TYPE_Q2_K ? 20 : 0);
}

/* The E4M3 scale of a part of NVFP4's block, moved to bit `to`. */
INLINE vuint nvfp4_scale(row_lanes lanes, int part, int to) {
    return move_bits(lanes_line(lanes, 0), 8 * part, to) & 0x7FU << to;
}

/* The bits of a block's own scale, which level_unit still multiplies. `lanes` are at that block, even a narrow one. */
INLINE vuint block_scale(known_type type, row_lanes lanes) {
    if (type == TYPE_MXFP4) return lanes_tail(lanes, type) << 23;
    if (type == TYPE_INT4) return lanes_tail(lanes, type) << 16;
    if (layout_of(type).tail) return lanes_tail_as_half(lanes, type);
    if (type != TYPE_IQ1_M) return half_bits(block_halves(type, lanes));
    vuint two = (lanes_line(lanes, 12) >> 12 & 0x000F000FU) | (lanes_line(lanes, 13) >> 4 & 0x0F000F00U);
    return half_bits(two | two >> 12);
}

/* Without a centre or a zero point: what a narrow block adds to its weights, or what multiplies the minimums that a
 * wide one takes from them. */
INLINE vuint block_offset(known_type type, row_lanes lanes) {
    return half_bits(block_halves(type, lanes) >> 16);
}
