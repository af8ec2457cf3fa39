/* How far a tensor of an output is from its source. */
#pragma once

#include <stdbool.h>

#include "kernels/formats/format.h"

struct difference {
    double error, size; /* sums of squares: of the differences, and of the source's values */
    int64_t damaged;    /* blocks that are further off than rounding to the type explains */
};

/* `got` was decoded from whole blocks of `type`. */
struct difference compare_values(const float *wanted, const float *got, int64_t count, enum weight_type type);

/* For bytes that must be the same. Each that is not counts as an error of 1, and as damage. */
struct difference compare_bytes(const uint8_t *wanted, const uint8_t *got, int64_t count);
