/* Blocks of 256 weights that are indices into a codebook. An integer scale s multiplies by 2s + 1. */
#include "kernels/formats/blocks.h"
#include "kernels/formats/codebook.h"

const uint32_t codebook_entries[CODEBOOK_ENTRIES] = {
#include "kernels/formats/codebook_entries.h"
};

/* Writes one entry's weights, and returns their end. Bit j of `signs` is weight j's. */
static float *put_entry(enum weight_type type, int index, uint32_t signs, float block_scale, int integer,
                        float *values) {
    uint32_t entry = codebook_entries[codebook_start(type) + index];
    float scale = block_scale * (float)(2 * integer + 1) * level_unit(type);
    for (int j = 0; j < codebook_entry_weights(type); j++)
        *values++ =
            scale * (float)nibble_value(type, (int)((entry >> (j % 4 * 8 + j / 4 * 4) & 7) | (signs >> j & 1) << 3));
    return values;
}

/* Seven signs are stored. The eighth makes the number of negative weights even. */
static uint32_t eight_signs(uint32_t seven) {
    seven &= 127;
    return seven | (uint32_t)__builtin_parity(seven) << 7;
}

/* a half, 32 low bytes of indices, and for each group: four indices' top 3 bits, a scale of 3 bits, the eighth's sign
 */
void decode_iq1_s(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(IQ1_S, block, count))
        for (int64_t e = 0; e < 32; e++) {
            int rest = load_u16(block + 34 + e / 4 * 2), index = block[2 + e] | (rest >> e % 4 * 3 & 7) << 8;
            values = put_entry(TYPE_IQ1_S, index, rest >> 15 ? 255 : 0, load_half(block), rest >> 12 & 7, values);
        }
}

/* 32 low bytes of indices; a nibble for each, with its top 3 bits and the eighth's sign; and four times 16 bits, with
 * four scales of 3 bits and a nibble of the half */
void decode_iq1_m(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(IQ1_M, block, count)) {
        int half = 0;
        for (int64_t i = 0; i < 4; i++) half |= block[49 + 2 * i] >> 4 << 4 * i;
        for (int64_t e = 0; e < 32; e++) {
            int rest = field(block + 32, 4, e), integer = load_u16(block + 48 + e / 8 * 2) >> e % 8 / 2 * 3 & 7;
            values = put_entry(TYPE_IQ1_M, block[e] | (rest & 7) << 8, rest & 8 ? 255 : 0,
                               half_to_float((uint16_t)half), integer, values);
        }
    }
}

/* a half, and for each group: four indices, then four times 7 signs and a scale of 4 bits */
void decode_iq2_xxs(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(IQ2_XXS, block, count))
        for (int64_t e = 0; e < 32; e++) {
            const uint8_t *group = block + 2 + e / 4 * 8;
            uint32_t rest = load_u32(group + 4);
            values = put_entry(TYPE_IQ2_XXS, group[e % 4], eight_signs(rest >> e % 4 * 7), load_half(block),
                               (int)(rest >> 28), values);
        }
}

/* a half, 32 times an index of 9 bits and 7 signs, 16 scales of 4 bits */
void decode_iq2_xs(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(IQ2_XS, block, count))
        for (int64_t e = 0; e < 32; e++) {
            int entry = load_u16(block + 2 + 2 * e);
            values = put_entry(TYPE_IQ2_XS, entry & 511, eight_signs(entry >> 9), load_half(block),
                               field(block + 66, 4, e / 2), values);
        }
}

/* a half, 32 low bytes of indices, 256 signs, the indices' top bit pairs, 16 scales of 4 bits */
void decode_iq2_s(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(IQ2_S, block, count))
        for (int64_t e = 0; e < 32; e++)
            values = put_entry(TYPE_IQ2_S, block[2 + e] | field(block + 66, 2, e) << 8, block[34 + e], load_half(block),
                               field(block + 74, 4, e / 2), values);
}

/* a half, 64 indices, and for each group four times 7 signs and a scale of 4 bits */
void decode_iq3_xxs(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(IQ3_XXS, block, count))
        for (int64_t e = 0; e < 64; e++) {
            uint32_t rest = load_u32(block + 66 + e / 8 * 4);
            values = put_entry(TYPE_IQ3_XXS, block[2 + e], eight_signs(rest >> e % 8 / 2 * 7) >> e % 2 * 4,
                               load_half(block), (int)(rest >> 28), values);
        }
}

/* a half, 64 low bytes of indices, their ninth bits, 256 signs, 8 scales of 4 bits */
void decode_iq3_s(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(IQ3_S, block, count))
        for (int64_t e = 0; e < 64; e++)
            values = put_entry(TYPE_IQ3_S, block[2 + e] | field(block + 66, 1, e) << 8, field(block + 74, 4, e),
                               load_half(block), field(block + 106, 4, e / 8), values);
}
