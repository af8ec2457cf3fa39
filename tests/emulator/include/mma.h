/* The tensor cores: the instructions that kernels/cuda/mma.cuh has as inline PTX. */
#pragma once

#include "cuda_fp16.h"

namespace emulator {
/* One lane's registers. */
template <typename Sum>
struct Fragments {
    Sum *d;
    uint32_t a[4], b[2];
};

template <typename Sum, int TALL, int DEEP>
void mma(Fragments<Sum> own);
void mma_m8n8k4(Fragments<float> own);
void ldmatrix(uint32_t *matrices, const void *row, int count, bool transposed);
uint32_t movmatrix(uint32_t matrix);
} // namespace emulator

namespace ptx {
__forceinline__ void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator::mma<float, 2, 2>({d, {a[0], a[1], a[2], a[3]}, {b0, b1}});
}

__forceinline__ void mma_m16n8k8(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    emulator::mma<float, 2, 1>({d, {a0, a1}, {b}});
}

__forceinline__ void mma_m8n8k4(float (&d)[8], uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
    emulator::mma_m8n8k4({d, {a0, a1}, {b0, b1}});
}

__forceinline__ void mma_m16n8k32(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator::mma<int, 2, 2>({d, {a[0], a[1], a[2], a[3]}, {b0, b1}});
}

__forceinline__ void mma_m16n8k16(int (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    emulator::mma<int, 2, 1>({d, {a0, a1}, {b}});
}

__forceinline__ void mma_m8n8k16(int &d0, int &d1, uint32_t a, uint32_t b) {
    int d[2] = {d0, d1};
    emulator::mma<int, 1, 1>({d, {a}, {b}});
    d0 = d[0];
    d1 = d[1];
}

template <bool TRANSPOSED, int COUNT>
__forceinline__ void ldmatrix(uint32_t (&matrices)[COUNT], const void *row) {
    emulator::ldmatrix(matrices, row, COUNT, TRANSPOSED);
}

using emulator::movmatrix;
} // namespace ptx
