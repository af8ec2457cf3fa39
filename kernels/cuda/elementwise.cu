/* Operations on each value of a buffer: a layer's output scale, and logit soft-capping. */
#include "kernels/cuda/launch.cuh"

namespace {
constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) scale(float *values, const float *factor, int64_t count) {
    await_earlier_kernels();
    int64_t i = int64_t{blockIdx.x} * THREADS + thread_index();
    if (i < count) values[i] *= *factor;
}

__global__ void __launch_bounds__(THREADS) soft_cap(float *values, float cap, int64_t count) {
    await_earlier_kernels();
    int64_t i = int64_t{blockIdx.x} * THREADS + thread_index();
    if (i < count) values[i] = cap * tanhf(values[i] / cap);
}
} // namespace

void gpu_scale(gpu_queue *queue, float *values, const float *factor, int64_t count) {
    launch(queue, scale, dim3(ceil_div(count, THREADS)), THREADS, 0, values, factor, count);
}

void gpu_soft_cap(gpu_queue *queue, float *values, float cap, int64_t count) {
    launch(queue, soft_cap, dim3(ceil_div(count, THREADS)), THREADS, 0, values, cap, count);
}
