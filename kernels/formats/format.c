/* The table of formats. */
#include "kernels/formats/blocks.h"

#include <stddef.h>

#include "kernels/formats/floats.h"

static void decode_fp8(const void *blocks, float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const uint8_t *block = (const uint8_t *)blocks + i / FP8_BLOCK * sizeof(struct fp8_block);
        uint32_t scale = load_u32(block + offsetof(struct fp8_block, scales) + i % FP8_BLOCK / FP8_GROUP * 4);
        values[i] = e4m3_to_float(block[i % FP8_BLOCK]) * float_from_bits(scale);
    }
}

static void decode_i32(const void *blocks, float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = (float)(int32_t)load_u32((const uint8_t *)blocks + 4 * i);
}

static void decode_i64(const void *blocks, float *values, int64_t count) {
    for (int64_t i = 0, value; i < count; i++) {
        memcpy(&value, (const uint8_t *)blocks + 8 * i, sizeof value);
        values[i] = (float)value;
    }
}

/* Any value out of range becomes -1. */
static void encode_i32(const float *values, void *blocks, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int32_t value = values[i] > -0x1p31F && values[i] < 0x1p31F ? (int32_t)values[i] : -1;
        memcpy((uint8_t *)blocks + 4 * i, &value, sizeof value);
    }
}

const struct format *format_of(uint32_t type) {
    static const struct format formats[TYPE_ID_LIMIT] = {
        [TYPE_F32] = {"F32", 1, 4, decode_f32, encode_f32},
        [TYPE_F16] = {"F16", 1, 2, decode_f16, encode_f16},
        [TYPE_BF16] = {"BF16", 1, 2, decode_bf16, encode_bf16},
        [TYPE_I32] = {"I32", 1, 4, decode_i32, encode_i32},
        [TYPE_I64] = {"I64", 1, 8, decode_i64, NULL},
        [TYPE_Q4_0] = {"Q4_0", 32, 18, decode_q4_0, encode_q4_0},
        [TYPE_Q4_1] = {"Q4_1", 32, 20, decode_q4_1, NULL},
        [TYPE_Q5_0] = {"Q5_0", 32, 22, decode_q5_0, encode_q5_0},
        [TYPE_Q5_1] = {"Q5_1", 32, 24, decode_q5_1, encode_q5_1},
        [TYPE_Q8_0] = {"Q8_0", 32, 34, decode_q8_0, encode_q8_0},
        [TYPE_IQ4_NL] = {"IQ4_NL", 32, 18, decode_iq4_nl, NULL},
        [TYPE_MXFP4] = {"MXFP4", 32, 17, decode_mxfp4, NULL},
        [TYPE_INT4] = {"INT4", 32, 18, decode_int4, NULL},
        [TYPE_Q2_K] = {"Q2_K", 256, 84, decode_q2_k, encode_q2_k},
        [TYPE_Q3_K] = {"Q3_K", 256, 110, decode_q3_k, encode_q3_k},
        [TYPE_Q4_K] = {"Q4_K", 256, 144, decode_q4_k, encode_q4_k},
        [TYPE_Q5_K] = {"Q5_K", 256, 176, decode_q5_k, encode_q5_k},
        [TYPE_Q6_K] = {"Q6_K", 256, 210, decode_q6_k, encode_q6_k},
        [TYPE_IQ4_XS] = {"IQ4_XS", 256, 136, decode_iq4_xs, NULL},
        [TYPE_IQ1_S] = {"IQ1_S", 256, 50, decode_iq1_s, NULL},
        [TYPE_IQ1_M] = {"IQ1_M", 256, 56, decode_iq1_m, NULL},
        [TYPE_IQ2_XXS] = {"IQ2_XXS", 256, 66, decode_iq2_xxs, NULL},
        [TYPE_IQ2_XS] = {"IQ2_XS", 256, 74, decode_iq2_xs, NULL},
        [TYPE_IQ2_S] = {"IQ2_S", 256, 82, decode_iq2_s, NULL},
        [TYPE_IQ3_XXS] = {"IQ3_XXS", 256, 98, decode_iq3_xxs, NULL},
        [TYPE_IQ3_S] = {"IQ3_S", 256, 110, decode_iq3_s, NULL},
        [TYPE_FP8] = {"FP8", FP8_BLOCK, sizeof(struct fp8_block), decode_fp8, NULL},
        [TYPE_FP8_ROWS] = {"FP8_ROWS", FP8_BLOCK, sizeof(struct fp8_block), decode_fp8, NULL},
    };
    return type < TYPE_ID_LIMIT && formats[type].name ? &formats[type] : NULL;
}
