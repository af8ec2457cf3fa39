/* For block drafters: attention that is not causal within the block, and DFlash2's convolution. */
#include "kernels/cuda/block_draft.h"
#include "kernels/cuda/contracts.h"
#include "kernels/cuda/spans.cuh"

namespace {
constexpr int THREADS = 256;

/* The grid is channels by rows. */
__global__ void __launch_bounds__(THREADS) convolve_block(const __grid_constant__ block_convolution job) {
    await_earlier_kernels();
    int channel = static_cast<int>(blockIdx.x) * THREADS + thread_index();
    if (channel < job.width) block_convolve(&job, blockIdx.y, channel);
}
} // namespace

/* A run attends as if it began at its last token, and no key is past that one. A wider window keeps each token's
 * first key where it was. */
void gpu_attend_bidirectional(gpu_queue *queue, const gpu_attention *job) {
    GPU_ENFORCE(job->lists.row_bytes ? "no key lists" : gpu_attention_violation(job));
    AttentionJob shifted(*job);
    shifted.heads.step.position += job->run_tokens - 1;
    if (job->window) shifted.window += job->run_tokens - 1;
    shifted.ends_at_position = true;
    launch_attention(queue, shifted);
}

void gpu_convolve_block(gpu_queue *queue, const block_convolution *job) {
    launch(queue, convolve_block, dim3(ceil_div(job->width, THREADS), job->rows), THREADS, 0, *job);
}
