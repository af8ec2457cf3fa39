/* What nvcc gives every .cu file: the keywords, the device's functions, and launches. */
#pragma once

#include "cuda_runtime_api.h"

#ifdef __cplusplus
#include "device_functions.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
/* The one storage class that is static in a function and may also follow `extern`. One thread runs all kernels. */
#define __shared__ thread_local

#define CUDA_ARCH_AT_MIN(architecture) (emulator::running_architecture >= (architecture))

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization = 6 };

struct cudaLaunchAttribute {
    cudaLaunchAttributeID id;
    union {
        int programmaticStreamSerializationAllowed;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim;
    dim3 blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

namespace emulator {
/* Each thread of the grid calls `enter` on a copy of the `bytes` at `closure`. */
cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, void (*enter)(const void *),
                   const void *closure, size_t bytes);

template <typename... Parameters>
cudaError_t bind_and_launch(const cudaLaunchConfig_t &config, void (*kernel)(Parameters...), Parameters... arguments) {
    auto call = [=] { kernel(arguments...); };
    using Call = decltype(call);
    static_assert(sizeof call <= 4096 + sizeof kernel, "a kernel takes at most 4 KB of arguments");
    auto enter = [](const void *closure) { (*static_cast<const Call *>(closure))(); };
    return launch(config, reinterpret_cast<const void *>(kernel), enter, &call, sizeof call);
}
} // namespace emulator

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments &&...arguments) {
    return
        [&](Parameters... converted) { return emulator::bind_and_launch(*config, kernel, converted...); }(arguments...);
}

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, Kernel *kernel) {
    return cudaFuncGetAttributes(attributes, reinterpret_cast<const void *>(kernel));
}

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel *kernel, cudaFuncAttribute attribute, int value) {
    return cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel), attribute, value);
}

template <typename T>
cudaError_t cudaMalloc(T **pointer, size_t bytes) {
    return cudaMalloc(reinterpret_cast<void **>(pointer), bytes);
}

template <typename T>
cudaError_t cudaHostAlloc(T **pointer, size_t bytes, unsigned flags) {
    return cudaHostAlloc(reinterpret_cast<void **>(pointer), bytes, flags);
}
#endif
