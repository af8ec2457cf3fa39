/* Preloaded into kmoed, this makes every pread fail as a bad disk would, while the file $FAIL_READS_IF exists. */
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */
ssize_t pread(int descriptor, void *bytes, size_t size, off_t offset) {
    const char *path = getenv("FAIL_READS_IF");
    if (!path || access(path, F_OK) != 0) return syscall(SYS_pread64, descriptor, bytes, size, offset);
    errno = EIO;
    return -1;
}
