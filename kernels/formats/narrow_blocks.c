/* Blocks of 32 weights with one scale. */
#include "kernels/formats/blocks.h"
#include "kernels/formats/codebook.h"

/* `fifths` may be NULL. */
static void decode_linear(const uint8_t *nibbles, const uint8_t *fifths, int centre, float scale, float minimum,
                          float *values) {
    for (int i = 0; i < 32; i++)
        values[i] =
            scale * (float)(nibble(nibbles, 16, i) + (fifths ? 16 * field(fifths, 1, i) : 0) - centre) + minimum;
}

/* scale, 16 bytes of nibbles */
void decode_q4_0(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q4_0, block, count), values += BLOCK_VALUES_Q4_0)
        decode_linear(block + 2, NULL, 8, load_half(block), 0, values);
}

void decode_int4(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(INT4, block, count), values += BLOCK_VALUES_INT4)
        decode_linear(block + 2, NULL, 8, bfloat_to_float(load_u16(block)), 0, values);
}

/* scale, minimum, 16 bytes of nibbles */
void decode_q4_1(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q4_1, block, count), values += BLOCK_VALUES_Q4_1)
        decode_linear(block + 4, NULL, 0, load_half(block), load_half(block + 2), values);
}

/* scale, 32 fifth bits, 16 bytes of nibbles */
void decode_q5_0(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q5_0, block, count), values += BLOCK_VALUES_Q5_0)
        decode_linear(block + 6, block + 2, 16, load_half(block), 0, values);
}

/* scale, minimum, 32 fifth bits, 16 bytes of nibbles */
void decode_q5_1(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q5_1, block, count), values += BLOCK_VALUES_Q5_1)
        decode_linear(block + 8, block + 4, 0, load_half(block), load_half(block + 2), values);
}

/* scale, 16 bytes of nibbles */
void decode_iq4_nl(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(IQ4_NL, block, count), values += BLOCK_VALUES_IQ4_NL) {
        float scale = load_half(block);
        for (int i = 0; i < 32; i++) values[i] = scale * (float)nibble_value(TYPE_IQ4_NL, nibble(block + 2, 16, i));
    }
}

/* the scale's exponent, 16 bytes of nibbles */
void decode_mxfp4(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(MXFP4, block, count), values += BLOCK_VALUES_MXFP4) {
        float scale = e8m0_to_float(block[0]) * level_unit(TYPE_MXFP4);
        for (int i = 0; i < 32; i++) values[i] = scale * (float)nibble_value(TYPE_MXFP4, nibble(block + 1, 16, i));
    }
}

/* scale, 32 signed bytes */
void decode_q8_0(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; NEXT_BLOCK(Q8_0, block, count), values += BLOCK_VALUES_Q8_0) {
        float scale = load_half(block);
        for (int i = 0; i < 32; i++) values[i] = scale * (float)(int8_t)block[2 + i];
    }
}
