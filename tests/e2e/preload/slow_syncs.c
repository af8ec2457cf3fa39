/* Preloaded into kmoed, this holds every fsync as a busy disk would, while the file $HOLD_SYNCS_IF exists. With
 * $SHORT_WAITS, the wait between saves of the expert counts is 20 ms at most. */
#include <dlfcn.h>
#include <semaphore.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */

int fsync(int descriptor) {
    (void)descriptor;
    const char *path = getenv("HOLD_SYNCS_IF");
    while (path && access(path, F_OK) == 0) usleep(10000);
    return 0;
}

int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *deadline) {
    __typeof__(sem_clockwait) *real;
    *(void **)&real = dlsym(RTLD_NEXT, "sem_clockwait");
    struct timespec soon;
    clock_gettime(clock, &soon);
    soon.tv_nsec = soon.tv_nsec < 950000000 ? soon.tv_nsec + 20000000 : soon.tv_nsec;
    return real(semaphore, clock, getenv("SHORT_WAITS") ? &soon : deadline);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
