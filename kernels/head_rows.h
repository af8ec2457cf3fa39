/* Activations that have a row for each head of each token. */
#pragma once

#include <stdint.h>

/* Strides count floats. */
struct head_rows {
    float *values;
    int64_t token_stride, head_stride;
};
