/* What the timings of a GPU's kernels share: their memory, and the timing of a graph. */
#pragma once

#include <stdio.h>

#include "tests/gpu/rig.h"
#include "tests/unit/noise.h"

enum { MAX_LAUNCHES = 48, TRIES = 5 };

extern struct gpu_bench {
    bool small;       /* shapes that the emulator runs in seconds, and one launch of each */
    double bandwidth; /* by the memory's clock and width */
    /* Noise that is small and finite, as halves or as floats. Each is as large as the largest shape needs. */
    struct gpu_inputs inputs;
    float *outputs;
} bench;

void bench_open(bool small);

static inline int sized(int real, int small) {
    return bench.small && small < real ? small : real;
}

/* Weights or a KV cache that no recent launch has read, so that the GPU's L2 cache holds none of them. */
void *unread_bytes(int64_t bytes);

void start_graph(void);
cudaGraphExec_t end_graph(void);

/* One call's share of a graph of up to MAX_LAUNCHES calls, which are numbered from 0. */
double seconds_each(void (*launch)(void *job, int number), void *job);

void time_decode_matmuls(void);
void time_gemms(void);
void time_attention(void);
void time_linear_attention(void);
