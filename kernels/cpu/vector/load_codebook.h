/* The levels of a codebook type, with a load for each entry, straight into its lane. */
#pragma once

#include "kernels/cpu/vector/fields.h"

/* Indices of 8 bits are read from the panel. Longer ones are put together for a whole block first, two in a word. */
typedef struct loaded_block {
    vuint index_pairs[8][GROUP_STEPS / 2];
} codebook_block;

typedef struct loaded_group {
    const uint8_t *indices;
    vuint signs, entries[4];
} codebook_group;

/* The indices of four entries: the first and third in one word, and the second and fourth in the next. */
INLINE void pair_indices(enum weight_type type, struct lanes lanes, int group, int entry, vuint pairs[2]) {
    const int stride = high_index_bit(type, 1) - high_index_bit(type, 0);
    const uint32_t high_mask = ((1U << codebook_index_bits(type)) - 256) * 0x10001U;
    vuint low = lanes_line(lanes, index_line(type, group, entry));
    vuint high = high_index_word(type, lanes, group) >> high_index_bit(type, entry);
    high = (high & 0xFFU) | high << (16 - 2 * stride);
    UNROLLED
    for (int i = 0; i < 2; i++) pairs[i] = (low >> 8 * i & 0x00FF00FFU) | (high << (8 - i * stride) & high_mask);
}

INLINE void codebook_begin(enum weight_type type, struct lanes lanes, codebook_block *block) {
    if (codebook_index_bits(type) == 8) return;
    UNROLLED
    for (int g = 0; g < 8; g++) {
        UNROLLED
        for (int e = 0; e < group_entries(type); e += 4) pair_indices(type, lanes, g, e, &block->index_pairs[g][e / 2]);
    }
}

INLINE codebook_group codebook_take_group(enum weight_type type, struct lanes lanes, const codebook_block *block,
                                          int group) {
    const uint8_t *in_panel = lanes_after(lanes, (int64_t)index_line(type, group, 0) * LINE_BYTES).block;
    return (codebook_group){.indices = codebook_index_bits(type) == 8 ? in_panel + 4 * lanes.first
                                                                      : (const uint8_t *)block->index_pairs[group],
                            .signs = group_signs(type, lanes, group)};
}

/* A group is hundreds of instructions, and eight would not fit the cache of decoded ones. */
#define CODEBOOK_GROUP_LOOP _Pragma("GCC unroll 1")

INLINE void codebook_keep(enum weight_type type, codebook_group *group) {
    (void)type, (void)group;
}

/* Loads bound this, so one gives two indices: those of this entry and of one soon after it. */
INLINE void load_entries(enum weight_type type, codebook_group *group, int64_t entry) {
    const bool bytes = codebook_index_bits(type) == 8;
    const int64_t apart = bytes ? 1 : 2;
    if (entry & apart) return;
    const uint8_t *at = group->indices + (bytes ? entry / 4 * LINE_BYTES + entry % 4
                                                : (entry / 4 * 2 + entry % 2) * (int64_t)sizeof(vuint));
    const uint32_t *table = codebook_entries + codebook_start(type), *words[2][LANES];
    UNROLLED
    for (int64_t lane = 0; lane < LANES; lane++) {
        uint32_t pair = bytes ? load_short(at + 4 * lane) : load_word(at + 4 * lane);
        words[0][lane] = table + (pair & (bytes ? 0xFFU : 0xFFFFU));
        words[1][lane] = table + (pair >> (bytes ? 8 : 16));
    }
    group->entries[entry % 4] = load_lanes(words[0]);
    group->entries[entry % 4 + apart] = load_lanes(words[1]);
}

/* Steps are taken in order. */
INLINE vuint codebook_step(enum weight_type type, codebook_group *group, int step) {
    const int entry_steps = codebook_entry_weights(type) / 4;
    if (step % entry_steps == 0) load_entries(type, group, step / entry_steps);
    vuint magnitudes = group->entries[step / entry_steps % 4] >> (step % entry_steps * 4);
    /* x86's shuffle ignores the next nibble, whose top bit is clear. */
    if (entry_steps > 1 && !SHUFFLE_TAKES_NIBBLES) magnitudes &= BYTES(7);
    return map_nibbles(type, magnitudes | (move_bits(group->signs, step, 3) & BYTES(8)));
}
