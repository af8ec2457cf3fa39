/* The operations of vector.h that x86 has intrinsics for. With KMOE_SIMDE, SIMDe stands in for whatever goes beyond
 * AVX2, so that tests can run every kernel on any CPU. */
#pragma once

#include <immintrin.h>

#if LANES == 16
#define X86_NAME(name) _mm512_##name
#define X86_TYPE __m512
#else
#define X86_NAME(name) _mm256_##name
#define X86_TYPE __m256
#endif

#ifdef KMOE_SIMDE
#include <simde/x86/avx512/abs.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/ternarylogic.h>
#define X86(name) PASTE(simde, X86_NAME(name))
typedef PASTE(simde, X86_TYPE) x86_floats;
typedef PASTE(PASTE(simde, X86_TYPE), i) x86_ints;
#define PIN(vector) (void)0
#define KEEP(vector) (void)0
#else
#define X86(name) X86_NAME(name)
typedef X86_TYPE x86_floats;
typedef PASTE(X86_TYPE, i) x86_ints;
/* Keeps the compiler from reordering a chain of sums, which would spill it. */
#define PIN(vector) __asm__("" : "+v"(vector))
/* Likewise, and from dropping a result that nothing uses. */
#define KEEP(vector) __asm__ volatile("" : "+v"(vector))
#endif

typedef float octet __attribute__((vector_size(32)));
typedef int8_t signed_bytes __attribute__((vector_size(4 * LANES)));

/* Levels are unsigned bytes, and shuffle_bytes ignores bits 4 to 6 of an index. */
enum { SIGNED_LEVELS = false, SHUFFLE_TAKES_NIBBLES = true };

/* Both give `b` where either is NaN. */
INLINE vfloat larger(vfloat a, vfloat b) {
    return (vfloat)X86(max_ps)((x86_floats)a, (x86_floats)b);
}

INLINE vfloat smaller(vfloat a, vfloat b) {
    return (vfloat)X86(min_ps)((x86_floats)a, (x86_floats)b);
}

INLINE vint larger_ints(vint a, vint b) {
    return (vint)X86(max_epi32)((x86_ints)a, (x86_ints)b);
}

#if LANES == 16 && defined(KMOE_SIMDE)
/* SIMDe lacks these. */
INLINE vuint widen_shorts(vhalf shorts) {
    return __builtin_convertvector(shorts, vuint);
}

INLINE vuint widen_bytes(const uint8_t *bytes) {
    vuint words;
    for (int i = 0; i < LANES; i++) words[i] = bytes[i];
    return words;
}

INLINE vint widen_signed_bytes(const uint8_t *bytes) {
    return (vint)(widen_bytes(bytes) << 24) >> 24;
}

INLINE vfloat widen_halves(vhalf halves) {
    vfloat values;
    for (int i = 0; i < LANES; i++) values[i] = _cvtsh_ss(halves[i]);
    return values;
}

INLINE vhalf narrow_to_halves(vfloat values) {
    vhalf halves;
    for (int i = 0; i < LANES; i++) halves[i] = _mm_cvtps_ph(_mm_set_ss(values[i]), _MM_FROUND_TO_NEAREST_INT)[0];
    return halves;
}

INLINE vfloat fraction(vfloat x) {
    for (int i = 0; i < LANES; i++) x[i] = isinf(x[i]) ? 0 : x[i] - floorf(x[i]);
    return x;
}

INLINE vfloat scale_by(vfloat x, vfloat power) {
    for (int i = 0; i < LANES; i++) x[i] *= exp2f(floorf(power[i]));
    return x;
}
#else
typedef __typeof__(X86_NAME(cvtps_ph)((X86_TYPE){0}, 0)) x86_halves;

INLINE vuint widen_shorts(vhalf shorts) {
    return (vuint)X86_NAME(cvtepu16_epi32)((x86_halves)shorts);
}

INLINE __m128i load_bytes(const void *bytes) {
    return LANES == 16 ? _mm_loadu_si128(bytes) : _mm_loadl_epi64(bytes);
}

INLINE vuint widen_bytes(const uint8_t *bytes) {
    return (vuint)X86_NAME(cvtepu8_epi32)(load_bytes(bytes));
}

INLINE vint widen_signed_bytes(const uint8_t *bytes) {
    return (vint)X86_NAME(cvtepi8_epi32)(load_bytes(bytes));
}

INLINE vfloat widen_halves(vhalf halves) {
    return (vfloat)X86_NAME(cvtph_ps)((x86_halves)halves);
}

INLINE vhalf narrow_to_halves(vfloat values) {
    return (vhalf)X86_NAME(cvtps_ph)((X86_TYPE)values, _MM_FROUND_TO_NEAREST_INT);
}

