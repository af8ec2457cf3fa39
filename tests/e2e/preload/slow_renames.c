/* Preloaded into kmoed, this makes each record of --cache-dir take $RENAME_MILLISECONDS to get its name. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */
int renameat(int from_folder, const char *from, int to_folder, const char *to) {
    const char *text = getenv("RENAME_MILLISECONDS");
    long milliseconds = text ? strtol(text, NULL, 10) : 0;
    nanosleep(&(struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000}, NULL);
    return (int)syscall(SYS_renameat2, from_folder, from, to_folder, to, 0);
}
