/* Vectors of LANES 32-bit values, and the few operations that C's operators lack.
 *
 * The headers in this folder are the kernels' bodies. A source file for an instruction set defines LANES (4, 8 or 16),
 * ISA (the suffix of its kernels' names) and VNNI (1 if products of bytes are summed in 32 bits), and includes them. */
#pragma once

#include "kernels/cpu/install.h"
#include "kernels/formats/half.h"

#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)
#define KERNEL(name) PASTE(name##_, ISA)

/* Builds for the sanitizers and for SIMDe leave the loops rolled, or they would take minutes to compile. But
 * ThreadSanitizer's unrolls the HOT ones, since it is slow to check sums that are not in registers. */
#if defined(KMOE_SIMDE) || (defined(KMOE_SMALL_KERNELS) && !defined(__SANITIZE_THREAD__))
#define HOT_INLINE static inline
#define HOT_UNROLLED
#else
#define HOT_INLINE static inline __attribute__((always_inline))
#define HOT_UNROLLED _Pragma("GCC unroll 16")
#endif
#ifdef KMOE_SMALL_KERNELS
#define INLINE static inline
#define UNROLLED
#else
#define INLINE HOT_INLINE
#define UNROLLED HOT_UNROLLED
#endif

enum { BURST_ROUNDS = 1 << 16, BURST_CHAINS = 12 };

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vuint __attribute__((vector_size(4 * LANES)));
typedef int16_t vshort __attribute__((vector_size(4 * LANES)));
typedef uint16_t vhalf __attribute__((vector_size(2 * LANES)));
typedef int8_t vbyte __attribute__((vector_size(LANES)));
typedef float quad __attribute__((vector_size(16)));

/* For the eight groups of 32 inputs in a block: the sums of each one's first 16 levels, and of its others. */
typedef int16_t group_sums __attribute__((vector_size(16)));
struct half_sums {
    group_sums first, second;
};

/* Sums of products of bytes. Casts inside a chain of them would make GCC copy each from register to register. */
#if VNNI
typedef vint vsum;
#else
typedef vshort vsum;
#endif

#define LOADER(name, type)                                                                                             \
    INLINE type name(const void *at) {                                                                                 \
        type value;                                                                                                    \
        memcpy(&value, at, sizeof value);                                                                              \
        return value;                                                                                                  \
    }
LOADER(load, vfloat)
LOADER(load_words, vuint)
LOADER(load_halves, vhalf)
LOADER(load_word, uint32_t)
LOADER(load_short, uint16_t)

INLINE void store(float *at, vfloat value) {
    memcpy(at, &value, sizeof value);
}

INLINE vfloat splat(float value) {
    return value - (vfloat){0};
}

INLINE vuint splat_word(const void *at) {
    return load_word(at) + (vuint){0};
}

/* The first `count` lanes, or all if there are fewer; the others are `filler`. */
INLINE vfloat load_some(const float *at, int64_t count, float filler) {
    if (count >= LANES) return load(at);
    vfloat value = splat(filler);
    memcpy(&value, at, count * sizeof *at);
    return value;
}

INLINE void store_some(float *at, vfloat value, int64_t count) {
    if (count >= LANES)
        store(at, value);
    else
        memcpy(at, &value, count * sizeof *at);
}

INLINE vfloat to_floats(vint value) {
    return __builtin_convertvector(value, vfloat);
}

INLINE vfloat blend(vint mask, vfloat yes, vfloat no) {
    return (vfloat)((mask & (vint)yes) | (~mask & (vint)no));
}

#ifdef __aarch64__
#include "kernels/cpu/vector/neon.h"
#else
#include "kernels/cpu/vector/x86.h"
#endif

/* dot_bytes, where no other vector takes those inputs. AVX-512 can then broadcast them in the same instruction, which
 * GCC does not see. */
INLINE vsum dot_bytes_once(vsum sum, vuint levels, const uint8_t *inputs, int step) {
#if VNNI && LANES == 16 && !defined(KMOE_SIMDE) && !defined(KMOE_SMALL_KERNELS)
    const uint8_t(*four)[4] = (const uint8_t(*)[4])inputs + step;
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(levels), "m"(*four));
    return sum;
#else
    return dot_bytes(sum, levels, inputs, step);
#endif
}

/* Adding this leaves a small value's nearest integer in the low bits. */
#define ROUNDING_BIAS 0x1.8p23F

#define LOG2_E 1.44269504F

/* For x up to 88. Gives 0 below -87, and NaN for NaN. The relative error is under 3e-7. */
INLINE vfloat exponential(vfloat x) {
    vfloat biased = x * LOG2_E + ROUNDING_BIAS, whole = biased - ROUNDING_BIAS;
    vfloat r = x - whole * 0.693359375F + whole * 2.12194440e-4F;
    vfloat series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
    vfloat power = (vfloat)(((vuint)biased + 127) << 23);
    return (vfloat)(~(x < -87.0F) & (vint)(series * power));
}
