/* From floats to quantised blocks. A block with a value that is not finite gets NaN for its scale. */
#pragma once

#include <stdint.h>

typedef void block_encoder(const float *values, void *blocks, int64_t count);

block_encoder encode_q4_0, encode_q5_0, encode_q5_1, encode_q8_0, encode_q2_k, encode_q3_k, encode_q4_k, encode_q5_k,
    encode_q6_k;
