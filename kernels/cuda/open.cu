/* Finding what a card can do, and whether the kernels were built for it. */
#include "kernels/cuda/launch.cuh"

namespace {
__global__ void probe() {
}
} // namespace

bool gpu_open_kernels(gpu_queue *queue, int card) {
    cudaFuncAttributes built = {};
    gpu_note(queue, cudaDeviceGetAttribute(&queue->multiprocessors, cudaDevAttrMultiProcessorCount, card));
    gpu_note(queue, cudaDeviceGetAttribute(&queue->shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, card));
    if (!gpu_note(queue, cudaFuncGetAttributes(&built, probe))) return false;
    /* Code for an older card does not wait for the kernel ahead, even where a newer one runs it. */
    queue->overlaps = built.ptxVersion >= 90;
    open_multiply_many(queue);
    open_attend(queue);
    return queue->error == cudaSuccess;
}
