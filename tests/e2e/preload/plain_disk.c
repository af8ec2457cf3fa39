/* Preloaded into kmoe, this takes from all under $PLAIN_DISK what exFAT, CIFS or a FUSE driver may lack: links of both
 * kinds, modes, locks, fsync, and the renaming of an open file. $PLAIN_DISK_LIMIT is the size of the largest file. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */

enum { MAX_DESCRIPTOR = 64 };

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static bool is_on_disk(const char *path) {
    const char *top = getenv("PLAIN_DISK");
    return top && !strncmp(path, top, strlen(top));
}

/* "" if it is not open. */
static const char *path_of(int descriptor, char path[PATH_MAX]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = '\0';
    return path;
}

static bool is_open_on_disk(int descriptor) {
    return is_on_disk(path_of(descriptor, (char[PATH_MAX]){0}));
}

static int refuse(int cause) {
    errno = cause;
    return -1;
}

int symlink(const char *target, const char *path) {
    return is_on_disk(path) ? refuse(EPERM) : REAL(symlink)(target, path);
}

int link(const char *target, const char *path) {
    return is_on_disk(path) ? refuse(EPERM) : REAL(link)(target, path);
}

int fchmod(int descriptor, mode_t mode) {
    return is_open_on_disk(descriptor) ? refuse(EPERM) : REAL(fchmod)(descriptor, mode);
}

int flock(int descriptor, int operation) {
    return is_open_on_disk(descriptor) ? refuse(ENOLCK) : REAL(flock)(descriptor, operation);
}

int fsync(int descriptor) {
    return is_open_on_disk(descriptor) ? refuse(EINVAL) : REAL(fsync)(descriptor);
}

int rename(const char *from, const char *to) {
    for (int descriptor = 0; is_on_disk(from) && descriptor < MAX_DESCRIPTOR; descriptor++)
        if (!strcmp(from, path_of(descriptor, (char[PATH_MAX]){0}))) return refuse(EACCES);
    return REAL(rename)(from, to);
}

off_t lseek(int descriptor, off_t offset, int whence) {
    const char *limit = getenv("PLAIN_DISK_LIMIT");
    if (limit && offset > strtoll(limit, NULL, 10) && is_open_on_disk(descriptor)) return refuse(EINVAL);
    return REAL(lseek)(descriptor, offset, whence);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
