/* Selecting the entries with the highest scores on the CPU. */
#pragma once

#include <stdint.h>

/* Writes the indices of the best `top_k` of `count` scores, rising. A tie goes to the lower index. */
void cpu_select_best(const float *scores, int count, int top_k, int32_t *selected);
