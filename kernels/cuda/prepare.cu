/* Activations on their way into a matmul: RMSNorm or the gating, then int8, and floats or scaled FP16. */
#include "kernels/cuda/contracts.h"
#include "kernels/cuda/int8_inputs.cuh"

namespace {
constexpr int THREADS = 256;
/* A row's largest value becomes this, which leaves FP16's whole range to the smaller ones. */
constexpr float HALF_PEAK = 16384.0F;

/* The block's. */
struct Row {
    const gpu_preparation &job;
    int index;
    int64_t start;
    float share = 1;

    DEVICE_FUNCTION explicit Row(const gpu_preparation &of)
        : job(of), index(static_cast<int>(blockIdx.x)),
          start(index / job.heads * job.from.token_stride + index % job.heads * job.from.head_stride) {
    }

    DEVICE_FUNCTION bool unused() const {
        return job.row_limit && index >= *job.row_limit;
    }

    DEVICE_FUNCTION void read_gate() {
        if (job.row_gates) share = 1 / (1 + __expf(-job.row_gates[index]));
    }

    /* NaN passes the limits. */
    DEVICE_FUNCTION float gated(float gate, float up) const {
        float limit = job.gating.limit;
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up < -limit ? -limit : up;
        float slope = job.gating.sharpness + job.gating.cubic * gate * gate;
        return __fdividef(gate, 1 + __expf(-slope * gate)) * (up + job.gating.shift);
    }

    DEVICE_FUNCTION float4 silu_of_parts(int col) const {
        auto silu = [](float x) { return __fdividef(x, 1 + __expf(-x)); };
        float4 sum = {};
        in_batches<GPU_STREAMS>(
            col, job.silu_parts * job.cols, job.cols,
            [&](int at) { return as<const float4>(job.from.values + start + at); },
            [&](int /*at*/, float4 part) { sum = sum + part; });
        return make_float4(silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w));
    }

    DEVICE_FUNCTION float4 source(int col) const {
        if (job.silu_parts) return silu_of_parts(col);
        float4 v = as<const float4>(job.from.values + start + col);
        if (!job.ups) return v;
        float4 up = as<const float4>(job.ups + start + col);
        return make_float4(gated(v.x, up.x), gated(v.y, up.y), gated(v.z, up.z), gated(v.w, up.w)) * share;
    }

    DEVICE_FUNCTION float4 weight(int col) const {
        return job.norm ? as<const float4>(job.norm + index % job.heads * job.norm_stride + col)
                        : make_float4(1, 1, 1, 1);
    }

    /* The whole block calls this. A row that has a norm has no gating. */
    DEVICE_FUNCTION float norm_factor() const {
        __shared__ float warp_squares[WARP];
        if (!job.norm) return 1;
        float squares = 0;
        in_batches<8>(
            4 * thread_index(), job.cols, 4 * block_threads(),
            [&](int col) { return as<const float4>(job.from.values + start + col); },
            [&](int /*col*/, float4 v) { squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; });
        float factor = rsqrtf(__fdividef(over_block(squares, warp_squares, 0.0F, Sum()), static_cast<float>(job.cols)) +
                              job.epsilon);
        if (job.norm_factors && blockIdx.y == 0 && thread_index() == 0) job.norm_factors[index] = factor;
        return factor;
    }

    DEVICE_FUNCTION void copy(int col, float4 v) const {
        if (!job.copy) return;
        float4 &to = as<float4>(job.copy + index * job.copy_stride + col);
        to = job.adds ? make_float4(to.x + v.x, to.y + v.y, to.z + v.z, to.w + v.w) : v;
    }
};

/* The grid is rows by parts of a row. Each block finds the whole row's norm for itself. */
__global__ void __launch_bounds__(THREADS) prepare(const __grid_constant__ gpu_preparation job) {
    Row row(job);
    int col = 4 * (static_cast<int>(blockIdx.y) * block_threads() + thread_index());
    int stride = 4 * static_cast<int>(gridDim.y) * block_threads(), last = job.cols - 4;
    float4 weight = row.weight(min(col, last));
    admit_next_kernel();
    await_earlier_kernels();
    if (row.unused()) return;
    row.read_gate();
    float4 zeros = make_float4(0, 0, 0, 0), v = col <= last ? row.source(col) : zeros;
    for (float factor = row.norm_factor();;) {
        int64_t at = int64_t{row.index} * job.cols + col;
        v = v * factor * weight;
        if (col <= last) row.copy(col, v);
        if (col <= last && job.few && job.to.floats) as<float4>(job.to.floats + at) = v;
        if (job.to.levels && job.cols % GROUP == 0) store_levels(job.to, at, v, col <= last);
        col += stride;
        if (col - col % (4 * WARP) > last) return;
        v = col <= last ? row.source(col) : zeros;
        weight = row.weight(min(col, last));
    }
}

/* A block is a row, which it reads a second time once it knows the largest value. */
__global__ void __launch_bounds__(THREADS) prepare_with_halves(const __grid_constant__ gpu_preparation job) {
    __shared__ unsigned warp_peaks[WARP];
    Row row(job);
    await_earlier_kernels();
    if (row.unused()) return;
    row.read_gate();
    float factor = row.norm_factor();
    /* Whole warps go on to the row's end. */
    auto for_each_piece = [&](auto use) {
        in_batches<2>(
            4 * thread_index(), (job.cols + 4 * WARP - 1) & -(4 * WARP), 4 * block_threads(),
            [&](int col) { return col < job.cols ? row.source(col) * factor * row.weight(col) : float4{}; }, use);
    };
    unsigned peak = 0;
    for_each_piece([&](int /*col*/, float4 v) { peak = max(peak, peak_bits(v)); });
    float largest = __uint_as_float(over_block(peak, warp_peaks, 0U, Maximum()));
    float inverse = largest > NEGLIGIBLE ? HALF_PEAK / largest : 0;
    if (thread_index() == 0) job.to.factors[row.index] = largest / HALF_PEAK;
    for_each_piece([&](int col, float4 v) {
        int64_t at = int64_t{row.index} * job.cols + col;
        if (job.to.levels && job.cols % GROUP == 0) store_levels(job.to, at, v, col < job.cols);
        if (col >= job.cols) return;
        row.copy(col, v);
        as<uint2>(job.to.halves + at) =
            make_uint2(two_halves(v.x * inverse, v.y * inverse), two_halves(v.z * inverse, v.w * inverse));
    });
}
} // namespace

void gpu_prepare(gpu_queue *queue, const gpu_preparation *job) {
    GPU_ENFORCE(gpu_prepare_violation(job));
    int64_t threads = min64(round_up(job->cols / 4, WARP), THREADS);
    bool halves = !job->few && job->to.halves;
    bool in_parts = !halves && job->copy != job->from.values && job->rows < queue->multiprocessors;
    launch(queue, halves ? prepare_with_halves : prepare,
           dim3(job->rows, in_parts ? ceil_div(job->cols / 4, threads) : 1), threads, 0, *job);
}
