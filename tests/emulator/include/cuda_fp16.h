/* FP16 as a storage type. It has no arithmetic here, as kmoe computes in FP32. */
#pragma once

#include "cuda_runtime.h"
#include "kernels/formats/half.h"

struct __half {
    uint16_t opaque_bits;
};

struct alignas(4) __half2 {
    __half x, y;
};

using half = __half;
using half2 = __half2;

inline __half __ushort_as_half(unsigned short bits) {
    return {bits};
}

inline unsigned short __half_as_ushort(__half value) {
    return value.opaque_bits;
}

inline float __half2float(__half value) {
    return half_to_float(value.opaque_bits);
}

/* Unlike float_to_half, overflows to infinity. */
inline __half __float2half_rn(float value) {
    if (fabsf(value) >= 65520.0F) return __ushort_as_half(value < 0 ? 0xFC00 : 0x7C00);
    return {float_to_half(value)};
}

inline __half __float2half(float value) {
    return __float2half_rn(value);
}

inline __half2 __floats2half2_rn(float low, float high) {
    return {__float2half_rn(low), __float2half_rn(high)};
}