#if LANES == 16
/* x - floor(x), and 0 for an infinity. */
INLINE vfloat fraction(vfloat x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

/* x * 2^floor(power) */
INLINE vfloat scale_by(vfloat x, vfloat power) {
    return _mm512_scalef_ps(x, power);
}
#endif
#endif

/* Each byte of `indices`, below 16, picks a byte of the two tables. */
INLINE vuint shuffle_bytes(uint64_t low, uint64_t high, vuint indices) {
    typedef uint64_t vlong __attribute__((vector_size(4 * LANES)));
#if LANES == 16
    vlong table = {low, high, low, high, low, high, low, high};
#else
    vlong table = {low, high, low, high};
#endif
    return (vuint)X86(shuffle_epi8)((x86_ints)table, (x86_ints)indices);
}

INLINE __m256i load_eight_lanes(const uint32_t *const *words) {
#define LANE(i) _mm256_castps_si256(_mm256_broadcast_ss((const float *)words[i]))
#define PAIR(i) _mm256_blend_epi32(LANE(i), LANE((i) + 1), 0xAA)
    return _mm256_blend_epi32(_mm256_blend_epi32(PAIR(0), PAIR(2), 0xCC), _mm256_blend_epi32(PAIR(4), PAIR(6), 0xCC),
                              0xF0);
#undef PAIR
#undef LANE
}

/* Each lane from its own address. Broadcasts take only the load ports, and blends any port. A gather takes two to six
 * times as long, most on Intel's CPUs from Skylake to Ice Lake, with their microcode against Downfall. */
INLINE vuint load_lanes(const uint32_t *const words[LANES]) {
#if LANES == 16
    return (vuint)__builtin_shufflevector(load_eight_lanes(words), load_eight_lanes(words + 8), 0, 1, 2, 3, 4, 5, 6, 7);
#else
    return (vuint)load_eight_lanes(words);
#endif
}

/* For each signed byte, how many of the two limits it is above. `low` is below `high`. */
INLINE vuint bytes_above(vuint bytes, int8_t low, int8_t high) {
#if LANES == 16 && !defined(KMOE_SIMDE)
    __m512i ones =
        _mm512_maskz_mov_epi8(_mm512_cmpgt_epi8_mask((__m512i)bytes, _mm512_set1_epi8(low)), _mm512_set1_epi8(1));
    return (vuint)_mm512_mask_mov_epi8(ones, _mm512_cmpgt_epi8_mask((__m512i)bytes, _mm512_set1_epi8(high)),
                                       _mm512_set1_epi8(2));
#else
    return (vuint)((((signed_bytes)bytes > low) & 1) - ((signed_bytes)bytes > high));
#endif
}

/* sum + each lane's four levels times the four inputs of one step. Without VNNI, a lane is two 16-bit sums. */
INLINE vsum dot_bytes(vsum sum, vuint levels, const uint8_t *inputs, int step) {
    x86_ints four = (x86_ints)splat_word(inputs + (int64_t)4 * step);
#if VNNI
    return (vint)X86(dpbusd_epi32)((x86_ints)sum, (x86_ints)levels, four);
#else
    return sum + (vshort)X86(maddubs_epi16)((x86_ints)levels, four);
#endif
}

/* sum + each lane's two signed 16-bit products */
INLINE vint dot_shorts(vint sum, vshort a, vshort b) {
#if VNNI
    return (vint)X86(dpwssd_epi32)((x86_ints)sum, (x86_ints)a, (x86_ints)b);
#else
    return sum + (vint)X86(madd_epi16)((x86_ints)a, (x86_ints)b);
#endif
}

#if !VNNI
/* Each byte is negated where that of `signs` is negative, and is anything where that is zero. */
INLINE vuint negate_bytes(vuint bytes, vuint signs) {
#if LANES == 16
    signed_bytes negative = (signed_bytes)signs < 0;
    return (vuint)(((signed_bytes)bytes ^ negative) - negative);
#else
    return (vuint)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs);
#endif
}

/* One byte of each word, in all four. */
INLINE vuint repeat_byte(vuint words, int byte) {
    vuint places;
    UNROLLED
    for (int lane = 0; lane < LANES; lane++) places[lane] = (lane % 4 * 4 + byte) * 0x01010101U;
    return (vuint)X86(shuffle_epi8)((x86_ints)words, (x86_ints)places);
}

INLINE vuint byte_magnitudes(vuint bytes) {
    return (vuint)X86(abs_epi8)((x86_ints)bytes);
}

/* A lane is two sums, each of two products of an unsigned and a signed byte. */
INLINE vshort dot_byte_pairs(vuint unsigned_ones, vuint signed_ones) {
    return (vshort)X86(maddubs_epi16)((x86_ints)unsigned_ones, (x86_ints)signed_ones);
}

