/* Packs rows into 16 bits on their way to pinned host memory, and unpacks them on their way back. A block takes a row,
 * and a thread 8 values at a time. */
#include "kernels/cuda/half_rows.h"

#include "kernels/cuda/contracts.h"
#include "kernels/cuda/launch.cuh"

namespace {
constexpr int THREADS = 256, AT_ONCE = 4;

DEVICE_FUNCTION uint32_t magnitude(float value) {
    return __float_as_uint(value) & 0x7FFFFFFF;
}

DEVICE_FUNCTION float4 four_values(uint32_t low, uint32_t high) {
    return make_float4(half_value(low), half_value(low >> 16), half_value(high), half_value(high >> 16));
}

__global__ void __launch_bounds__(THREADS) export_half_rows(half_rows shape, const float *from, float *pinned) {
    __shared__ uint32_t of_warps[WARP];
    const float *row = from + blockIdx.x * shape.stride;
    float *packed = pinned + blockIdx.x * half_rows_stride(shape);
    const auto *fours = &as<const float4>(row);
    int eights = static_cast<int>(shape.width / 8);
    await_earlier_kernels();

    uint32_t largest = 0;
    in_batches<AT_ONCE>(
        thread_index(), 2 * eights, block_threads(), [&](int i) { return fours[i]; },
        [&](int, float4 v) {
            largest = max(max(largest, max(magnitude(v.x), magnitude(v.y))), max(magnitude(v.z), magnitude(v.w)));
        });
    float factor = __uint_as_float(half_rows_factor_bits(over_block(largest, of_warps, 0U, Maximum())));

    float inverse = 1 / factor;
    for (int64_t i = thread_index(); i < eights; i += block_threads()) {
        float4 a = fours[2 * i] * inverse, b = fours[2 * i + 1] * inverse;
        as<uint4>(packed + 4 * i) =
            make_uint4(two_halves(a.x, a.y), two_halves(a.z, a.w), two_halves(b.x, b.y), two_halves(b.z, b.w));
    }
    for (int64_t i = shape.width + thread_index(); i <= shape.stride; i += block_threads())
        packed[i - shape.width / 2] = i < shape.stride ? row[i] : factor;
}

/* No cache may answer for memory that the host writes. */
__global__ void __launch_bounds__(THREADS) import_half_rows(half_rows shape, const float *pinned, float *to, bool add) {
    const float *packed = pinned + blockIdx.x * half_rows_stride(shape);
    float *row = to + blockIdx.x * shape.stride;
    await_earlier_kernels();

    float factor = __ldcv(packed + half_rows_factor_at(shape));
    in_batches<AT_ONCE>(
        thread_index(), static_cast<int>(shape.width / 8), block_threads(),
        [&](int i) { return __ldcv(&as<const uint4>(packed) + i); },
        [&](int i, uint4 halves) {
            float4 *out = &as<float4>(row + int64_t{8} * i);
            float4 a = four_values(halves.x, halves.y) * factor, b = four_values(halves.z, halves.w) * factor;
            out[0] = add ? out[0] + a : a;
            out[1] = add ? out[1] + b : b;
        });
    for (int64_t i = shape.width + thread_index(); i < shape.stride; i += block_threads())
        row[i] = __ldcv(packed + i - shape.width / 2);
}

[[maybe_unused]] const char *violation(const half_rows &shape, const float *from, const float *to, bool add) {
    if (shape.rows <= 0 || !gpu_is_width(shape.width)) return "rows of whole groups of 8 values";
    if (shape.stride % 4 || shape.stride < shape.width) return "aligned rows that do not overlap";
    if (add && shape.stride > shape.width) return "nothing but values to add";
    return gpu_transfer_violation(from, to, shape.width);
}

int64_t threads_for(const half_rows &shape) {
    return min64(round_up(shape.width / 8, WARP), THREADS);
}
} // namespace

void gpu_export_half_rows(gpu_queue *queue, const half_rows *shape, const float *from, float *pinned) {
    GPU_ENFORCE(violation(*shape, from, pinned, false));
    launch(queue, export_half_rows, dim3(shape->rows), threads_for(*shape), 0, *shape, from, pinned);
}

void gpu_import_half_rows(gpu_queue *queue, const half_rows *shape, const float *pinned, float *to, bool add) {
    GPU_ENFORCE(violation(*shape, pinned, to, add));
    launch(queue, import_half_rows, dim3(shape->rows), threads_for(*shape), 0, *shape, pinned, to, add);
}
