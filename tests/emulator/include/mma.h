/* The tensor cores: the instructions that kernels/cuda/mma.cuh has as inline PTX, and wmma. */
#pragma once

#include "cuda_fp16.h"

#include <type_traits>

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

namespace emulator {
/* [row][column]. Only lane 0's copy is filled. */
struct Operand {
    alignas(16) float opaque[16][16];
};

/* A lane's share of the sums, in an order that matches no GPU's. */
struct Accumulator {
    static constexpr int num_elements = 8;
    float x[num_elements];
};

void load_operand(Operand &operand, const __half *memory, unsigned stride, bool by_columns);
void load_accumulator(Accumulator &sums, const float *memory, unsigned stride, bool by_columns);
void store_accumulator(float *memory, const Accumulator &sums, unsigned stride, bool by_columns);
void multiply_accumulate(Accumulator &result, const Operand &a, const Operand &b, const Accumulator &addend);
} // namespace emulator

namespace nvcuda::wmma {
struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <typename Use, int M, int N, int K, typename Element, typename Layout = void>
struct fragment;

template <typename Use, typename Layout>
struct fragment<Use, 16, 16, 16, __half, Layout> : emulator::Operand {};

template <>
struct fragment<accumulator, 16, 16, 16, float> : emulator::Accumulator {};

inline void fill_fragment(emulator::Accumulator &sums, float value) {
    for (float &sum : sums.x) sum = value;
}

template <typename Use, typename Layout>
inline void load_matrix_sync(fragment<Use, 16, 16, 16, __half, Layout> &operand, const __half *memory, unsigned ldm) {
    emulator::load_operand(operand, memory, ldm, std::is_same_v<Layout, col_major>);
}

inline void load_matrix_sync(emulator::Accumulator &sums, const float *memory, unsigned ldm, layout_t layout) {
    emulator::load_accumulator(sums, memory, ldm, layout == mem_col_major);
}

inline void store_matrix_sync(float *memory, const emulator::Accumulator &sums, unsigned ldm, layout_t layout) {
    emulator::store_accumulator(memory, sums, ldm, layout == mem_col_major);
}

template <typename LayoutA, typename LayoutB>
inline void mma_sync(emulator::Accumulator &result, const fragment<matrix_a, 16, 16, 16, __half, LayoutA> &a,
                     const fragment<matrix_b, 16, 16, 16, __half, LayoutB> &b, const emulator::Accumulator &addend) {
    emulator::multiply_accumulate(result, a, b, addend);
}
} // namespace nvcuda::wmma
