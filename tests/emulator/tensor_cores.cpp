/* mma.sync, ldmatrix and movmatrix, from the PTX ISA's tables of fragments. The last lane to arrive works for all. */
#include "tests/emulator/grid.h"

#include <mma.h>
#include <type_traits>

#ifdef __x86_64__
#define VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define VECTORISED
#endif

namespace emulator {
namespace {

template <typename Record>
Record &of_lane(void *const records[], int lane) {
    return *static_cast<Record *>(records[lane]);
}

void need(const char *instruction, int architecture, unsigned lanes) {
    if (running_architecture < architecture)
        fail_in_kernel("%s needs compute capability %.1f", instruction, architecture / 100.0);
    if (lanes != ~0U) fail_in_kernel("%s needs all 32 lanes, and has %#x", instruction, lanes);
}

const struct HalfValues {
    float of_bits[1 << 16];

    HalfValues() noexcept {
        for (int bits = 0; bits < 1 << 16; bits++) of_bits[bits] = half_to_float(bits);
    }
} HALVES;

/* Value i of a register: one of two halves, or of four signed bytes. Floats hold the bytes' sums exactly. */
template <typename Sum>
float element(uint32_t word, int i) {
    if constexpr (std::is_same_v<Sum, float>) return HALVES.of_bits[word >> 16 * i & 0xFFFF];
    return static_cast<int8_t>(word >> 8 * i);
}

using Row = float __attribute__((vector_size(32)));

VECTORISED void multiply_rows(Row *sums, const float *a, const Row *b, int rows, int depth) {
    for (int first = 0; first < rows; first += 8) {
        Row block[8] = {};
        for (int k = 0; k < depth; k++)
#pragma GCC unroll 8
            for (int row = 0; row < 8; row++) block[row] += a[(first + row) * depth + k] * b[k];
        memcpy(sums + first, block, sizeof block);
    }
}

/* A has TALL matrices of 8 rows, and each operand is DEEP registers deep. */
template <typename Sum, int TALL, int DEEP>
void do_mma(void *const records[], unsigned lanes) {
    constexpr int EACH = std::is_same_v<Sum, float> ? 2 : 4, DEPTH = DEEP * 4 * EACH;
    need("this shape of mma.sync", DEEP == 1 && (TALL == 1 || EACH == 2) ? 750 : 800, lanes);
    float a[8 * TALL][DEPTH];
    alignas(32) Row b[DEPTH], sums[8 * TALL];
    for (int lane = 0; lane < warpSize; lane++) {
        const auto &own = of_lane<Fragments<Sum>>(records, lane);
#pragma GCC unroll 8
        for (int i = 0; i < DEEP * EACH; i++) {
            int deep = i / EACH, k = (deep * 4 + lane % 4) * EACH + i % EACH;
            b[k][lane / 4] = element<Sum>(own.b[deep], i % EACH);
            for (int tall = 0; tall < TALL; tall++)
                a[8 * tall + lane / 4][k] = element<Sum>(own.a[deep * TALL + tall], i % EACH);
        }
    }
    multiply_rows(sums, a[0], b, 8 * TALL, DEPTH);
    for (int lane = 0; lane < warpSize; lane++)
        for (int i = 0; i < 2 * TALL; i++)
            of_lane<Fragments<Sum>>(records, lane).d[i] +=
                static_cast<Sum>(sums[i / 2 * 8 + lane / 4][lane % 4 * 2 + i % 2]);
}

/* Lanes 4q to 4q + 3 and the four that are 16 later do product q. Each gives a row of A and a column of B. */
void do_mma_m8n8k4(void *const records[], unsigned lanes) {
    need("mma.sync", 700, lanes);
    float a[4][8][4];
    alignas(32) Row b[4][4], sums[4][8];
    for (int lane = 0; lane < warpSize; lane++) {
        const auto &own = of_lane<Fragments<float>>(records, lane);
        for (int k = 0, q = lane / 4 % 4, index = lane / 16 * 4 + lane % 4; k < 4; k++) {
            a[q][index][k] = element<float>(own.a[k / 2], k % 2);
            b[q][k][index] = element<float>(own.b[k / 2], k % 2);
        }
    }
    for (int q = 0; q < 4; q++) multiply_rows(sums[q], a[q][0], b[q], 8, 4);
    for (int lane = 0; lane < warpSize; lane++)
        for (int i = 0; i < 8; i++)
            of_lane<Fragments<float>>(records, lane).d[i] +=
                sums[lane / 4 % 4][lane / 16 * 4 + (lane & 1) + (i & 2)][(i & 4) + (lane & 2) + (i & 1)];
}

using Matrix = uint16_t[8][8];

uint32_t share_of(const Matrix &matrix, int lane, bool transposed) {
    int g = lane / 4, t = lane % 4 * 2;
    return transposed ? matrix[t][g] | uint32_t{matrix[t + 1][g]} << 16
                      : matrix[g][t] | uint32_t{matrix[g][t + 1]} << 16;
}

struct MatrixLoad {
    uint32_t *matrices;
    const void *row;
    int count;
    bool transposed;
};

void do_ldmatrix(void *const records[], unsigned lanes) {
    need("ldmatrix", 750, lanes);
    const MatrixLoad first = of_lane<MatrixLoad>(records, 0);
    Matrix matrices[4];
    Span shared{};
    for (int lane = 0; lane < warpSize; lane++) {
        const void *row = of_lane<MatrixLoad>(records, lane).row;
        auto address = reinterpret_cast<uintptr_t>(row);
        if (address % 16) fail_in_kernel("lane %d gives ldmatrix the address %p, not a multiple of 16", lane, row);
        if (!shared.holds(address, 16) && !find_shared(running_launch(), address, 16, shared))
            fail_in_kernel("lane %d gives ldmatrix the address %p, outside shared memory", lane, row);
        memcpy(matrices[lane / 8][lane % 8], row, 16);
    }
    for (int lane = 0; lane < warpSize; lane++)
        for (int i = 0; i < first.count; i++)
            of_lane<MatrixLoad>(records, lane).matrices[i] = share_of(matrices[i], lane, first.transposed);
}

void do_movmatrix(void *const records[], unsigned lanes) {
    need("movmatrix", 750, lanes);
    Matrix matrix;
    for (int lane = 0; lane < warpSize; lane++) memcpy(matrix[lane / 4] + lane % 4 * 2L, records[lane], 4);
    for (int lane = 0; lane < warpSize; lane++) of_lane<uint32_t>(records, lane) = share_of(matrix, lane, true);
}

} // namespace

template <typename Sum, int TALL, int DEEP>
void mma(Fragments<Sum> own) {
    meet_warp(~0U, do_mma<Sum, TALL, DEEP>, &own);
}

template void mma<float, 2, 2>(Fragments<float>);
template void mma<float, 2, 1>(Fragments<float>);
template void mma<int, 2, 2>(Fragments<int>);
template void mma<int, 2, 1>(Fragments<int>);
template void mma<int, 1, 1>(Fragments<int>);

void mma_m8n8k4(Fragments<float> own) {
    meet_warp(~0U, do_mma_m8n8k4, &own);
}

void ldmatrix(uint32_t *matrices, const void *row, int count, bool transposed) {
    MatrixLoad load{matrices, row, count, transposed};
    meet_warp(~0U, do_ldmatrix, &load);
}

uint32_t movmatrix(uint32_t matrix) {
    meet_warp(~0U, do_movmatrix, &matrix);
    return matrix;
}

} // namespace emulator
