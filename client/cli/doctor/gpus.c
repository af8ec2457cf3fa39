/* kmoe doctor on NVIDIA's GPUs: the driver, and the CUDA module that kmoed loads. */
#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/doctor/findings.h"
#include "proto/support/nvidia.h"

#define DRIVER "proc/driver/nvidia"
/* The first drivers that serve CUDA 12 and CUDA 13. */
enum { DRIVER_FOR_12 = 525, DRIVER_FOR_13 = 580 };

/* The names that match, each past the root and its slash at `*skip`. */
static glob_t find_all(const struct doctor *doctor, const char *pattern, size_t *skip) {
    glob_t found = {0};
    glob(path_of("%s/%s", doctor->root, pattern).text, 0, NULL, &found);
    *skip = strlen(doctor->root) + 1;
    return found;
}

static void name_gpus(struct doctor *doctor) {
    size_t skip;
    glob_t gpus = find_all(doctor, DRIVER "/gpus/*/information", &skip);
    for (size_t i = 0; i < gpus.gl_pathc; i++)
        finding(doctor, VERDICT_OK, "GPU", "%s", read_line(doctor, gpus.gl_pathv[i] + skip, "Model").text);
    globfree(&gpus);
}

/* The line's first word of the form 550.54.14. */
static void check_version(struct doctor *doctor, char *line) {
    const char *version = "";
    for (char *word; !*version && (word = strsep(&line, " "));)
        if (strchr(word, '.') && !word[strspn(word, "0123456789.")]) version = word;
    long branch = strtol(version, NULL, 10);
    if (branch >= DRIVER_FOR_12) {
        finding(doctor, VERDICT_OK, "driver", "NVIDIA %s, for a module built with CUDA %s", version,
                branch >= DRIVER_FOR_13 ? "12 or 13" : "12, but not 13");
        return;
    }
    finding(doctor, VERDICT_CHANGE, "driver",
            "NVIDIA %s is too old for CUDA 12, which needs %d; the CPU does all the work", version, DRIVER_FOR_12);
    remedy("sudo apt install nvidia-driver");
}

/* As CUDA starts, it makes its device files and checks its library against the kernel's module. */
static void check_cuda_starts(struct doctor *doctor) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    int (*start)(unsigned) = library ? (int (*)(unsigned))dlsym(library, "cuInit") : NULL;
    int (*explain)(int, const char **) =
        library ? (int (*)(int, const char **))dlsym(library, "cuGetErrorString") : NULL;
    int result = start && explain ? start(0) : -1;
    if (result < 0) {
        finding(doctor, VERDICT_CHANGE, "driver",
                "its library, libcuda.so.1, is missing, so the CPU does all the work. A container gets it with "
                "\"docker run --gpus all\"; otherwise");
        remedy("sudo apt install libcuda1");
    } else if (result) {
        const char *cause = NULL;
        explain(result, &cause);
        finding(
            doctor, VERDICT_CHANGE, "driver",
            "CUDA does not start (%s), so the CPU does all the work. %s; this says more", cause ? cause : "no cause",
            getenv("CUDA_VISIBLE_DEVICES") ? "Check CUDA_VISIBLE_DEVICES" : "After an update of the driver, reboot");
        remedy("nvidia-smi");
    }
    if (library) dlclose(library);
}

static void check_module(struct doctor *doctor, bool has_gpus) {
    struct path path = path_of("%s/lib/kmoe/kmoe-cuda.so", path_folder(program_folder().text).text);
    if (access(path.text, F_OK)) {
        if (!has_gpus) return;
        finding(doctor, VERDICT_CHANGE, "CUDA module",
                "%s is missing, so the CPU does all the work. Install the package kmoe-cuda, or with the CUDA toolkit",
                path.text);
        remedy("make cuda && sudo make install");
        return;
    }
    void *library = dlopen(path.text, RTLD_NOW | RTLD_LOCAL);
    if (library && dlsym(library, "kmoe_cuda_module")) {
        finding(doctor, VERDICT_OK, "CUDA module", "%s loads", path.text);
    } else {
        finding(doctor, has_gpus ? VERDICT_FAULT : VERDICT_NOTE, "CUDA module",
                "it does not load: %s. Install it again, from the same release as kmoed", dlerror());
        remedy("make cuda && sudo make install");
    }
    if (library) dlclose(library);
}

static void report_obstacle(struct doctor *doctor, int gpus) {
    struct nvidia_obstacle obstacle = nvidia_find_obstacle(doctor->root);
    if (!obstacle.cause) return;
    finding(doctor, VERDICT_CHANGE, "GPU", "%d NVIDIA GPU%s, but %s, so the CPU does all the work. On Debian", gpus,
            gpus == 1 ? "" : "s", obstacle.cause);
    remedy("%s", obstacle.cure);
}

void check_gpus(struct doctor *doctor) {
    struct file_line version = read_line(doctor, DRIVER "/version", "NVRM version");
    bool windows = nvidia_is_under_wsl(doctor->root);
    int gpus = nvidia_gpu_count(doctor->root);
    if (*version.text) {
        name_gpus(doctor);
        check_version(doctor, version.text);
    } else if (windows) {
        finding(doctor, VERDICT_OK, "driver", "NVIDIA's, through WSL");
    } else if (!gpus) {
        finding(doctor, VERDICT_OK, "GPU", "no NVIDIA GPU; the CPU runs the model");
    }
    if (doctor->live && (*version.text || windows)) check_cuda_starts(doctor);
    if (gpus) report_obstacle(doctor, gpus);
    check_module(doctor, *version.text || windows || gpus);
}
