/* Runs of plain floats, to and from F32. */
#include "kernels/formats/floats.h"

#include "kernels/formats/cloned.h"

typedef uint16_t loose_u16 __attribute__((aligned(1), may_alias));

void decode_f32(const void *blocks, float *values, int64_t count) {
    memcpy(values, blocks, count * sizeof *values);
}

void encode_f32(const float *values, void *blocks, int64_t count) {
    memcpy(blocks, values, count * sizeof *values);
}

CLONED void decode_f16(const void *blocks, float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = half_to_float(((const loose_u16 *)blocks)[i]);
}

CLONED void encode_f16(const float *values, void *blocks, int64_t count) {
    for (int64_t i = 0; i < count; i++) ((loose_u16 *)blocks)[i] = float_to_half(values[i]);
}

CLONED void decode_bf16(const void *blocks, float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = bfloat_to_float(((const loose_u16 *)blocks)[i]);
}

CLONED void encode_bf16(const float *values, void *blocks, int64_t count) {
    for (int64_t i = 0; i < count; i++) ((loose_u16 *)blocks)[i] = float_to_bfloat(values[i]);
}

/* Levels below 8 have no leading one. No step meets a subnormal float, which would be slow. */
static inline float widen_e4m3(uint32_t level) {
    int32_t size = (int32_t)(level & 0x7F);
    uint32_t bits = size < 8 ? float_bits((float)size * 0x1p-9F) : ((uint32_t)size << 20) + (120U << 23);
    return float_from_bits(bits | level >> 7 << 31 | (size == 0x7F ? 0x7FC00000U : 0));
}

CLONED void decode_e4m3(const uint8_t *restrict levels, float scale, float *restrict values, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = widen_e4m3(levels[i]) * scale;
}

CLONED bool all_are_finite(const float *values, int64_t count) {
    uint32_t carries = 0; /* out of an exponent of all ones */
    for (int64_t i = 0; i < count; i++) carries |= (float_bits(values[i]) & 0x7F800000) + 0x00800000;
    return !(carries >> 31);
}
