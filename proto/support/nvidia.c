/* Looks for NVIDIA's GPUs, their driver and its device files. */
#include "proto/support/nvidia.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/support/kernel_files.h"

enum { VENDOR = 0x10de, DISPLAY_CLASS = 3 }; /* that class has the 3D controllers too */

static bool can_access(const char *root, const char *name, int mode) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    return access(path, mode) == 0;
}

static long hexadecimal(const char *device, const char *name) {
    char line[32] = "";
    FILE *file = kernel_file_open(device, name);
    bool known = file && fgets(line, sizeof line, file);
    if (file) fclose(file);
    return known ? strtol(line, NULL, 16) : 0;
}

int nvidia_gpu_count(const char *root) {
    char path[PATH_MAX], name[PATH_MAX];
    snprintf(path, sizeof path, "%s/sys/bus/pci/devices", root);
    DIR *devices = opendir(path);
    int count = 0;
    for (const struct dirent *entry; devices && (entry = readdir(devices));) {
        snprintf(path, sizeof path, "%s/sys/bus/pci/devices/%s", root, entry->d_name);
        snprintf(name, sizeof name, "sys/bus/pci/drivers/vfio-pci/%s", entry->d_name);
        count += hexadecimal(path, "vendor") == VENDOR && hexadecimal(path, "class") >> 16 == DISPLAY_CLASS &&
                 !can_access(root, name, F_OK);
    }
    if (devices) closedir(devices);
    return count;
}

bool nvidia_is_under_wsl(const char *root) {
    return can_access(root, "usr/lib/wsl/lib/libcuda.so.1", F_OK);
}

struct nvidia_obstacle nvidia_find_obstacle(const char *root) {
    static const char *const install = "sudo apt install nvidia-driver && sudo reboot";
    if (nvidia_is_under_wsl(root)) return (struct nvidia_obstacle){0};
    if (can_access(root, "sys/module/nouveau", F_OK) && !can_access(root, "proc/driver/nvidia/version", F_OK))
        return (struct nvidia_obstacle){"the driver is nouveau, which has no CUDA", install};
    if (!can_access(root, "proc/driver/nvidia/version", F_OK))
        return (struct nvidia_obstacle){"no driver is loaded", install};
    bool contained = can_access(root, ".dockerenv", F_OK) || can_access(root, "run/.containerenv", F_OK);
    static const char *const files[] = {"dev/nvidiactl", "dev/nvidia-uvm"};
    for (size_t i = 0; i < sizeof files / sizeof *files; i++) {
        if (can_access(root, files[i], R_OK | W_OK)) continue;
        if (errno != ENOENT)
            return (struct nvidia_obstacle){"this user may not open /dev/nvidia*",
                                            "sudo usermod --append --groups \"$(stat -c %G /dev/nvidiactl)\" USER"};
        if (contained)
            return (struct nvidia_obstacle){"this container has no /dev/nvidia*", "docker run --gpus all ..."};
        return (struct nvidia_obstacle){"the driver's files in /dev are missing",
                                        "sudo nvidia-smi -L && sudo nvidia-modprobe -u -c 0"};
    }
    return (struct nvidia_obstacle){0};
}
