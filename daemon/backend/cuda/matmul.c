/* Prepares a matmul's inputs in the forms that its weights need, and queues it as a GEMV or a GEMM. */
#include "daemon/backend/cuda/cuda.h"
#include "kernels/formats/layout.h"

struct gpu_inputs cuda_inputs_for(const struct weight *const *weights, int count, struct gpu_inputs room) {
    struct gpu_inputs forms = {0};
    for (int i = 0; i < count; i++) {
        if (!weights[i]) continue;
        if (layout_is_float(weights[i]->type) || weights[i]->permuted)
            forms.floats = room.floats, forms.halves = room.halves, forms.factors = room.factors;
        else
            forms.levels = room.levels, forms.scales = room.scales;
    }
    return forms;
}

void cuda_prepare(struct cuda *cuda, const struct weight *const *weights, int count, struct gpu_preparation *inputs,
                  struct gpu_matmul *matmul) {
    inputs->heads = matmul->heads;
    inputs->rows = matmul->tokens * matmul->heads;
    inputs->cols = matmul->cols;
    inputs->few = matmul->tokens <= GPU_FEW_TOKENS;
    inputs->to = matmul->inputs = cuda_inputs_for(weights, count, cuda->scratch.inputs);
    matmul->float_stride = (int64_t)matmul->heads * matmul->cols;
    cuda->prepared_rows = NULL;
    gpu_prepare(&cuda->queue, inputs);
}

void cuda_matmul(struct cuda *cuda, bool few, const struct gpu_matmul *matmul) {
    struct gpu_matmul job = *matmul;
    job.split_sums = cuda->scratch.split_sums;
    job.split_floats = cuda->scratch.split_floats;
    (few ? gpu_gemv : gpu_gemm)(&cuda->queue, &job);
}

void cuda_ordered_matmul(struct cuda *cuda, bool few, struct gpu_matmul matmul, int rows) {
    bool permuted = false;
    for (int i = 0; i < matmul.targets; i++) permuted |= matmul.target[i].permuted;
    if (!permuted || few) {
        if (permuted) gpu_permute_inputs(&cuda->queue, &matmul, rows, few, &cuda->scratch.permuted);
        cuda_matmul(cuda, few, &matmul);
        return;
    }
    /* For many tokens, the scratch has room for the inputs of one matrix with act-order. */
    int8_t *levels = (int8_t *)cuda->scratch.expert_outputs;
    struct gpu_inputs room = {.levels = levels, .scales = (void *)(levels + (int64_t)rows * matmul.cols)};
    for (int i = 0; i < matmul.targets; i++) {
        struct gpu_matmul one = matmul;
        one.targets = 1;
        one.target[0] = matmul.target[i];
        one.first_matrix += i;
        if (one.target[0].permuted) gpu_permute_inputs(&cuda->queue, &one, rows, false, &room);
        cuda_matmul(cuda, false, &one);
    }
}
