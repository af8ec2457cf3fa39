/* Scenarios inside kernels: barriers, bounds and shared memory. */
#include "tests/emulator/selftest/selftest.h"

#include <cuda_pipeline_primitives.h>

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace {

constexpr int THREADS = 128;
constexpr size_t KB = 1024;

/* Twice, each thread takes its mirror image's value. The barrier numbered `skipped` is left out. */
__global__ void mirror_twice(int *values, int skipped) {
    __shared__ int staged[THREADS];
    int value = threadIdx.x;
    for (int pass = 0; pass < 2; pass++) {
        staged[threadIdx.x] = value;
        if (skipped != 1) __syncthreads();
        value = staged[THREADS - 1 - threadIdx.x];
        if (skipped != 2) __syncthreads();
    }
    values[threadIdx.x] = value - static_cast<int>(threadIdx.x);
}

template <int BARRIER>
void block_barrier(bool mistaken) {
    int *values = device_zeros(THREADS);
    launch({1, THREADS}, mirror_twice, values, mistaken ? BARRIER : 0);
    expect_all(values, THREADS, 0);
}

__global__ void swap_neighbours(int *values, bool mistaken) {
    __shared__ int staged[THREADS];
    staged[threadIdx.x] = 7;
    if (!mistaken) __syncwarp();
    values[threadIdx.x] = staged[threadIdx.x ^ 1];
}

__global__ void diverge(int *values, bool mistaken) {
    if (mistaken && threadIdx.x % 2) __syncthreads();
    __syncthreads();
    values[threadIdx.x] = 7;
}

__global__ void shuffle_in_branch(int *values, bool mistaken) {
    if (!mistaken || threadIdx.x % 2) values[threadIdx.x] = __shfl_xor_sync(~0U, 7, 2);
    __syncthreads();
}

__global__ void add_to_shared(int *values, bool mistaken) {
    __shared__ int sums[THREADS];
    if (!mistaken) sums[threadIdx.x] = 0;
    values[threadIdx.x] = sums[threadIdx.x] += 7;
}

__global__ void write_global(int *values, bool mistaken) {
    values[threadIdx.x + mistaken] = 7;
}

__global__ void write_static(int *values, bool mistaken) {
    __shared__ int staged[THREADS];
    staged[threadIdx.x + mistaken] = 7;
    __syncthreads();
    values[threadIdx.x] = staged[threadIdx.x];
}

__global__ void write_vectors(int *values, bool mistaken) {
    if (threadIdx.x % 4 == 0) *reinterpret_cast<int4 *>(values + threadIdx.x + mistaken) = make_int4(7, 7, 7, 7);
}

template <void (*KERNEL)(int *, bool)>
void sevens(bool mistaken) {
    int *values = device_zeros(THREADS);
    launch({1, THREADS}, KERNEL, values, mistaken);
    expect_all(values, THREADS, 7);
}

/* Uses 1 KB of static shared memory, and the last bytes of `bytes` of dynamic. */
__global__ void use_shared(int *values, size_t bytes) {
    __shared__ int fixed[KB / sizeof(int)];
    fixed[threadIdx.x] = 3;
    dynamic_shared[bytes - 1 - threadIdx.x] = 4;
    __syncthreads();
    values[threadIdx.x] = fixed[threadIdx.x ^ 1] + dynamic_shared[bytes - THREADS + threadIdx.x];
}

void run_with_shared(size_t raised_to, size_t asked, size_t used) {
    int *values = device_zeros(THREADS);
    if (raised_to) must(cudaFuncSetAttribute(use_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, raised_to));
    launch({2, THREADS, nullptr, asked}, use_shared, values, used);
    expect_all(values, THREADS, 7);
}

__global__ void follow(int *values, bool mistaken) {
    int early = values[threadIdx.x];
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
#endif
    values[threadIdx.x] = 1 + (mistaken ? early : values[threadIdx.x]);
}

void dependent_launch(bool mistaken) {
    int *values = device_zeros(THREADS);
    cudaStream_t stream = new_stream();
    replay(stream, [&] {
        launch({1, THREADS, stream}, write_global, values, false);
        launch({1, THREADS, stream, 0, true}, follow, values, mistaken);
    });
    expect_all(values, THREADS, 8);
}

__global__ void copy_and_add(int *values, bool mistaken) {
    __shared__ int staged[THREADS];
    __pipeline_memcpy_async(&staged[threadIdx.x], &values[threadIdx.x], sizeof(int));
    __pipeline_commit();
    int early = staged[threadIdx.x];
    __pipeline_wait_prior(0);
    values[threadIdx.x] = 7 + (mistaken ? early : staged[threadIdx.x]);
}

} // namespace

Scenarios device_scenarios() {
    return {
        {"barrier_before_reading", block_barrier<1>},
        {"barrier_before_writing_again", block_barrier<2>},
        {"warp_barrier", sevens<swap_neighbours>},
        {"divergent_barrier", sevens<diverge>},
        {"divergent_shuffle", sevens<shuffle_in_branch>},
        {"unset_shared", sevens<add_to_shared>},
        {"global_bounds", sevens<write_global>},
        {"static_bounds", sevens<write_static>},
        {"vector_alignment", sevens<write_vectors>},
        {"dynamic_bounds", [](bool mistaken) { run_with_shared(0, KB, KB + mistaken); }},
        {"shared_opt_in", [](bool mistaken) { run_with_shared(mistaken ? 0 : 80 * KB, 80 * KB, 80 * KB); }},
        {"shared_sum", [](bool mistaken) { run_with_shared(0, 47 * KB + mistaken, KB); }},
        {"dependent_launch", dependent_launch},
        {"asynchronous_copy", sevens<copy_and_add>},
    };
}
