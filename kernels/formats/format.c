/* Decoding and encoding the blocks that files store. Blocks may have any alignment. */
#include "kernels/formats/format.h"

#include "kernels/formats/half.h"

static uint16_t load_u16(const uint8_t *bytes) {
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

static void store_u16(uint8_t *bytes, uint16_t value) {
    memcpy(bytes, &value, sizeof value);
}

static float load_half(const uint8_t *bytes) {
    return half_to_float(load_u16(bytes));
}

static void decode_f32(const void *blocks, float *values, int64_t count) {
    memcpy(values, blocks, count * sizeof *values);
}

static void encode_f32(const float *values, void *blocks, int64_t count) {
    memcpy(blocks, values, count * sizeof *values);
}

static void decode_f16(const void *blocks, float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = load_half((const uint8_t *)blocks + 2 * i);
}

static void encode_f16(const float *values, void *blocks, int64_t count) {
    for (int64_t i = 0; i < count; i++) store_u16((uint8_t *)blocks + 2 * i, float_to_half(values[i]));
}

static void decode_bf16(const void *blocks, float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = bfloat_to_float(load_u16((const uint8_t *)blocks + 2 * i));
}

static void encode_bf16(const float *values, void *blocks, int64_t count) {
    for (int64_t i = 0; i < count; i++) store_u16((uint8_t *)blocks + 2 * i, float_to_bfloat(values[i]));
}

/* Of 2 * `bytes` values, the first half are the low nibbles and the second half the high ones. */
static int nibble(const uint8_t *packed, int bytes, int i) {
    return i < bytes ? packed[i] & 15 : packed[i - bytes] >> 4;
}

/* scale, 16 bytes of nibbles */
static void decode_q4_0(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; block += 18, values += 32, count -= 32) {
        float scale = load_half(block);
        for (int i = 0; i < 32; i++) values[i] = scale * (float)(nibble(block + 2, 16, i) - 8);
    }
}

/* scale, 32 fifth bits, 16 bytes of nibbles */
static void decode_q5_0(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; block += 22, values += 32, count -= 32) {
        float scale = load_half(block);
        for (int i = 0; i < 32; i++) {
            int fifth = block[2 + i / 8] >> i % 8 & 1;
            values[i] = scale * (float)(nibble(block + 6, 16, i) + 16 * fifth - 16);
        }
    }
}

/* scale, 32 signed bytes */
static void decode_q8_0(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; block += 34, values += 32, count -= 32) {
        float scale = load_half(block);
        for (int i = 0; i < 32; i++) values[i] = scale * (float)(int8_t)block[2 + i];
    }
}

static void encode_q8_0(const float *values, void *blocks, int64_t count) {
    for (uint8_t *block = blocks; count > 0; block += 34, values += 32, count -= 32) {
        float largest = 0;
        for (int i = 0; i < 32; i++) largest = fmaxf(largest, fabsf(values[i]));
        float inverse = largest > 1e-30F ? 127 / largest : 0;
        store_u16(block, float_to_half(largest / 127));
        for (int i = 0; i < 32; i++) block[2 + i] = (uint8_t)lrintf(values[i] * inverse);
    }
}

/* Q4_K and Q5_K: two halves, which multiply the 6-bit scales and minimums of 8 groups, packed in the next 12 bytes. */
static void decode_with_minimums(const uint8_t *block, const uint8_t *fifths, const uint8_t *nibbles, float *values) {
    const uint8_t *packed = block + 4;
    for (int64_t g = 0; g < 8; g++) {
        int scale = g < 4 ? packed[g] & 63 : (packed[g + 4] & 15) | packed[g - 4] >> 6 << 4;
        int minimum = g < 4 ? packed[g + 4] & 63 : packed[g + 4] >> 4 | packed[g] >> 6 << 4;
        float step = load_half(block) * (float)scale, offset = load_half(block + 2) * (float)minimum;
        for (int i = 0; i < 32; i++) {
            int level = nibble(nibbles + g / 2 * 32, 32, (int)(g % 2) * 32 + i);
            if (fifths) level += 16 * (fifths[i] >> g & 1);
            values[32 * g + i] = step * (float)level - offset;
        }
    }
}

static void decode_q4_k(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; block += 144, values += 256, count -= 256)
        decode_with_minimums(block, NULL, block + 16, values);
}

static void decode_q5_k(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; block += 176, values += 256, count -= 256)
        decode_with_minimums(block, block + 16, block + 48, values);
}

/* 128 bytes of nibbles, 64 bytes of top bit pairs, 16 signed scales, and the half that multiplies them */
static void decode_q6_k(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; block += 210, values += 256, count -= 256) {
        float scale = load_half(block + 208);
        for (int64_t i = 0; i < 256; i++) {
            int low = nibble(block + i / 128 * 64, 64, (int)(i % 128));
            int top = block[128 + i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3;
            values[i] = scale * (float)(int8_t)block[192 + i / 16] * (float)(low + 16 * top - 32);
        }
    }
}

const struct format *format_of(uint32_t type) {
    static const struct format formats[TYPE_ID_LIMIT] = {
        [TYPE_F32] = {"F32", 1, 4, decode_f32, encode_f32},
        [TYPE_F16] = {"F16", 1, 2, decode_f16, encode_f16},
        [TYPE_BF16] = {"BF16", 1, 2, decode_bf16, encode_bf16},
        [TYPE_Q4_0] = {"Q4_0", 32, 18, decode_q4_0, NULL},
        [TYPE_Q5_0] = {"Q5_0", 32, 22, decode_q5_0, NULL},
        [TYPE_Q8_0] = {"Q8_0", 32, 34, decode_q8_0, encode_q8_0},
        [TYPE_Q4_K] = {"Q4_K", 256, 144, decode_q4_k, NULL},
        [TYPE_Q5_K] = {"Q5_K", 256, 176, decode_q5_k, NULL},
        [TYPE_Q6_K] = {"Q6_K", 256, 210, decode_q6_k, NULL},
    };
    return type < TYPE_ID_LIMIT && formats[type].name ? &formats[type] : NULL;
}
