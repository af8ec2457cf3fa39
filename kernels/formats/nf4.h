/* bitsandbytes' NF4 with nested scales. A block of values shares a scale, which is its largest magnitude. The scales,
 * less their mean, are coded in groups that again share one. A last block or group may be short. */
#pragma once

#include <stdint.h>

enum { NF4_BLOCK = 64, NF4_GROUP = 256, NF4_LEVELS = 16, NF4_SCALE_LEVELS = 256 };

extern const float nf4_levels[NF4_LEVELS];
void nf4_scale_levels(float levels[NF4_SCALE_LEVELS]);

/* Of `count` finite values, the scale of each block. */
void nf4_measure(const float *values, int64_t count, float *scales);

/* Two codes to a byte, the earlier in the high half. */
void nf4_encode(const float *values, int64_t count, const float *scales, uint8_t *codes);

/* Of `count` scales, the scale of each group. */
void nf4_measure_groups(const float *scales, int64_t count, float mean, float *group_scales);
void nf4_encode_scales(const float *scales, int64_t count, float mean, uint8_t *codes);
