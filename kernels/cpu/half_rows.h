/* One row to and from the 16-bit form of kernels/half_rows.h. */
#pragma once

#include "kernels/cpu/dispatch.h"
#include "kernels/half_rows.h"

void half_row_pack(const struct cpu_kernels *kernels, struct half_rows shape, const float *row, float *packed);
/* With `add`, a row has nothing but its values. */
void half_row_unpack(const struct cpu_kernels *kernels, struct half_rows shape, const float *packed, float *row,
                     bool add);
