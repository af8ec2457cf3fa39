/* What every kernel uses: its launch, its wait for the kernel ahead, and sums over warps and blocks. */
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/arithmetic.h"
#include "kernels/cuda/kernels.h"
#include "kernels/formats/trailer.h"

#ifndef CUDA_ARCH_AT_MIN
#ifdef __CUDA_ARCH__
#define CUDA_ARCH_AT_MIN(architecture) (__CUDA_ARCH__ >= (architecture))
#else
#define CUDA_ARCH_AT_MIN(architecture) false
#endif
#endif

#define DEVICE_FUNCTION __device__ __forceinline__

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = ~0U;

/* Raise the limits on shared memory of the kernels that need it. */
void open_gemm(gpu_queue *queue);
void open_attend(gpu_queue *queue);
void open_indexer(gpu_queue *queue);
void open_gated_delta_net(gpu_queue *queue);

template <typename... Parameters, typename... Arguments>
void launch(gpu_queue *queue, void (*kernel)(Parameters...), dim3 grid, int64_t threads, int64_t shared_bytes,
            Arguments... arguments) {
    if (queue->error != cudaSuccess) return;
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = queue->stream;
    config.attrs = &overlap;
    config.numAttrs = queue->overlaps ? 1 : 0;
    gpu_note(queue, cudaLaunchKernelEx(&config, kernel, arguments...));
}

/* Lets the next kernel start, and run up to its own await_earlier_kernels. The brief kernels that feed a matmul call
 * this before they wait, so that its weights arrive in time. In all kernels it would crowd the GPU with waiting
 * blocks. */
DEVICE_FUNCTION void admit_next_kernel() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    if (CUDA_ARCH_AT_MIN(900)) cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/* Every thread calls this once, before it writes to global memory or returns. Up to here it may read resident weights,
 * and what is `settled`. A small kernel's time is that of its longest chain of loads and instructions, so it does all
 * that it can first. */
DEVICE_FUNCTION void await_earlier_kernels() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    if (CUDA_ARCH_AT_MIN(900)) cudaGridDependencySynchronize();
#endif
    admit_next_kernel();
}

/* A load that is safe before await_earlier_kernels(), under programmatic dependent launch. The value, such as the step,
 * must have been written before the last matmul ahead of this kernel: a matmul lets no later kernel start until
 * everything before it has finished. */
template <typename T>
DEVICE_FUNCTION T settled(const T *address) {
    return __ldcg(address);
}

/* Starts a line of 128 bytes towards the L2 cache. Before compute capability 9.0 that may be too small to keep it. */
DEVICE_FUNCTION void prefetch([[maybe_unused]] const void *address) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

/* Calls use(i, load(i)) for i from `first` to `end`, with AT_ONCE loads on their way. The compiler's own unrolling
 * leaves a short loop to its remainder, where each load waits for the last. */
template <int AT_ONCE, typename Load, typename Use>
DEVICE_FUNCTION void in_batches(int first, int end, int stride, Load load, Use use) {
#pragma unroll 1
    for (; first < end; first += AT_ONCE * stride) {
        decltype(load(0)) loaded[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * stride < end) loaded[i] = load(first + i * stride);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * stride >= end) break;
            use(first + i * stride, loaded[i]);
        }
    }
}

DEVICE_FUNCTION int thread_index() {
    return static_cast<int>(threadIdx.x);
}

DEVICE_FUNCTION int block_threads() {
    return static_cast<int>(blockDim.x);
}

struct Sum {
    template <typename T>
    DEVICE_FUNCTION T operator()(T a, T b) const {
        return a + b;
    }
};

struct Maximum {
    template <typename T>
    DEVICE_FUNCTION T operator()(T a, T b) const {
        return max(a, b);
    }
};

/* Over each `lanes` consecutive lanes, a power of two. The whole warp calls it. */
template <typename T, typename Operation>
DEVICE_FUNCTION T over_lanes(T value, int lanes, Operation operation) {
    for (int distance = lanes / 2; distance; distance /= 2)
        value = operation(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* `of_warps` is shared memory that no other call uses. */
template <typename T, typename Operation>
DEVICE_FUNCTION T over_block(T value, T (&of_warps)[WARP], T neutral, Operation operation) {
    int lane = thread_index() % WARP;
    value = over_lanes(value, WARP, operation);
    if (lane == 0) of_warps[thread_index() / WARP] = value;
    __syncthreads();
    return over_lanes(lane < block_threads() / WARP ? of_warps[lane] : neutral, WARP, operation);
}

template <typename Vector, typename T>
DEVICE_FUNCTION Vector &as(T *address) {
    return *reinterpret_cast<Vector *>(address);
}

DEVICE_FUNCTION float4 operator*(float4 a, float b) {
    return make_float4(a.x * b, a.y * b, a.z * b, a.w * b);
}

DEVICE_FUNCTION float4 operator*(float4 a, float4 b) {
    return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w);
}

DEVICE_FUNCTION float4 operator+(float4 a, float4 b) {
    return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

/* NaN stays NaN. */
DEVICE_FUNCTION float within_half(float value) {
    constexpr float LARGEST = 65504.0F;
    return value > LARGEST ? LARGEST : value < -LARGEST ? -LARGEST : value;
}

DEVICE_FUNCTION uint32_t two_halves(float low, float high) {
    __half2 pair = __floats2half2_rn(low, high);
    return __half_as_ushort(pair.x) | static_cast<uint32_t>(__half_as_ushort(pair.y)) << 16;
}

DEVICE_FUNCTION float half_value(uint32_t bits) {
    return __half2float(__ushort_as_half(static_cast<unsigned short>(bits)));
}

/* An integer conversion would run at an eighth of this rate. */
DEVICE_FUNCTION float byte_value(uint32_t word, int byte) {
    return __uint_as_float(__byte_perm(word, 0x4B000000, 0x7440 + byte)) - 0x1p23F;
}

/* The global scale of the target's matrix that has these panels. */
DEVICE_FUNCTION float global_scale(const gpu_target &target, const void *panels) {
    return target.trailer ? as<const matrix_trailer>(static_cast<const uint8_t *>(panels) + target.trailer).scale : 1;
}

/* The pair's expert, or -1 if it is not in the round. */
DEVICE_FUNCTION int expert_of(const gpu_choices &choices, int token, int place) {
    int expert = settled(choices.chosen + token * choices.stride + place);
    return settled(&choices.experts[expert].round) == choices.round ? expert : -1;
}
