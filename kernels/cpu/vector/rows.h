/* Kernels on one row of activations. */
#pragma once

#include "kernels/cpu/vector/cached.h"
#include "kernels/formats/blocks.h"

static float KERNEL(maximum)(const float *values, int64_t count) {
    vfloat largest = splat(-INFINITY);
    vint ordered = ~(vint){0};
    for (int64_t i = 0; i < count; i += LANES) {
        vfloat v = load_some(values + i, count - i, -INFINITY);
        largest = larger(v, largest);
        ordered &= v >= -INFINITY;
    }
    return largest_int_lane(~ordered & 1) ? NAN : largest_lane(largest);
}

/* A pass for each place. It takes no branch on the values, which would mostly be mispredicted. */
static void KERNEL(top_k)(float *values, int count, int k, int32_t *places) {
    vint lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (int32_t *best = places; best < places + k; best++) {
        vfloat largest = splat(-INFINITY);
        vint from_end = {0}; /* of each lane's first largest value */
        for (int i = 0; i < count; i += LANES) {
            vfloat v = load_some(values + i, count - i, -INFINITY);
            from_end = (vint)blend(v > largest, (vfloat)(count - i - lanes), (vfloat)from_end);
            largest = larger(v, largest);
        }
        *best = count - largest_int_lane(from_end & (largest == largest_lane(largest)));
        values[*best] = -INFINITY;
    }
}

static float KERNEL(exp_sum)(const float *values, float shift, float scale, float *out, int64_t count) {
    vfloat sum = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vfloat v = exponential((load_some(values + i, count - i, -INFINITY) - shift) * scale);
        store_some(out + i, v, count - i);
        sum += v;
    }
    return sum_lanes(sum);
}

static float KERNEL(sum_squares)(const float *values, int64_t count) {
    vfloat squares = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vfloat v = load_some(values + i, count - i, 0);
        squares += v * v;
    }
    return sum_lanes(squares);
}

static void KERNEL(rms_norm)(const float *values, const float *weights, float epsilon, float *out, int64_t count) {
    float factor = 1 / sqrtf(KERNEL(sum_squares)(values, count) / (float)count + epsilon);
    for (int64_t i = 0; i < count; i += LANES) {
        vfloat v = load_some(values + i, count - i, 0) * factor;
        store_some(out + i, weights ? v * load_some(weights + i, count - i, 0) : v, count - i);
    }
}

INLINE vfloat times_sigmoid(vfloat value, vfloat gate) {
    return value / (1 + exponential(smaller(splat(80), -gate)));
}

static void KERNEL(gate)(float *values, const float *gates, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_some(values + i, times_sigmoid(load_some(values + i, count - i, 0), load_some(gates + i, count - i, 0)),
                   count - i);
}

static void KERNEL(swiglu)(struct gating gating, float *gate, const float *up, int64_t count) {
    const vfloat limit = splat(gating.limit);
    for (int64_t i = 0; i < count; i += LANES) {
        vfloat g = smaller(limit, load_some(gate + i, count - i, 0));
        vfloat u = larger(-limit, smaller(limit, load_some(up + i, count - i, 0))) + gating.shift;
        store_some(gate + i, times_sigmoid(g, g * (gating.sharpness + gating.cubic * g * g)) * u, count - i);
    }
}

/* tanh(x) = 2 sigmoid(2 x) - 1, with an error of a few units in the last place of `cap`. */
static void KERNEL(soft_cap)(float *values, float cap, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        vfloat doubled = load_some(values + i, count - i, 0) * (2 / cap);
        store_some(values + i, times_sigmoid(splat(2 * cap), doubled) - cap, count - i);
    }
}

static void KERNEL(accumulate)(const float *values, float factor, float *out, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_some(out + i, load_some(out + i, count - i, 0) + load_some(values + i, count - i, 0) * factor, count - i);
}

INLINE void rotate_pairs(float *restrict x, float *restrict y, int64_t stride, const float *restrict cos_sin,
                         int64_t pairs) {
    for (int64_t i = 0; i < pairs; i++) {
        float a = x[i * stride], b = y[i * stride];
        x[i * stride] = a * cos_sin[i] - b * cos_sin[pairs + i];
        y[i * stride] = a * cos_sin[pairs + i] + b * cos_sin[i];
    }
}

static void KERNEL(rotate)(float *values, const float *cos_sin, int64_t pairs, bool interleaved) {
    if (interleaved)
        rotate_pairs(values, values + 1, 2, cos_sin, pairs);
    else
        rotate_pairs(values, values + pairs, 1, cos_sin, pairs);
}

/* Magnitudes are compared as integers, so that NaN is the largest. */
INLINE float largest_magnitude(const float *values, int count) {
    vint magnitudes = {0};
    UNROLLED
    for (int i = 0; i < count; i += LANES)
        magnitudes = larger_ints(magnitudes, (vint)load_words(values + i) & 0x7FFFFFFF);
    return float_from_bits(largest_int_lane(magnitudes));
}

INLINE void round_to_levels(const float *values, float inverse, int8_t *levels, int count) {
    UNROLLED
    for (int i = 0; i < count; i += LANES) {
        vbyte bytes = low_bytes((vint)(load(values + i) * inverse + ROUNDING_BIAS));
        memcpy(levels + i, &bytes, sizeof bytes);
    }
}

