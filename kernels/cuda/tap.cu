/* Reading a tap for a drafter; see kernels/tap.h. */
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/tap.h"

namespace {
constexpr int THREADS = 256;

/* A block is a row. */
__global__ void __launch_bounds__(THREADS) read_tap(const __grid_constant__ tap_rows tap, const float *norm) {
    __shared__ float warp_squares[WARP];
    await_earlier_kernels();
    const joint_norm &joint = tap.joint;
    int64_t row = blockIdx.x;
    float *out = tap.out + row * tap.width;
    float before = norm && joint.first_col ? joint.squares[row] : 0, own = 0;
    for (int i = thread_index(); i < tap.width; i += THREADS) {
        out[i] = tap_mean(&tap, row, i);
        own += out[i] * out[i];
    }
    if (!norm) return;
    float squares = before + over_block(own, warp_squares, 0.0F, Sum());
    float factor = 1 / joint_rms(&joint, squares), change = joint_rms(&joint, before) * factor;
    for (int i = thread_index(); i < tap.width; i += THREADS) out[i] *= norm[joint.first_col + i] * factor;
    for (int i = thread_index(); joint.first_col && i < joint.feature_width; i += THREADS)
        joint.features[row * joint.feature_width + i] *= change;
    if (thread_index() == 0) joint.squares[row] = squares;
}
} // namespace

void gpu_read_tap(gpu_queue *queue, const tap_rows *tap, const float *norm) {
    launch(queue, read_tap, dim3(tap->rows), THREADS, 0, *tap, norm);
}
