/* Loads the CUDA module from lib/kmoe beside the program's folder. */
#include "daemon/backend/gpu.h"

#include <dlfcn.h>
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct gpu_module *loaded;

const struct gpu_module *gpu_module(void) {
    return loaded;
}

static bool load(struct error *reason) {
    char program[PATH_MAX], path[PATH_MAX + 32];
    if (!realpath("/proc/self/exe", program)) return fail(reason, "cannot find this program: %s", strerror(errno));
    snprintf(path, sizeof path, "%s/lib/kmoe/kmoe-cuda.so", dirname(dirname(program)));
    if (access(path, F_OK) != 0)
        return fail(reason,
                    "this build has no CUDA module (%s); install the package kmoe-cuda, or the CUDA toolkit and run "
                    "make again",
                    path);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const struct gpu_module *module = library ? dlsym(library, "kmoe_cuda_module") : NULL;
    if (!module) return fail(reason, "cannot load the CUDA module: %s", dlerror());
    if (module->version != GPU_MODULE_VERSION)
        return fail(reason, "%s is from another version of kmoe; install both again", path);
    loaded = module;
    return true;
}

int gpu_discover(struct gpu_info gpus[MAX_GPUS], int most, struct error *reason) {
    return loaded || load(reason) ? loaded->discover(gpus, most, reason) : 0;
}
