/* NF4, rounded as bitsandbytes rounds it on a CPU: to the nearest level, and to the lower of two as near. */
#include "kernels/formats/nf4.h"

#include <stdbool.h>

#include "kernels/arithmetic.h"
#include "kernels/formats/cloned.h"
#include "kernels/formats/half.h"

const float nf4_levels[NF4_LEVELS] = {
    -1,
    -0.6961928009986877F,
    -0.5250730514526367F,
    -0.39491748809814453F,
    -0.28444138169288635F,
    -0.18477343022823334F,
    -0.09105003625154495F,
    0,
    0.07958029955625534F,
    0.16093020141124725F,
    0.24611230194568634F,
    0.33791524171829224F,
    0.44070982933044434F,
    0.5626170039176941F,
    0.7229568362236023F,
    1,
};

/* As torch.linspace(0.1, 1, parts + 1) has it, counting from the nearer end. */
static float edge(int index, int parts) {
    float step = (1 - 0.1F) / (float)parts;
    return index < (parts + 1) / 2 ? fmaf(step, (float)index, 0.1F) : fmaf(-step, (float)(parts - index), 1);
}

/* Each decade has twice the levels of the one below it. */
void nf4_scale_levels(float levels[NF4_SCALE_LEVELS]) {
    static const float decades[] = {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1};
    float *zero = levels + NF4_SCALE_LEVELS / 2 - 1;
    for (int decade = 0, parts = 1; decade < 7; decade++, parts *= 2)
        for (int i = 0; i < parts; i++) {
            zero[parts + i] = (edge(i, parts) + edge(i + 1, parts)) / 2 * decades[decade];
            zero[-parts - i] = -zero[parts + i];
        }
    *zero = 0;
    levels[0] = -1;
    levels[NF4_SCALE_LEVELS - 1] = 1;
}

static inline bool is_nearer_next(float value, const float *level) {
    return value - level[0] > level[1] - value;
}

/* The magnitudes of floats have the order of their bits. */
CLONED void nf4_measure(const float *values, int64_t count, float *scales) {
    for (int64_t first = 0; first < count; first += NF4_BLOCK) {
        int32_t max = 0;
        for (int64_t i = first, end = min64(first + NF4_BLOCK, count); i < end; i++) {
            int32_t size = (int32_t)(float_bits(values[i]) & INT32_MAX);
            max = size > max ? size : max;
        }
        *scales++ = float_from_bits(max);
    }
}

CLONED void nf4_encode(const float *values, int64_t count, const float *scales, uint8_t *codes) {
    for (; count > 0; values += NF4_BLOCK, count -= NF4_BLOCK, codes += NF4_BLOCK / 2, scales++) {
        int64_t length = min64(NF4_BLOCK, count);
        float block[NF4_BLOCK] = {0}, inverse = isfinite(1 / *scales) ? 1 / *scales : 0;
        for (int64_t i = 0; i < length; i++) block[i] = values[i] * inverse;
        int32_t nearest[NF4_BLOCK] = {0};
        for (int level = 0; level < NF4_LEVELS - 1; level++)
            for (int i = 0; i < NF4_BLOCK; i++) nearest[i] += is_nearer_next(block[i], nf4_levels + level);
        for (int64_t i = 0; i < ceil_div(length, 2); i++)
            codes[i] = (uint8_t)(nearest[2 * i] << 4 | nearest[2 * i + 1]);
    }
}

static float group_scale(const float *scales, int64_t count, float mean) {
    float max = 0;
    for (int64_t i = 0; i < min64(count, NF4_GROUP); i++) max = fmaxf(max, fabsf(scales[i] - mean));
    return max;
}

void nf4_measure_groups(const float *scales, int64_t count, float mean, float *group_scales) {
    for (int64_t first = 0; first < count; first += NF4_GROUP)
        *group_scales++ = group_scale(scales + first, count - first, mean);
}

void nf4_encode_scales(const float *scales, int64_t count, float mean, uint8_t *codes) {
    float levels[NF4_SCALE_LEVELS], group = 0;
    nf4_scale_levels(levels);
    for (int64_t i = 0; i < count; i++) {
        if (i % NF4_GROUP == 0) group = group_scale(scales + i, count - i, mean);
        float value = group > 0 ? (scales[i] - mean) / group : 0;
        int code = 0;
        for (int step = NF4_SCALE_LEVELS / 2; step; step /= 2)
            code += step * is_nearer_next(value, levels + code + step - 1);
        codes[i] = (uint8_t)code;
    }
}
