/* Preloaded into kmoe-convert, this counts the calls that change the disk, and fails as the environment says.
 *
 *   FAULT=kill   SIGKILL halfway through call number FAULT_AT
 *   FAULT=cut    likewise, and what was written to the output and not synced turns to noise, as in a power cut
 *   FAULT=full   from that call on, writes fail with ENOSPC
 *   FAULT=holes  zeros are not written, so a large output of them takes no room
 *   FAULT_REBOOTED=1  the machine has another boot id
 *   FAULT_REPORT=FILE gets the calls, the bytes written and the peak memory in KiB
 */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */

enum { MAX_UNSYNCED = 1 << 16 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static long calls, written;
static int journal = -1, unsynced_count;
static struct {
    int descriptor;
    long offset, size;
} unsynced[MAX_UNSYNCED];

static bool fault_is(const char *kind) {
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, kind) == 0;
}

static bool is_due(void) {
    const char *at = getenv("FAULT_AT");
    return at && calls >= strtol(at, NULL, 10);
}

static void die_if_due(void) {
    if (!is_due() || fault_is("full")) return;
    for (int i = 0; fault_is("cut") && i < unsynced_count; i++) {
        char *noise = malloc(unsynced[i].size);
        if (noise)
            syscall(SYS_pwrite64, unsynced[i].descriptor, memset(noise, 0xA5, unsynced[i].size), unsynced[i].size,
                    unsynced[i].offset);
        free(noise);
    }
    kill(getpid(), SIGKILL);
}

static void begin(void) {
    pthread_mutex_lock(&lock);
    calls++;
}

static long end(long result) {
    int cause = errno;
    pthread_mutex_unlock(&lock);
    errno = cause;
    return result;
}

static long refuse(void) {
    errno = ENOSPC;
    return end(-1);
}

ssize_t pwrite(int descriptor, const void *data, size_t size, off_t offset) {
    const char *bytes = data;
    begin();
    if (is_due() && (descriptor != journal || fault_is("cut")))
        syscall(SYS_pwrite64, descriptor, data, descriptor == journal && offset == 0 ? 0 : size / 2, offset);
    die_if_due();
    if (is_due()) return refuse();
    written += (long)size;
    if (descriptor != journal && unsynced_count < MAX_UNSYNCED) {
        unsynced[unsynced_count].descriptor = descriptor;
        unsynced[unsynced_count].offset = offset;
        unsynced[unsynced_count++].size = (long)size;
    }
    size_t skipped =
        fault_is("holes") && descriptor != journal && !*bytes && !memcmp(bytes, bytes + 1, size - 1) ? size - 1 : 0;
    long result = syscall(SYS_pwrite64, descriptor, bytes + skipped, size - skipped, offset + skipped);
    return end(result < 0 ? result : result + (long)skipped);
}

/* Nothing need really reach the disk. */
int fdatasync(int descriptor) {
    begin();
    die_if_due();
    if (is_due()) return (int)refuse();
    if (descriptor != journal) unsynced_count = 0;
    return (int)end(0);
}

int fsync(int descriptor) {
    (void)descriptor;
    return 0;
}

int ftruncate(int descriptor, off_t size) {
    begin();
    die_if_due();
    return (int)end(syscall(SYS_ftruncate, descriptor, size));
}

int rename(const char *from, const char *to) {
    begin();
    die_if_due();
    return (int)(is_due() ? refuse() : end(syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0)));
}

int unlink(const char *path) {
    begin();
    die_if_due();
    return (int)end(syscall(SYS_unlinkat, AT_FDCWD, path, 0));
}

int mkdir(const char *path, mode_t mode) {
    begin();
    die_if_due();
    return (int)(is_due() ? refuse() : end(syscall(SYS_mkdirat, AT_FDCWD, path, mode)));
}

int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    if (getenv("FAULT_REBOOTED") && strstr(path, "/boot_id")) path = "/proc/sys/kernel/random/uuid";
    int descriptor = (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    if (descriptor >= 0 && strstr(path, ".journal")) journal = descriptor;
    return descriptor;
}

/* A conversion syncs when such a wait ends. So even a short one does that many times. */
int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline) {
    struct timespec soon;
    clock_gettime(CLOCK_MONOTONIC, &soon);
    soon.tv_nsec = soon.tv_nsec < 999000000 ? soon.tv_nsec + 500000 : soon.tv_nsec;
    return pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, fault_is("cut") ? &soon : deadline);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

__attribute__((destructor)) static void report(void) {
    const char *path = getenv("FAULT_REPORT");
    FILE *out = path ? fopen(path, "w") : NULL, *status = out ? fopen("/proc/self/status", "r") : NULL;
    for (char line[256]; status && fgets(line, sizeof line, status);)
        if (strncmp(line, "VmHWM:", 6) == 0) fprintf(out, "%ld %ld %ld\n", calls, written, strtol(line + 6, NULL, 10));
    if (status) fclose(status);
    if (out) fclose(out);
}
