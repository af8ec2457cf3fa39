/* Act-order: copies a matmul's prepared inputs into the column order of each of its matrices. */
#include "kernels/cuda/contracts.h"
#include "kernels/cuda/int8_inputs.cuh"

namespace {
constexpr int THREADS = 256;

struct InputRow {
    int token;
    const void *panels; /* null if the row is not in use */
};

/* Row `row` is a token. With experts, it is a pair for few tokens and a row of the groups for many. */
DEVICE_FUNCTION InputRow find_row(const gpu_matmul &matmul, int target, int row, bool few) {
    const gpu_choices &choices = matmul.choices;
    if (!choices.experts) return {row, matmul.target[target].panels};
    if (!few && row >= matmul.groups.totals[0]) return {};
    int token = few ? row / choices.top_k : matmul.groups.token_of[row], place = few ? row % choices.top_k : 0;
    while (!few && matmul.groups.row_of[token * choices.top_k + place] != row) place++;
    int expert = expert_of(choices, token, place);
    return {token, expert < 0 ? nullptr : choices.experts[expert].weights[matmul.first_matrix + target]};
}

/* The grid is rows by targets by parts of a row. */
__global__ void __launch_bounds__(THREADS) permute(const __grid_constant__ gpu_matmul matmul, gpu_inputs to, bool few) {
    await_earlier_kernels();
    int index = static_cast<int>(blockIdx.y), row = static_cast<int>(blockIdx.x);
    const gpu_target &target = matmul.target[index];
    InputRow input = find_row(matmul, index, row, few);
    if (!input.panels) return;
    int col = 4 * (static_cast<int>(blockIdx.z) * THREADS + thread_index()), own = min(col, matmul.cols - 4);
    int from[4] = {own, own + 1, own + 2, own + 3};
    if (target.permuted) {
        const uint8_t *order = static_cast<const uint8_t *>(input.panels) + target.trailer + sizeof(matrix_trailer);
        uint2 four = as<const uint2>(order + int64_t{2} * own);
        from[0] = static_cast<int>(four.x & 0xFFFF), from[1] = static_cast<int>(four.x >> 16);
        from[2] = static_cast<int>(four.y & 0xFFFF), from[3] = static_cast<int>(four.y >> 16);
    }
    int64_t at = int64_t{target.first_input + row} * matmul.cols + col;
    bool inside = col < matmul.cols;
    auto value = [&](int i) {
        if (few) return matmul.inputs.floats[input.token * matmul.float_stride + from[i]];
        return half_value(matmul.inputs.halves[int64_t{input.token} * matmul.cols + from[i]]) *
               matmul.inputs.factors[input.token];
    };
    float4 v = make_float4(value(0), value(1), value(2), value(3));
    if (few && inside) as<float4>(to.floats + at) = v;
    store_levels(to, at, v, inside);
}
} // namespace

void gpu_permute_inputs(gpu_queue *queue, gpu_matmul *matmul, int rows, bool few, const gpu_inputs *to) {
    GPU_ENFORCE(gpu_permute_violation(matmul, rows));
    for (int i = 0; i < matmul->targets; i++) matmul->target[i].first_input = i * rows;
    launch(queue, permute, dim3(rows, matmul->targets, ceil_div(matmul->cols / 4, THREADS)), THREADS, 0, *matmul, *to,
           few);
    matmul->inputs = *to;
    matmul->float_stride = matmul->cols;
    matmul->permuted = true;
}
