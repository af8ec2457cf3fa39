/* The tensor cores' mma.sync, ldmatrix and movmatrix, with the PTX ISA's register layouts on every GPU.
 *
 * An 8 x 8 matrix of 16-bit values (or 8 x 16 bytes) is one register in each lane: lane 4g + t has the four bytes at
 * 4t of row g. Of D += A B, where A has 16 rows and B has 8 columns:
 *   a[0], a[1]  rows 0 to 7 and 8 to 15 of A, over the first 16 bytes of k;  a[2], a[3]  over the next 16 bytes
 *   b0, b1      the same for B's transpose, so lane 4g + t has part of column g
 *   d[0], d[1]  row g, columns 2t and 2t + 1;  d[2], d[3]  row g + 8
 * All 32 lanes make each call together, in a block whose threads are numbered by x alone. */
#pragma once

#include "kernels/cuda/launch.cuh"

/* The instructions themselves, which the emulator has in its mma.h. */
#ifdef __CUDACC__
namespace ptx {
DEVICE_FUNCTION void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
                 "{%0,%1,%2,%3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE_FUNCTION void mma_m16n8k8(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

DEVICE_FUNCTION void mma_m8n8k4(float (&d)[8], uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, "
                 "{%0,%1,%2,%3,%4,%5,%6,%7};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
                 : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
}

DEVICE_FUNCTION void mma_m16n8k32(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
                 "{%0,%1,%2,%3};"
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE_FUNCTION void mma_m16n8k16(int (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

DEVICE_FUNCTION void mma_m8n8k16(int &d0, int &d1, uint32_t a, uint32_t b) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
                 : "+r"(d0), "+r"(d1)
                 : "r"(a), "r"(b));
}

#define LDMATRIX(form, operands, ...)                                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8" form ".shared.b16 " operands ";" : __VA_ARGS__ : "r"(at) : "memory")
#define LDMATRIX_OF_COUNT(trans)                                                                                       \
    if constexpr (COUNT == 1) LDMATRIX(".x1" trans, "{%0}, [%1]", "=r"(r[0]));                                         \
    if constexpr (COUNT == 2) LDMATRIX(".x2" trans, "{%0,%1}, [%2]", "=r"(r[0]), "=r"(r[1]));                          \
    if constexpr (COUNT == 4)                                                                                          \
    LDMATRIX(".x4" trans, "{%0,%1,%2,%3}, [%4]", "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]))

template <bool TRANSPOSED, int COUNT>
DEVICE_FUNCTION void ldmatrix(uint32_t (&r)[COUNT], const void *row) {
    auto at = static_cast<uint32_t>(__cvta_generic_to_shared(row));
    if constexpr (TRANSPOSED) {
        LDMATRIX_OF_COUNT(".trans");
    } else {
        LDMATRIX_OF_COUNT("");
    }
}
#undef LDMATRIX_OF_COUNT
#undef LDMATRIX

DEVICE_FUNCTION uint32_t movmatrix(uint32_t matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}
} // namespace ptx
#else
#include <mma.h>
#endif

/* Compute capability 7.0 has only m8n8k4, which works in four groups of eight lanes: here those with g = q and q + 4.
 * Lane t gives it row g + 8 (t / 2) of A, and gets sums of two such rows with four columns. It keeps the two columns
 * that come from the lanes of half t % 2 of the warp, so even and odd lanes may take k in different orders. */
DEVICE_FUNCTION void mma_f16_by_m8n8k4(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    const int lane = thread_index() % WARP, half = lane / 16, column = 2 * (lane & 2) + 2 * half + lane % 2;
    const bool lower = lane & 2;
    uint32_t row[4][2]; /* step s has the k of lane t % 2 ^ s / 2 + 2 (s % 2) */
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t other = __shfl_xor_sync(ALL_LANES, lower ? a[2L * i] : a[2 * i + 1], 2);
        row[0][i] = lower ? other : a[2L * i];
        row[1][i] = lower ? a[2 * i + 1] : other;
        row[2][i] = __shfl_xor_sync(ALL_LANES, row[0][i], 1);
        row[3][i] = __shfl_xor_sync(ALL_LANES, row[1][i], 1);
    }
    float sums[8] = {d[0], d[1], d[2], d[3], d[0], d[1], d[2], d[3]};
#pragma unroll
    for (int step = 0; step < 4; step++) {
        int source = 4 * column + (half ^ step / 2) + 2 * (step % 2);
        uint32_t first = __shfl_sync(ALL_LANES, b0, source), second = __shfl_sync(ALL_LANES, b1, source);
        ptx::mma_m8n8k4(sums, row[step][0], row[step][1], first, second);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) d[i] = lane % 2 ? sums[4 + i] : sums[i];
}

/* m16n8k16 of FP16. */
DEVICE_FUNCTION void mma_f16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if (CUDA_ARCH_AT_MIN(800)) {
        ptx::mma_m16n8k16(d, a, b0, b1);
    } else if (CUDA_ARCH_AT_MIN(750)) {
        ptx::mma_m16n8k8(d, a[0], a[1], b0);
        ptx::mma_m16n8k8(d, a[2], a[3], b1);
    } else {
        mma_f16_by_m8n8k4(d, a, b0, b1);
    }
}

