/* The intrinsics and the tensor cores, against values worked out from their definitions. */
#include "tests/emulator/selftest/selftest.h"

#include "kernels/cuda/mma.cuh"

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

void check_intrinsics() {
    int *wrong_lines = device_zeros(64), *counter = device_zeros(1);
    launch({3, 64}, use_intrinsics, wrong_lines, counter);
    for (int line : to_host(wrong_lines, 64)) expect(line == 0, __FILE__, line);
    expect_all(counter, 1, 3 * 64);
}

constexpr int ROW_BYTES = 32, MATRIX_BYTES = 16 * ROW_BYTES;

/* Small numbers, so that sums are exact. Operand 0 is A, and operand 1 is B's transpose. */
__host__ __device__ int operand_value(int operand, int row, int k) {
    return (row * (37 + 6 * operand) + k * k * (11 + 8 * operand) + row * k) % 251 - 125;
}

/* Each lane leaves the line of its last wrong answer. `offset` is added to ldmatrix's addresses. */
__global__ void use_tensor_cores(int *wrong_lines, int offset) {
    __shared__ __align__(16) __half halves[2][16][16];
    __shared__ __align__(16) int8_t bytes[2][16][32];
    const int lane = thread_index(), g = lane / 4, t = lane % 4;
    auto same = [&](long long found, long long wanted, int line) {
        if (found != wanted) wrong_lines[lane] = line;
    };
    for (int i = lane; i < 2 * 16 * 32; i += block_threads()) {
        int operand = i / 512, row = i / 32 % 16, k = i % 32, value = operand_value(operand, row, k);
        bytes[operand][row][k] = static_cast<int8_t>(value);
        if (k < 16) halves[operand][row][k] = __float2half(static_cast<float>(value));
    }
    __syncwarp();
    auto product = [&](int i, int depth) {
        int sum = lane + i;
        for (int k = 0; k < depth; k++) sum += operand_value(0, g + i / 2 * 8, k) * operand_value(1, 2 * t + i % 2, k);
        return sum;
    };
    auto load = [&](const void *operands, uint32_t(&a)[4], uint32_t(&b)[2]) {
        const auto *start = static_cast<const uint8_t *>(operands) + offset;
        load_matrices(a, start + (lane % 16 * ROW_BYTES + lane / 16 * 16));
        load_matrices(b, start + (MATRIX_BYTES + lane % 8 * ROW_BYTES + lane / 8 % 2 * 16));
    };
    uint32_t a[4], b[2], one[1], two[2], four[4];
    float sums[4];
    int deep[4], shallow[4];
    for (int i = 0; i < 4; i++) sums[i] = static_cast<float>(deep[i] = shallow[i] = lane + i);
    load(bytes, a, b);
    mma_s8(deep, a, b[0], b[1]);
    mma_s8_k16(shallow, a[0], a[1], b[0]);
    load(halves, a, b);
    mma_f16(sums, a, b[0], b[1]);
    const __half *row = &halves[0][lane % 16][lane / 16 * 8L];
    load_matrices(one, row);
    SAME(one[0], as<uint32_t>(&halves[0][g][2L * t]));
    load_matrices_transposed(one, row);
    load_matrices_transposed(two, row);
    load_matrices_transposed(four, row);
    SAME(one[0], four[0]);
    for (int i = 0; i < 4; i++) {
        SAME(deep[i], product(i, 32));
        SAME(shallow[i], product(i, 16));
        SAME(static_cast<long long>(sums[i]), product(i, 16));
        int top = i % 2 * 8 + 2 * t, column = i / 2 * 8 + g;
        SAME(four[i], two_halves(__half2float(halves[0][top][column]), __half2float(halves[0][top + 1][column])));
        SAME(two[i % 2], four[i % 2]);
        SAME(transpose_matrix(a[i]), four[i]);
    }
}

void check_tensor_cores(int offset, unsigned threads) {
    int *wrong_lines = device_zeros(32);
    launch({1, threads}, use_tensor_cores, wrong_lines, offset);
    for (int line : to_host(wrong_lines, 32)) expect(line == 0, __FILE__, line);
}

} // namespace

Scenarios intrinsic_scenarios() {
    return {
        {"intrinsics", [](bool) { check_intrinsics(), check_tensor_cores(0, 32); }},
        {"ldmatrix_alignment", [](bool mistaken) { check_tensor_cores(mistaken ? 8 : 0, 32); }},
        {"ldmatrix_bounds", [](bool mistaken) { check_tensor_cores(mistaken ? 1 << 20 : 0, 32); }},
        {"ldmatrix_whole_warp", [](bool mistaken) { check_tensor_cores(0, mistaken ? 16 : 32); }},
    };
}
