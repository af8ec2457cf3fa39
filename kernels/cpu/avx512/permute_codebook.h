/* The levels of a codebook type, by VBMI's permutations: each looks up 64 indices in 128 bytes of a table.
 *
 * A codebook is two planes, with a byte of each entry in each. In IQ1 and IQ2 a byte is a step's four magnitudes, of 2
 * bits. In IQ3 it is two of them, as nibbles. */
#pragma once

#include "kernels/cpu/vector/fields.h"

typedef uint8_t table_bytes __attribute__((vector_size(64), aligned(64)));

#ifdef KMOE_SIMDE
#define EACH_BYTE(value)                                                                                               \
    table_bytes out;                                                                                                   \
    for (int i = 0; i < 64; i++) out[i] = (uint8_t)(value);                                                            \
    return out
#define EACH_BIT(value)                                                                                                \
    uint64_t out = 0;                                                                                                  \
    for (int i = 0; i < 64; i++) out |= (uint64_t)((value) != 0) << i;                                                 \
    return out
#define VBMI_BYTES(plain, intrinsic) EACH_BYTE(plain)
#define VBMI_MASK(plain, intrinsic) EACH_BIT(plain)
#else
#define VBMI_BYTES(plain, intrinsic) return (table_bytes)(intrinsic)
#define VBMI_MASK(plain, intrinsic) return intrinsic
#endif

INLINE table_bytes permute_64(table_bytes table, table_bytes at) {
    VBMI_BYTES(table[at[i] % 64], _mm512_permutexvar_epi8((__m512i)at, (__m512i)table));
}

/* The bytes outside `mask` keep their indices. */
INLINE table_bytes permute_128(const table_bytes table[2], table_bytes at, uint64_t mask) {
    VBMI_BYTES(mask >> i & 1 ? table[at[i] / 64 % 2][at[i] % 64] : at[i],
               _mm512_mask2_permutex2var_epi8((__m512i)table[0], (__m512i)at, mask, (__m512i)table[1]));
}

/* Byte b of each word gets that word's bits from first + b * stride on. Those outside it are anything; first >= -8. */
INLINE table_bytes pick_fields(table_bytes words, int first, int stride) {
    const uint32_t places = BYTES(first + 64) + 0x03020100U * stride, in_next_word = places + BYTES(32);
    const uint64_t both = (uint64_t)in_next_word << 32 | places;
    VBMI_BYTES((uint64_t)((vuint)words)[i / 4] << 8 >> (((both >> i % 4 * 8) + 8) & 63),
               _mm512_multishift_epi64_epi8(_mm512_set1_epi64((int64_t)both), (__m512i)words));
}

INLINE table_bytes choose_bytes(uint64_t mask, table_bytes yes, table_bytes no) {
    VBMI_BYTES(mask >> i & 1 ? yes[i] : no[i], _mm512_mask_blend_epi8(mask, (__m512i)no, (__m512i)yes));
}

INLINE uint64_t bytes_with_bit(table_bytes bytes, int bit) {
    VBMI_MASK(bytes[i] >> bit & 1, _mm512_test_epi8_mask((__m512i)bytes, _mm512_set1_epi8((char)(1 << bit))));
}

/* Those whose bits under `mask` are `value`. */
INLINE uint64_t bytes_with(table_bytes bytes, int mask, int value) {
    VBMI_MASK((bytes[i] & mask) == value,
              _mm512_cmpeq_epi8_mask((__m512i)(bytes & (uint8_t)mask), _mm512_set1_epi8((char)value)));
}

INLINE uint64_t bytes_below(table_bytes bytes, table_bytes limits) {
    VBMI_MASK(bytes[i] < limits[i], _mm512_cmplt_epu8_mask((__m512i)bytes, (__m512i)limits));
}

