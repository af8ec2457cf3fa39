/* The top-k of the indexer of sparse attention on the CPU. */
#pragma once

#include <stdint.h>

/* Writes the indices of the best `top_k` of `count` scores, in ascending order. A tie goes to the lower index. */
void cpu_select_best(const float *scores, int count, int top_k, int32_t *selected);
