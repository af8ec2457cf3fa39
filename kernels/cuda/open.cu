/* Finding what a GPU can do, and whether the kernels were built for it. */
#include "kernels/cuda/launch.cuh"

namespace {
__global__ void probe() {
}
} // namespace

bool gpu_open_kernels(gpu_queue *queue, int ordinal) {
    cudaFuncAttributes built = {};
    gpu_note(queue, cudaDeviceGetAttribute(&queue->multiprocessors, cudaDevAttrMultiProcessorCount, ordinal));
    gpu_note(queue, cudaDeviceGetAttribute(&queue->shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal));
    int driver = 0;
    gpu_note(queue, cudaDriverGetVersion(&driver));
    if (!gpu_note(queue, cudaFuncGetAttributes(&built, probe))) return false;
    /* Code for an older GPU does not wait for the kernel ahead, even where a newer one runs it. */
    /* A driver before CUDA 12.3 cannot record such a launch in a graph. */
    queue->overlaps = built.ptxVersion >= 90 && driver >= 12030;
    open_gemm(queue);
    open_attend(queue);
    open_indexer(queue);
    open_gated_delta_net(queue);
    return queue->error == cudaSuccess;
}