INLINE vuint select_bits(uint32_t mask, vuint yes, vuint no) {
    enum { FIRST_UNDER_THIRD_ELSE_SECOND = 0xE4 };
    return (vuint)X86(ternarylogic_epi32)((x86_ints)yes, (x86_ints)no, (x86_ints)(mask + (vuint){0}),
                                          FIRST_UNDER_THIRD_ELSE_SECOND);
}

enum { IQ1_BUCKET = 16, SIGN_PLACES = 3 };

static struct {
    table_bytes planes[2][CODEBOOK_ENTRIES / 64];
    /* IQ1's codebook is sorted by its second plane, which changes at most once in a bucket of entries. These are each
     * bucket's first and last value, and the low byte of the index at which the last begins. */
    table_bytes first[2], last[2], change[2];
    /* By 6 bits, of which the lowest are a magnitude, and bit 3, 4 or 5 is the sign. */
    table_bytes levels[TYPE_ID_LIMIT][SIGN_PLACES];
    table_bytes zips[2]; /* the two planes' bytes side by side, for the first two entries of each word, or the last */
} permuted;

INLINE int magnitude_mask(enum weight_type type) {
    return codebook_entry_weights(type) == 8 ? 3 : 7;
}

static void prepare_permutations(void) {
    for (int e = 0; e < CODEBOOK_ENTRIES; e++)
        for (int p = 0; p < 2; p++) {
            uint32_t fours = codebook_entries[e] >> 4 * p & BYTES(3), twos = codebook_entries[e] >> 16 * p;
            permuted.planes[p][e / 64][e % 64] = e < CODEBOOK_IQ3_XXS ? fours * 0x01041040U >> 24 : twos | twos >> 4;
        }
    const uint8_t *second = (const uint8_t *)permuted.planes[1] + CODEBOOK_IQ1;
    for (int b = 0, start = 0; b < 128; b++, start += IQ1_BUCKET) {
        int change = start + IQ1_BUCKET - 1;
        while (change > start && second[change - 1] == second[change]) change--;
        permuted.first[b / 64][b % 64] = second[start];
        permuted.last[b / 64][b % 64] = second[change];
        permuted.change[b / 64][b % 64] = (uint8_t)change;
    }
    for (int i = 0; i < 64; i++) {
        for (int half = 0; half < 2; half++) permuted.zips[half][i] = i / 4 * 4 + 2 * half + i % 4 / 2 + i % 2 * 64;
        for (enum weight_type type = 0; type < TYPE_ID_LIMIT; type++)
            for (int place = 0; place < SIGN_PLACES; place++)
                permuted.levels[type][place][i] =
                    layout_centre(type) + nibble_value(type, (i & magnitude_mask(type)) | (i >> place & 8));
    }
}

INLINE bool is_iq1(enum weight_type type) {
    return codebook_start(type) == CODEBOOK_IQ1;
}

/* One plane's bytes, for four entries of a group from `entry` on. */
INLINE table_bytes look_up_plane(enum weight_type type, struct lanes lanes, int plane, int group, int entry) {
    const int high_bits = codebook_index_bits(type) - 8;
    table_bytes low = (table_bytes)lanes_line(lanes, index_line(type, group, entry)), high = {0};
    if (high_bits)
        high = pick_fields((table_bytes)high_index_word(type, lanes, group), high_index_bit(type, entry),
                           high_index_bit(type, 1) - high_index_bit(type, 0));
    if (is_iq1(type) && plane) {
        table_bytes bucket = (table_bytes)select_bits(BYTES(15), (vuint)low >> 4, (vuint)high << 4);
        return choose_bytes(bytes_below(low, permute_128(permuted.change, bucket, ~0UL)),
                            permute_128(permuted.first, bucket, ~0UL), permute_128(permuted.last, bucket, ~0UL));
    }
    const table_bytes *table = permuted.planes[plane] + codebook_start(type) / 64;
    const uint64_t upper = bytes_with_bit(low, 7);
    if (!high_bits) return permute_128(table + 2, permute_128(table, low, bytes_with(low, 128, 0)), upper);
    /* A permutation overwrites its indices, so up to four take turns on one register, each under a mask. */
    const int turns = (int)min64(1 << high_bits, 4), registers = (2 << high_bits) / turns;
    table_bytes found[4] = {low, low, low, low};
    UNROLLED
    for (int64_t turn = 0; turn < turns; turn++) {
        const uint64_t mask = bytes_with(high, turns - 1, (int)turn);
        UNROLLED
        for (int64_t r = 0; r < registers; r++)
            found[r] = permute_128(table + 4 * (r / 2 * turns + turn) + r % 2 * 2, found[r], mask);
    }
    const table_bytes early = choose_bytes(upper, found[1], found[0]), late = choose_bytes(upper, found[3], found[2]);
    return registers == 2 ? early : choose_bytes(bytes_with_bit(high, 2), late, early);
}

