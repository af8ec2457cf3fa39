/* Preloaded, this gives each .safetensors file the times and the inode that it would have in a reproducible image. */
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */
int fstat(int descriptor, struct stat *status) {
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (syscall(SYS_fstat, descriptor, status) != 0) return -1;
    if (readlink(link, path, sizeof path - 1) < 0 || fnmatch("*.safetensors", path, 0) != 0) return 0;
    status->st_mtim = status->st_ctim = (struct timespec){.tv_sec = 1};
    status->st_ino = 2;
    return 0;
}
