/* The intrinsics and the tensor cores, against values worked out from their definitions. */
#include "tests/emulator/selftest/selftest.h"

#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda;

namespace {

/* Each lane leaves the line of its last wrong answer. */
__global__ void use_intrinsics(int *wrong_lines, int *counter) {
    const int lane = threadIdx.x % 32;
    auto same = [&](long long found, long long wanted, int line) {
        if (found != wanted) wrong_lines[threadIdx.x] = line;
    };
#define SAME(found, wanted) same(found, wanted, __LINE__)
    SAME(__shfl_sync(~0U, lane, 37), 5);
    SAME(__shfl_sync(~0U, lane, 3, 8), lane / 8 * 8 + 3);
    SAME(__shfl_xor_sync(~0U, lane, 5), lane ^ 5);
    SAME(__shfl_xor_sync(~0U, lane, 16, 16), lane % 16);
    SAME(__shfl_down_sync(~0U, lane, 3, 16), lane % 16 < 13 ? lane + 3 : lane);
    SAME(__shfl_up_sync(~0U, lane, 2), lane < 2 ? lane : lane - 2);
    SAME(__ballot_sync(~0U, lane % 4 == 1), 0x22222222);
    SAME(__ballot_sync(lane < 16 ? 0xFFFF : 0xFFFF0000, 1), lane < 16 ? 0xFFFF : 0xFFFF0000);
    SAME(__dp4a(0x7F80FF02, 0x02030405, lane), lane + 254 - 384 - 4 + 10);
    SAME(__dp4a(0x7F80FF02U, 0x02030405U, 0U), 254 + 384 + 1020 + 10);
    SAME(__byte_perm(0x33221100, 0xF7665544, 0x0725), 0x00F72255);
    SAME(__popc(0xF00F0001), 9);
    SAME(__ffs(0x50), 5);
    SAME(__ffs(0), 0);
    SAME(__float2int_rn(2.5F), 2);
    SAME(__float2int_rn(-3.5F), -4);
    SAME(__float2int_rn(1e20F), INT_MAX);
    SAME(__half_as_ushort(__float2half(65519.0F)), 0x7BFF);
    SAME(__half_as_ushort(__float2half(-65520.0F)), 0xFC00);
    SAME(__half_as_ushort(__float2half(1.0F + 0x1p-11F)), 0x3C00);
    SAME(__half_as_ushort(__float2half(0x1.8p-24F)), 2);
    SAME(__float_as_uint(__half2float(__ushort_as_half(0x8001))), 0xB3800000);
    atomicAdd(counter, 1);
}

void intrinsics(bool /*mistaken*/) {
    int *wrong_lines = device_zeros(64), *counter = device_zeros(1);
    launch({3, 64}, use_intrinsics, wrong_lines, counter);
    for (int line : to_host(wrong_lines, 64)) expect(line == 0, __FILE__, line);
    expect_all(counter, 1, 3 * 64);
}

constexpr int TILE = 16, STRIDE = 24;

/* sums = 1 + a b', where a and b are [TILE][STRIDE]. */
__global__ void gemm_quantised(float *sums, const __half *a, const __half *b, unsigned stride) {
    wmma::fragment<wmma::matrix_a, TILE, TILE, TILE, __half, wmma::row_major> left;
    wmma::fragment<wmma::matrix_b, TILE, TILE, TILE, __half, wmma::col_major> right;
    wmma::fragment<wmma::accumulator, TILE, TILE, TILE, float> product;
    wmma::fill_fragment(product, 1.0F);
    wmma::load_matrix_sync(left, a, stride);
    wmma::load_matrix_sync(right, b, stride);
    wmma::mma_sync(product, left, right, product);
    wmma::store_matrix_sync(sums, product, TILE, wmma::mem_row_major);
}

void check_matmul(int offset, unsigned stride, unsigned threads) {
    std::vector<__half> a, b;
    for (int i = 0; i < TILE * STRIDE; i++) {
        a.push_back(__float2half(i * 7 % 23 - 11));
        b.push_back(__float2half(i * 5 % 19 - 9));
    }
    float *sums = to_device(std::vector<float>(size_t{TILE} * TILE));
    launch({1, threads}, gemm_quantised, sums, to_device(a) + offset, to_device(b), stride);
    std::vector<float> found = to_host(sums, size_t{TILE} * TILE);
    for (int i = 0; i < TILE * TILE; i++) {
        float wanted = 1;
        for (int k = 0; k < TILE; k++)
            wanted += __half2float(a[i / TILE * STRIDE + k]) * __half2float(b[i % TILE * STRIDE + k]);
        expect(found[i] == wanted);
    }
}

} // namespace

Scenarios intrinsic_scenarios() {
    return {
        {"intrinsics", intrinsics},
        {"wmma_address", [](bool mistaken) { check_matmul(mistaken ? 8 : 0, STRIDE, 32); }},
        {"wmma_stride", [](bool mistaken) { check_matmul(0, mistaken ? 20 : STRIDE, 32); }},
        {"wmma_whole_warp", [](bool mistaken) { check_matmul(0, STRIDE, mistaken ? 16 : 32); }},
    };
}
