/* For small functions that both the CPU's and the CUDA kernels call. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define PORTABLE static inline __host__ __device__
#else
#define PORTABLE static inline
#endif

PORTABLE float logistic(float x) {
    return 1 / (1 + expf(-x));
}

PORTABLE float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}