/* m16n8k16 of int8. */
DEVICE_FUNCTION void mma_s8_k16(int (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    if (CUDA_ARCH_AT_MIN(800)) {
        ptx::mma_m16n8k16(d, a0, a1, b);
    } else if (CUDA_ARCH_AT_MIN(750)) {
        ptx::mma_m8n8k16(d[0], d[1], a0, b);
        ptx::mma_m8n8k16(d[2], d[3], a1, b);
    } else {
        const int t = thread_index() % 4;
#pragma unroll
        for (int step = 0; step < 4; step++) {
            auto upper = static_cast<int>(step ? __shfl_xor_sync(ALL_LANES, a0, step) : a0);
            auto lower = static_cast<int>(step ? __shfl_xor_sync(ALL_LANES, a1, step) : a1);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                auto column = static_cast<int>(__shfl_sync(ALL_LANES, b, 4 * (2 * t + i) + (t ^ step)));
                d[i] = __dp4a(upper, column, d[i]);
                d[2 + i] = __dp4a(lower, column, d[2 + i]);
            }
        }
    }
}

/* m16n8k32 of int8. */
DEVICE_FUNCTION void mma_s8(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if (CUDA_ARCH_AT_MIN(800)) return ptx::mma_m16n8k32(d, a, b0, b1);
    mma_s8_k16(d, a[0], a[1], b0);
    mma_s8_k16(d, a[2], a[3], b1);
}

/* The transpose of an 8 x 8 matrix of 16-bit values. */
DEVICE_FUNCTION uint32_t transpose_matrix(uint32_t matrix) {
    if (CUDA_ARCH_AT_MIN(750)) return ptx::movmatrix(matrix);
    const int lane = thread_index() % WARP, source = lane % 4 * 8 + lane / 8;
    uint32_t low = __shfl_sync(ALL_LANES, matrix, source), high = __shfl_sync(ALL_LANES, matrix, source + 4);
    return __byte_perm(low, high, lane & 4 ? 0x7632 : 0x5410);
}

/* Loads 1, 2 or 4 matrices from shared memory. Lane 8i + r gives row r of matrix i: 16 bytes, aligned to 16. The other
 * lanes too give such an address. It is no barrier: what another lane wrote needs __syncwarp or __syncthreads first. */
template <bool TRANSPOSED = false, int COUNT>
DEVICE_FUNCTION void load_matrices(uint32_t (&matrices)[COUNT], const void *row) {
    static_assert(COUNT == 1 || COUNT == 2 || COUNT == 4);
    if (CUDA_ARCH_AT_MIN(750)) return ptx::ldmatrix<TRANSPOSED>(matrices, row);
    const int lane = thread_index() % WARP;
    const auto own = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(row));
    auto row_of = [&](int source) {
        return static_cast<const uint8_t *>(row) + static_cast<int>(__shfl_sync(ALL_LANES, own, source) - own);
    };
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        uint32_t matrix = as<const uint32_t>(row_of(8 * i + lane / 4) + lane % 4 * 4);
        matrices[i] = TRANSPOSED ? transpose_matrix(matrix) : matrix;
    }
}

template <int COUNT>
DEVICE_FUNCTION void load_matrices_transposed(uint32_t (&matrices)[COUNT], const void *row) {
    load_matrices<true>(matrices, row);
}
