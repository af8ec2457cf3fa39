/* The mean of a head's results over its spans, weighted by their sums of exponentials. */
#include <float.h>

#include "kernels/cuda/spans.cuh"

namespace {
constexpr int WARPS = 8, WIDTH = 4 * WARP, AT_ONCE = 8;

/* A mean, and the logarithm of its weight. */
struct Weighted {
    float4 mean;
    float log_sum;
};

/* Of those that load(i) gives, for i from `first` to `end`. */
template <typename Load>
DEVICE_FUNCTION Weighted merged(int first, int end, int stride, Load load) {
    float4 sum = make_float4(0, 0, 0, 0);
    float peak = -FLT_MAX, total = 0;
    in_batches<AT_ONCE>(first, end, stride, load, [&](int /*i*/, const Weighted &part) {
        float higher = max(peak, part.log_sum), factor = __expf(peak - higher), weight = __expf(part.log_sum - higher);
        sum = sum * factor + part.mean * weight;
        total = total * factor + weight;
        peak = higher;
    });
    return {sum * (total == 0 ? 0 : __fdividef(1, total)), peak + __logf(total)};
}

/* The grid is tokens' heads by columns. Each warp takes every few spans, and the first then takes the warps. */
__global__ void __launch_bounds__(WARPS *WARP) merge_spans(const __grid_constant__ AttentionJob job, Cut cut) {
    __shared__ Weighted of_warps[WARPS][WARP];
    int lane = thread_index() % WARP, warp = thread_index() / WARP, row = static_cast<int>(blockIdx.x);
    int64_t width = HeadShape(job.heads).value, col = int64_t{blockIdx.y} * WIDTH + int64_t{4} * lane;
    Run run = job.sequences.of_token(row / job.heads.heads);
    Spans keys(job, cut, position_of(job, run.first), run.tokens);
    int spans = col < width ? (keys.end - keys.first - 1) / keys.length + 1 : 0;
    const float *log_sums = job.span_log_sums + int64_t{row} * cut.spans;
    const float *outputs = job.span_outputs + (int64_t{row} * cut.spans * width + col);
    float *out = job.out + (int64_t{row / job.heads.heads} * job.all_heads + row % job.heads.heads) * width + col;
    admit_next_kernel();
    await_earlier_kernels();
    of_warps[warp][lane] = merged(warp, spans, WARPS, [&](int span) {
        return Weighted{as<const float4>(outputs + span * width), log_sums[span]};
    });
    __syncthreads();
    if (warp || !spans) return;
    Weighted all = merged(0, WARPS, 1, [&](int w) { return of_warps[w][lane]; });
    as<float4>(out) = all.mean;
    if (job.log_sums && col == 0) job.log_sums[row] = all.log_sum;
}
} // namespace

void launch_merge(gpu_queue *queue, const AttentionJob &job, Cut cut) {
    dim3 grid(int64_t{job.sequences.all.tokens} * job.heads.heads, ceil_div(HeadShape(job.heads).value, WIDTH));
    launch(queue, merge_spans, grid, int64_t{WARPS} * WARP, 0, job, cut);
}
