/* Tensor-core products of 16 x 16 x 16 halves, summed in floats. */
#pragma once

#include "cuda_fp16.h"

#include <type_traits>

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
