/* NVIDIA's GPUs as /sys, /proc and /dev show them, for kmoed and for kmoe doctor. `root` goes before those. */
#pragma once

#include <stdbool.h>

/* On the PCI bus, without those that are set aside for virtual machines. */
int nvidia_gpu_count(const char *root);

/* Under WSL, the driver is Windows', and neither /proc nor the PCI bus shows it. */
bool nvidia_is_under_wsl(const char *root);

struct nvidia_obstacle {
    const char *cause; /* NULL if the files show none */
    const char *cure;  /* a command */
};

/* What keeps this process from a GPU that the machine has: the kernel's driver, or its device files. */
struct nvidia_obstacle nvidia_find_obstacle(const char *root);