/* IQ1's first plane alone would fill the registers, so its look-ups are done for a whole block, a plane at a time. */
typedef struct permuted_block {
    table_bytes planes[2][8];
} codebook_block;

typedef struct permuted_group {
    table_bytes fields[4]; /* IQ1 and IQ2: the two planes. IQ3: two steps in each */
    vuint signs;
} codebook_group;

INLINE void codebook_begin(enum weight_type type, struct lanes lanes, codebook_block *block) {
    if (!is_iq1(type)) return;
    UNROLLED
    for (int plane = 0; plane < 2; plane++) {
        __asm__ volatile("" ::: "memory"); /* or the compiler keeps both planes' tables, by spilling them */
#pragma GCC unroll 1
        for (int g = 0; g < 8; g += 2) {
            UNROLLED
            for (int i = 0; i < 2; i++) block->planes[plane][g + i] = look_up_plane(type, lanes, plane, (g & 6) + i, 0);
        }
    }
}

INLINE codebook_group codebook_take_group(enum weight_type type, struct lanes lanes, const codebook_block *block,
                                          int g) {
    codebook_group group = {.signs = group_signs(type, lanes, g)};
    UNROLLED
    for (int e = 0; e < group_entries(type); e += 4) {
        const table_bytes planes[2] = {is_iq1(type) ? block->planes[0][g] : look_up_plane(type, lanes, 0, g, e),
                                       is_iq1(type) ? block->planes[1][g] : look_up_plane(type, lanes, 1, g, e)};
        UNROLLED
        for (int i = 0; i < 2; i++)
            group.fields[e / 2 + i] =
                group_entries(type) == 4 ? planes[i] : permute_128(planes, permuted.zips[i], ~0UL);
    }
    return group;
}

#define CODEBOOK_GROUP_LOOP UNROLLED

/* Has the compiler make a group here, and not where it is used. */
INLINE void codebook_keep(enum weight_type type, codebook_group *group) {
    UNROLLED
    for (int i = 0; i < group_entries(type) / 2; i++) KEEP(group->fields[i]);
    (void)group; /* KEEP is empty under SIMDe */
}

/* IQ1's levels need no table: they are 8 times a magnitude, plus 2 unless the entry's sign is set. Of the other types,
 * three steps share a shift of the signs. */
INLINE vuint codebook_step(enum weight_type type, codebook_group *group, int step) {
    if (is_iq1(type)) {
        vuint twos = ~(type == TYPE_IQ1_S ? group->signs : move_bits(group->signs, step | 1, 1)) & BYTES(2);
        return select_bits(BYTES(3 << 3), (vuint)pick_fields(group->fields[step % 2], step / 2 * 8 - 3, 2), twos);
    }
    const int place = step % SIGN_PLACES;
    vuint magnitudes = (vuint)(group_entries(type) == 4 ? pick_fields(group->fields[step % 2], step / 2 * 8, 2)
                                                        : pick_fields(group->fields[step / 2], step % 2 * 16, 4));
    vuint index = select_bits(BYTES(magnitude_mask(type)), magnitudes, move_bits(group->signs, step - place, 3));
    return (vuint)permute_64(permuted.levels[type][place], (table_bytes)index);
}
