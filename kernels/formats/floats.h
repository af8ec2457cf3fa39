/* Runs of plain floats, to and from F32. The bytes may have any alignment. */
#pragma once

#include <stdbool.h>

#include "kernels/formats/blocks.h"
#include "kernels/formats/encoders.h"

block_decoder decode_f32, decode_f16, decode_bf16;
block_encoder encode_f32, encode_f16, encode_bf16;

/* Bare E4M3 levels, times one scale. Their NaN is kept. */
void decode_e4m3(const uint8_t *levels, float scale, float *values, int64_t count);

bool all_are_finite(const float *values, int64_t count);
