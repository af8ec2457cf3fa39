/* Finding the GPUs that can be used, and saying why if there are none. */
#include <stdio.h>
#include <string.h>

#include "daemon/backend/cuda/cuda.h"
#include "proto/support/log.h"

enum {
    /* A context is mostly its threads' stacks: about 250 MiB on an RTX 3090, 390 on a 4090 and 520 on an H100. */
    CONTEXT_BYTES_FOR_THREAD = 2048,
    CONTEXT_MARGIN = 192 << 20,
};

static int ordinals[MAX_GPUS];
static struct gpu_info infos[MAX_GPUS];

const struct gpu_info *cuda_info(int device) {
    return &infos[device - 1];
}

int cuda_ordinal(int device) {
    return ordinals[device - 1];
}

static bool count_gpus(int *count, struct error *reason) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    cudaError_t result = cudaGetDeviceCount(count);
    if (result == cudaSuccess && *count) return true;
    if (!driver || result == cudaErrorStubLibrary)
        return fail(reason, "no NVIDIA driver is installed, or its library libcuda.so.1 is missing");
    if (result == cudaErrorInsufficientDriver)
        return fail(reason,
                    "the NVIDIA driver serves CUDA %d.%d, and the module was built with %d.%d; update the driver, or "
                    "build kmoe with an older toolkit",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    if (result == cudaSuccess || result == cudaErrorNoDevice)
        return fail(reason, "the NVIDIA driver shows no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES");
    return fail(reason, "the NVIDIA driver does not start: %s; see nvidia-smi", cudaGetErrorString(result));
}

static bool examine(int ordinal, struct gpu_info *info, struct error *reason) {
    struct cudaDeviceProp cuda = {0};
    struct gpu_queue queue = {0};
    size_t free_bytes = 0, total_bytes = 0;
    int watchdog = 0;
    if (gpu_note(&queue, cudaGetDeviceProperties(&cuda, ordinal)) && gpu_note(&queue, cudaSetDevice(ordinal)) &&
        gpu_note(&queue, cudaDeviceGetAttribute(&watchdog, cudaDevAttrKernelExecTimeout, ordinal)) &&
        gpu_open_kernels(&queue, ordinal) && gpu_note(&queue, cudaMemGetInfo(&free_bytes, &total_bytes))) {
        *info = (struct gpu_info){.compute_capability = 10 * cuda.major + cuda.minor,
                                  .total_bytes = (int64_t)total_bytes,
                                  .free_bytes = (int64_t)free_bytes};
        snprintf(info->name, sizeof info->name, "%s", cuda.name);
        snprintf(info->slot, sizeof info->slot, "%04x:%02x:%02x.0", cuda.pciDomainID, cuda.pciBusID, cuda.pciDeviceID);
        cudaDriverGetVersion(&info->driver_version);
        int64_t threads = (int64_t)cuda.multiProcessorCount * cuda.maxThreadsPerMultiProcessor;
        info->watchdog = watchdog;
        info->shared =
            watchdog || info->total_bytes - info->free_bytes > threads * CONTEXT_BYTES_FOR_THREAD + CONTEXT_MARGIN;
        return true;
    }
    cudaGetLastError();
    if (queue.error != cudaErrorNoKernelImageForDevice && queue.error != cudaErrorInvalidDeviceFunction &&
        queue.error != cudaErrorUnsupportedPtxVersion)
        return fail(reason, "GPU %d (%s) cannot be opened: %s", ordinal, cuda.name, cudaGetErrorString(queue.error));
    if (cuda.major < 7)
        return fail(reason, "GPU %d (%s) has compute capability %d.%d, and kmoe needs 7.0", ordinal, cuda.name,
                    cuda.major, cuda.minor);
    return fail(reason,
                "the CUDA module has no code for GPU %d (%s); build it with \"make cuda CUDA_ARCHS=%d.%d\" and %s",
                ordinal, cuda.name, cuda.major, cuda.minor,
                10 * cuda.major + cuda.minor < 75 ? "CUDA 12, the last for this GPU" : "a toolkit that knows it");
}

int cuda_discover(struct gpu_info gpus[MAX_GPUS], int max_gpus, struct error *reason) {
    int count = 0, found = 0;
    if (!count_gpus(&count, reason)) return 0;
    bool passed_over = false;
    for (int ordinal = 0; ordinal < count && found < max_gpus; ordinal++) {
        if (examine(ordinal, &gpus[found], reason))
            ordinals[found++] = ordinal;
        else
            passed_over = true;
    }
    memcpy(infos, gpus, found * sizeof *gpus);
    if (found && passed_over) log_warning("not every GPU is used: %s", reason->message);
    return found;
}
