/* Loads the CUDA module. */
#include "daemon/backend/gpu.h"

#include "daemon/backend/module.h"
#include "daemon/interfaces.h"

static const struct gpu_module *loaded;

const struct gpu_module *gpu_module(void) {
    return loaded;
}

int gpu_discover(struct gpu_info gpus[MAX_GPUS], int max_gpus, struct error *reason) {
    static const struct module cuda = {
        "CUDA",        "kmoe-cuda.so", "kmoe_cuda_module",
        GPU_INTERFACE, false,          "install the package kmoe-cuda, or the CUDA toolkit and run make again"};
    if (!loaded) loaded = module_load(&cuda, reason);
    return loaded ? loaded->discover(gpus, max_gpus, reason) : 0;
}
