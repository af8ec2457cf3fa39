/* Preloaded into kmoed, this gives it the file $KMOE_MEMINFO for /proc/meminfo. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's start with underscores */
FILE *fopen(const char *path, const char *mode) {
    __typeof__(fopen) *real;
    *(void **)&real = dlsym(RTLD_NEXT, "fopen");
    const char *other = strcmp(path, "/proc/meminfo") ? NULL : getenv("KMOE_MEMINFO");
    return real(other ? other : path, mode);
}
