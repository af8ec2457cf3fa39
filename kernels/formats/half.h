/* The floats of 16 and 8 bits, in portable C. Narrowing rounds to nearest, ties to even. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define HALF_MAX 65504.0F

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float half_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7FFF;
    if (magnitude >= 0x7C00) return float_from_bits(sign | 0x7F800000 | magnitude << 13);
    if (magnitude < 0x0400) return float_from_bits(sign | float_bits((float)magnitude * 0x1p-24F));
    return float_from_bits(sign | ((magnitude << 13) + (112U << 23)));
}

/* Saturates: only NaN gives a result that is not finite. */
static inline uint16_t float_to_half(float value) {
    uint32_t sign = float_bits(value) >> 16 & 0x8000;
    float size = fabsf(value) < HALF_MAX ? fabsf(value) : HALF_MAX;
    uint32_t bits = float_bits(size) - (112U << 23), normal = (bits + 0x0FFF + (bits >> 13 & 1)) >> 13;
    uint32_t subnormal = float_bits(size + 0.5F) - float_bits(0.5F); /* that sum is rounded to a multiple of 2^-24 */
    return (uint16_t)(sign | (isnan(value) ? 0x7E00 : size < 0x1p-14F ? subnormal : normal));
}

static inline float bfloat_to_float(uint16_t bfloat) {
    return float_from_bits((uint32_t)bfloat << 16);
}

static inline uint16_t float_to_bfloat(float value) {
    uint32_t bits = float_bits(value);
    if (isnan(value)) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* An E4M3's bits, moved to a half's places, give this fraction of its value. Its NaN is not kept. */
#define E4M3_AS_HALF 0x1p-8F

static inline float e4m3_to_float(uint8_t bits) {
    return half_to_float((uint16_t)((bits & 0x80) << 8 | (bits & 0x7F) << 7)) / E4M3_AS_HALF;
}

/* A power of two. The least, 2^-127, becomes 0, and NaN infinity. */
static inline float e8m0_to_float(uint8_t bits) {
    return float_from_bits((uint32_t)bits << 23);
}
