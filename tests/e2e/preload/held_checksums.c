/* Preloaded into kmoed, this keeps the checksums of experts on disk from being taken while the file $HOLD_IF exists. */
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */
ssize_t pread(int descriptor, void *bytes, size_t size, off_t offset) {
    const char *path = getenv("HOLD_IF");
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    while (path && strcmp(thread, "kmoe-verify") == 0 && access(path, F_OK) == 0) usleep(10000);
    return syscall(SYS_pread64, descriptor, bytes, size, offset);
}
