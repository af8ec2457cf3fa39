/* Preloaded, this sets the time of day back by an hour each time that it is read. A wait until such a time is at first
 * a year too long, as when the clock is set back during the wait. */
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's start with underscores */
int clock_gettime(clockid_t clock, struct timespec *now) {
    static atomic_long readings;
    int result = (int)syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE) now->tv_sec += 3600 * (365L * 24 - readings++);
    return result;
}

time_t time(time_t *out) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return out ? *out = now.tv_sec : now.tv_sec;
}

int gettimeofday(struct timeval *restrict now, void *restrict zone) {
    (void)zone;
    *now = (struct timeval){.tv_sec = time(NULL)};
    return 0;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