/* Returns the scale. */
INLINE float quantise(const float *values, int8_t *levels, int count) {
    float largest = largest_magnitude(values, count);
    round_to_levels(values, largest > 1e-30F ? 127 / largest : 0, levels, count);
    return largest / 127;
}

INLINE void to_halves(const float *values, uint8_t *row, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vhalf halves = narrow_to_halves(smaller(splat(HALF_MAX), larger(splat(-HALF_MAX), load(values + i))));
        memcpy(row + 2 * i, &halves, sizeof halves);
    }
    for (; i < count; i++) store_u16(row + 2 * i, float_to_half(values[i]));
}

static void KERNEL(to_cache)(enum cache_type type, const float *values, uint8_t *row, int64_t count) {
    if (type == CACHE_F16) to_halves(values, row, count);
    for (int64_t first = 0; type == CACHE_Q8 && first < count; first += CACHE_GROUP) {
        int64_t used = min64(CACHE_GROUP, count - first);
        float group[CACHE_GROUP] = {0};
        int8_t levels[CACHE_GROUP];
        memcpy(group, values + first, used * sizeof *values);
        uint16_t bits = cache_scale(float_bits(largest_magnitude(group, CACHE_GROUP) / 127));
        float scale = bfloat_to_float(bits);
        round_to_levels(group, scale > 1e-30F ? 1 / scale : 0, levels, CACHE_GROUP);
        memcpy(row + first, levels, used);
        store_u16(row + count + first / CACHE_GROUP * 2, bits);
    }
}

static void KERNEL(encode_narrow)(const float *values, void *out, int64_t count) {
    for (struct narrow_input *block = out; count > 0; block++, values += INPUT_BLOCK, count -= INPUT_BLOCK) {
        const int64_t groups = min64(count, INPUT_BLOCK) / 32;
        for (int64_t g = 0; g < groups; g++) block->scales[g] = quantise(values + 32 * g, block->levels + 32 * g, 32);
        memset(block->levels + 32 * groups, 0, INPUT_BLOCK - 32 * groups);
        const struct half_sums sums = sum_half_groups(block->levels);
        for (int64_t g = 0; g < groups; g++) {
            block->sums[g] = block->scales[g] * (float)(sums.first[g] + sums.second[g]);
            block->nvfp4_offsets[2 * g] = block->scales[g] * (float)(-NVFP4_CENTRE * sums.first[g]);
            block->nvfp4_offsets[2 * g + 1] = block->scales[g] * (float)(-NVFP4_CENTRE * sums.second[g]);
        }
    }
}

/* Levels are summed in a second pass, since a load waits for narrower stores just before it. The shuffles give
 * wide_sum_place's order. */
static void KERNEL(encode_wide)(const float *values, void *out, int64_t count) {
    struct wide_input *const first = out, *const end = first + count / INPUT_BLOCK;
    for (struct wide_input *block = first; block < end; block++, values += INPUT_BLOCK)
        block->scale = quantise(values, block->levels, INPUT_BLOCK);
    for (struct wide_input *block = first; block < end; block++) {
        const struct half_sums halves = sum_half_groups(block->levels);
        const group_sums whole = halves.first + halves.second;
        const group_sums of_16[2] = {__builtin_shufflevector(halves.first, halves.second, 0, 1, 8, 9, 2, 3, 10, 11),
                                     __builtin_shufflevector(halves.first, halves.second, 4, 5, 12, 13, 6, 7, 14, 15)};
        const group_sums of_32 = __builtin_shufflevector(whole, whole, 0, 2, 1, 3, 4, 6, 5, 7);
        memcpy(block->sums_of_16, of_16, sizeof of_16);
        memcpy(block->sums_of_32, &of_32, sizeof of_32);
        int sum = 0;
        for (int g = 0; g < 8; g++) sum += whole[g];
        block->sum = (int16_t)sum;
#if !VNNI
        find_run_peaks(block->levels, block->run_peaks);
#endif
    }
}

static int64_t KERNEL(burst_floats)(void) {
    vfloat sums[BURST_CHAINS] = {0}, one = splat(1);
    PIN(one);
    for (int round = 0; round < BURST_ROUNDS; round++) {
        UNROLLED
        for (int i = 0; i < BURST_CHAINS; i++) {
            sums[i] += one * sums[i];
            KEEP(sums[i]);
        }
    }
    return (int64_t)BURST_ROUNDS * BURST_CHAINS * LANES;
}

static void install_rows(struct cpu_kernels *table) {
    table->maximum = KERNEL(maximum);
    table->top_k = KERNEL(top_k);
    table->exp_sum = KERNEL(exp_sum);
    table->rms_norm = KERNEL(rms_norm);
    table->sum_squares = KERNEL(sum_squares);
    table->gate = KERNEL(gate);
    table->swiglu = KERNEL(swiglu);
    table->soft_cap = KERNEL(soft_cap);
    table->accumulate = KERNEL(accumulate);
    table->rotate = KERNEL(rotate);
    table->to_cache = KERNEL(to_cache);
    table->from_cache = KERNEL(from_cache);
    table->burst[INPUT_F32] = KERNEL(burst_floats);
    table->encode[INPUT_NARROW] = KERNEL(encode_narrow);
    table->encode[INPUT_WIDE] = KERNEL(encode_wide);
}
