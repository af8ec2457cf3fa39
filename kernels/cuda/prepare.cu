/* Activations on their way into a product: the norm or the gating, then int8 or scaled FP16. A block is a row. */
#include "kernels/cuda/launch.cuh"

namespace {
constexpr int GROUP = 32, GROUP_LANES = GROUP / 4;
/* A row's largest value becomes this, which leaves FP16's whole range to the smaller ones. */
constexpr float HALF_PEAK = 16384.0F, NEGLIGIBLE = 1e-30F;

struct Row {
    const gpu_preparation &job;
    int64_t start;
    float share;

    /* NaN passes the limits. */
    DEVICE_FUNCTION float gated(float gate, float up) const {
        float limit = job.gating.limit;
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up < -limit ? -limit : up;
        return gate / (1 + __expf(-job.gating.sharpness * gate)) * (up + job.gating.shift);
    }

    DEVICE_FUNCTION float4 source(int col) const {
        float4 v = as<const float4>(job.from.values + start + col);
        if (!job.ups) return v;
        float4 up = as<const float4>(job.ups + start + col);
        return make_float4(gated(v.x, up.x), gated(v.y, up.y), gated(v.z, up.z), gated(v.w, up.w)) * share;
    }

    DEVICE_FUNCTION float4 weighted(float4 v, int col) const {
        if (!job.norm) return v;
        float4 weight = as<const float4>(job.norm + col);
        return make_float4(v.x * weight.x, v.y * weight.y, v.z * weight.z, v.w * weight.w);
    }
};

/* As bits, so that NaN is the largest. */
DEVICE_FUNCTION unsigned peak_bits(float4 v) {
    auto bits = [](float x) { return __float_as_uint(fabsf(x)); };
    return max(max(bits(v.x), bits(v.y)), max(bits(v.z), bits(v.w)));
}

/* The whole warp calls this. Lanes past the row's end bring zeros. */
DEVICE_FUNCTION void store_levels(const gpu_inputs &to, int64_t at, float4 v, bool inside) {
    float peak = __uint_as_float(over_lanes(peak_bits(v), GROUP_LANES, Maximum())), scale = peak / 127;
    v = v * (peak > NEGLIGIBLE ? 127 / peak : 0);
    int x = __float2int_rn(v.x), y = __float2int_rn(v.y), z = __float2int_rn(v.z), w = __float2int_rn(v.w);
    int own = over_lanes(x + y + z + w, GROUP_LANES / 2, Sum()),
        other = __shfl_xor_sync(ALL_LANES, own, GROUP_LANES / 2);
    if (!inside) return;
    as<uint32_t>(to.levels + at) = __byte_perm(__byte_perm(x, y, 0x40), __byte_perm(z, w, 0x40), 0x5410);
    if (at % GROUP == 0)
        as<float4>(to.scales + at / GROUP) =
            make_float4(scale, scale * static_cast<float>(own), scale * static_cast<float>(other), 0);
}

__global__ void __launch_bounds__(1024) prepare(const __grid_constant__ gpu_preparation job) {
    __shared__ float warp_squares[WARP];
    __shared__ unsigned warp_peaks[WARP];
    await_earlier_kernels();
    int index = static_cast<int>(blockIdx.x), first = 4 * thread_index(), stride = 4 * block_threads();
    if (job.row_limit && index >= *job.row_limit) return;
    Row row = {job, index / job.heads * job.from.token_stride + index % job.heads * job.from.head_stride,
               job.row_gates ? 1 / (1 + __expf(-job.row_gates[index])) : 1};

    float squares = 0, factor = 1, inverse = 0;
    unsigned peak = 0;
    for (int col = first; (job.norm || !job.few) && col < job.cols; col += stride) {
        float4 v = row.source(col);
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        peak = max(peak, peak_bits(row.weighted(v, col)));
    }
    if (job.norm)
        factor = rsqrtf(over_block(squares, warp_squares, 0.0F, Sum()) / static_cast<float>(job.cols) + job.epsilon);
    if (!job.few) {
        float largest = factor * __uint_as_float(over_block(peak, warp_peaks, 0U, Maximum()));
        inverse = largest > NEGLIGIBLE ? HALF_PEAK / largest : 0;
        if (thread_index() == 0) job.to.factors[index] = largest / HALF_PEAK;
    }

    for (int col = first; col - first % (4 * WARP) < job.cols; col += stride) {
        bool inside = col < job.cols;
        float4 v = inside ? row.weighted(row.source(col) * factor, col) : make_float4(0, 0, 0, 0);
        int64_t at = int64_t{index} * job.cols + col;
        if (job.few && job.to.levels && job.cols % GROUP == 0) store_levels(job.to, at, v, inside);
        if (!inside) continue;
        if (job.copy) as<float4>(job.copy + index * job.copy_stride + col) = v;
        if (job.few && job.to.floats) as<float4>(job.to.floats + at) = v;
        if (!job.few)
            as<uint2>(job.to.halves + at) =
                make_uint2(two_halves(v.x * inverse, v.y * inverse), two_halves(v.z * inverse, v.w * inverse));
    }
}
} // namespace

void gpu_prepare(gpu_queue *queue, const gpu_preparation *job) {
    launch(queue, prepare, dim3(job->rows), min64(round_up(job->cols / 4, WARP), job->few ? 1024 : 256), 0, *job);
}