/* Each word plus the one that lies 1, 2 or 4 words from it. */
INLINE __m256i add_neighbours(__m256i v, int doubling) {
    return _mm256_add_epi16(v, doubling == 0   ? _mm256_shuffle_epi32(v, 0xB1)
                               : doubling == 1 ? _mm256_shuffle_epi32(v, 0x4E)
                                               : _mm256_permute4x64_epi64(v, 0x4E));
}

/* See wide_input.run_peaks. The larger sum of one sign is half of the magnitudes' sum plus the sum's magnitude. */
INLINE void find_run_peaks(const int8_t *levels, uint16_t peaks[RUN_PEAKS]) {
    __m256i twice[RUN_PEAKS] = {0}, ones = _mm256_set1_epi8(1);
    UNROLLED
    for (int64_t first = 0; first < INPUT_BLOCK; first += 32) {
        __m256i group = _mm256_loadu_si256((const void *)(levels + first));
        __m256i sums = _mm256_maddubs_epi16(ones, group), sizes = _mm256_maddubs_epi16(ones, _mm256_abs_epi8(group));
        UNROLLED
        for (int i = 0; i < RUN_PEAKS; i++) {
            sums = add_neighbours(sums, i);
            sizes = add_neighbours(sizes, i);
            twice[i] = _mm256_max_epi16(twice[i], _mm256_add_epi16(sizes, _mm256_abs_epi16(sums)));
        }
    }
    UNROLLED
    for (int i = 0; i < RUN_PEAKS; i++) {
        __m128i half = _mm_max_epi16(_mm256_castsi256_si128(twice[i]), _mm256_extracti128_si256(twice[i], 1));
        peaks[i] = (uint16_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(~half)) / 2;
    }
}
#endif

INLINE octet fold_to_octet(vfloat v) {
#if LANES == 16
    return __builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7) +
           __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15);
#else
    return v;
#endif
}

/* The sums of four vectors' lanes. */
INLINE quad sum_lanes_of_four(vfloat a, vfloat b, vfloat c, vfloat d) {
    octet all = _mm256_hadd_ps(_mm256_hadd_ps(fold_to_octet(a), fold_to_octet(b)),
                               _mm256_hadd_ps(fold_to_octet(c), fold_to_octet(d)));
    return __builtin_shufflevector(all, all, 0, 1, 2, 3) + __builtin_shufflevector(all, all, 4, 5, 6, 7);
}

INLINE float largest_lane(vfloat v) {
#if LANES == 16
    octet o = _mm256_max_ps(__builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7),
                            __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15));
#else
    octet o = v;
#endif
    quad q = _mm_max_ps(__builtin_shufflevector(o, o, 0, 1, 2, 3), __builtin_shufflevector(o, o, 4, 5, 6, 7));
    q = _mm_max_ps(q, __builtin_shufflevector(q, q, 2, 3, 0, 1));
    return q[0] > q[1] ? q[0] : q[1];
}

INLINE int32_t largest_int_lane(vint v) {
#if LANES == 16
    __m256i o = _mm256_max_epi32((__m256i)__builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7),
                                 (__m256i)__builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15));
#else
    __m256i o = (__m256i)v;
#endif
    __m128i q = _mm_max_epi32(_mm256_castsi256_si128(o), _mm256_extracti128_si256(o, 1));
    q = _mm_max_epi32(q, _mm_unpackhi_epi64(q, q));
    return _mm_cvtsi128_si32(_mm_max_epi32(q, _mm_srli_epi64(q, 32)));
}

/* GCC would convert one lane at a time. */
INLINE vbyte low_bytes(vint words) {
#if LANES == 16 && defined(KMOE_SIMDE)
    return __builtin_convertvector(words, vbyte);
#elif LANES == 16
    return (vbyte)_mm512_cvtepi32_epi8((__m512i)words);
#else
    __m256i fours = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0C080400));
    return (vbyte)_mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1))[0];
#endif
}

INLINE float sum_lanes(vfloat v) {
    octet o = fold_to_octet(v);
    quad q = __builtin_shufflevector(o, o, 0, 1, 2, 3) + __builtin_shufflevector(o, o, 4, 5, 6, 7);
    return (q[0] + q[2]) + (q[1] + q[3]);
}

INLINE struct half_sums sum_half_groups(const int8_t *levels) {
    __m256i sums[8];
    UNROLLED
    for (int64_t g = 0; g < 8; g++)
        sums[g] = _mm256_maddubs_epi16(_mm256_set1_epi8(1), _mm256_loadu_si256((const void *)(levels + 32 * g)));
    UNROLLED
    for (int64_t left = 4; left; left /= 2) {
        UNROLLED
        for (int64_t i = 0; i < left; i++) sums[i] = _mm256_hadd_epi16(sums[2 * i], sums[2 * i + 1]);
    }
    return (struct half_sums){(group_sums)_mm256_castsi256_si128(sums[0]),
                              (group_sums)_mm256_extracti128_si256(sums[0], 1)};
}
