/* The operations of vector.h that NEON has intrinsics for. x86.h says what each does. */
#pragma once

#include <arm_neon.h>

#define PIN(vector) __asm__("" : "+w"(vector))
#define KEEP(vector) __asm__ volatile("" : "+w"(vector))

enum { SIGNED_LEVELS = true, SHUFFLE_TAKES_NIBBLES = false };

/* NaN in either gives NaN. */
INLINE vfloat larger(vfloat a, vfloat b) {
    return vmaxq_f32(a, b);
}

INLINE vfloat smaller(vfloat a, vfloat b) {
    return vminq_f32(a, b);
}

INLINE vint larger_ints(vint a, vint b) {
    return vmaxq_s32(a, b);
}

INLINE vuint widen_shorts(vhalf shorts) {
    return vmovl_u16(shorts);
}

INLINE vuint widen_bytes(const uint8_t *bytes) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_word(bytes)))));
}

INLINE vint widen_signed_bytes(const uint8_t *bytes) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_word(bytes)))));
}

INLINE vfloat widen_halves(vhalf halves) {
    return vcvt_f32_f16(vreinterpret_f16_u16(halves));
}

INLINE vhalf narrow_to_halves(vfloat values) {
    return vreinterpret_u16_f16(vcvt_f16_f32(values));
}

INLINE vuint shuffle_bytes(uint64_t low, uint64_t high, vuint indices) {
    return (vuint)vqtbl1q_u8(vcombine_u8(vcreate_u8(low), vcreate_u8(high)), (uint8x16_t)indices);
}

INLINE vuint load_lanes(const uint32_t *const words[LANES]) {
    return vld1q_lane_u32(words[3], vld1q_lane_u32(words[2], vld1q_lane_u32(words[1], vld1q_dup_u32(words[0]), 1), 2),
                          3);
}

INLINE vuint bytes_above(vuint bytes, int8_t low, int8_t high) {
    return (vuint)((((int8x16_t)bytes > low) & 1) - ((int8x16_t)bytes > high));
}

/* One load serves four steps. */
INLINE vint dot_bytes(vint sum, vuint levels, const uint8_t *inputs, int step) {
    int8x16_t four_steps = (int8x16_t)load_words(inputs + (int64_t)step / 4 * 16);
    switch (step % 4) {
    case 0:
        return vdotq_laneq_s32(sum, (int8x16_t)levels, four_steps, 0);
    case 1:
        return vdotq_laneq_s32(sum, (int8x16_t)levels, four_steps, 1);
    case 2:
        return vdotq_laneq_s32(sum, (int8x16_t)levels, four_steps, 2);
    default:
        return vdotq_laneq_s32(sum, (int8x16_t)levels, four_steps, 3);
    }
}

INLINE vint dot_shorts(vint sum, vshort a, vshort b) {
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

INLINE quad sum_lanes_of_four(vfloat a, vfloat b, vfloat c, vfloat d) {
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

INLINE float largest_lane(vfloat v) {
    return vmaxvq_f32(v);
}

INLINE int32_t largest_int_lane(vint v) {
    return vmaxvq_s32(v);
}

INLINE vbyte low_bytes(vint words) {
    return __builtin_convertvector(words, vbyte);
}

INLINE float sum_lanes(vfloat v) {
    return vaddvq_f32(v);
}

INLINE struct half_sums sum_half_groups(const int8_t *levels) {
    struct half_sums sums;
    UNROLLED
    for (int64_t g = 0; g < 8; g++) {
        sums.first[g] = vaddlvq_s8(vld1q_s8(levels + 32 * g));
        sums.second[g] = vaddlvq_s8(vld1q_s8(levels + 32 * g + 16));
    }
    return sums;
}

#ifdef I8MM
/* From two steps of four rows, to both steps of the first two rows and of the last two. */
INLINE void pair_steps(vuint *levels, int steps) {
    UNROLLED
    for (int i = 0; i < steps; i += 2) {
        uint32x4x2_t pairs = vzipq_u32(levels[i], levels[i + 1]);
        levels[i] = pairs.val[0], levels[i + 1] = pairs.val[1];
    }
}

/* sum + two rows' eight levels times one token's eight inputs, and then times the other's */
INLINE vint dot_square(vint sum, vuint levels, const uint8_t *one, const uint8_t *other) {
    return vmmlaq_s32(sum, (int8x16_t)vcombine_u8(vld1_u8(one), vld1_u8(other)), (int8x16_t)levels);
}
#endif
