/* Preloaded into kmoed, this ends it at an exact point of a request. A test writes "COUNT SIGNAL" to the file
 * $KMOE_FATE, and the daemon gets that signal, which may be 0, once the engine has sent so many more replies. The
 * engine then stands still until a request has been told of a shutdown, so no reply outruns the signal. */
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#define SHUTDOWN "shutting down"
enum { FLUSH_MICROSECONDS = 10000, POLL_MICROSECONDS = 1000, GRACE_SECONDS = 60 };

static long replies_left = -1, signal_number;
static atomic_bool told;

static void take_fate(const char *path) {
    char line[32], *rest;
    FILE *file = path ? fopen(path, "re") : NULL;
    if (!file) return;
    if (fgets(line, sizeof line, file)) {
        replies_left = strtol(line, &rest, 10);
        signal_number = strtol(rest, NULL, 10);
    }
    fclose(file);
    unlink(path);
}

static void meet_fate(void) {
    usleep(FLUSH_MICROSECONDS); /* ZeroMQ's thread likely sends the earlier replies; no test depends on that */
    kill(getpid(), (int)signal_number);
    while (!told) usleep(POLL_MICROSECONDS);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): ZeroMQ's end in underscores */

/* The engine, on the main thread, packs a reply before it takes the server's lock. */
int zmq_msg_init_size(zmq_msg_t *message, size_t size) {
    __typeof__(zmq_msg_init_size) *real;
    *(void **)&real = dlsym(RTLD_NEXT, "zmq_msg_init_size");
    if (gettid() != getpid() || told) return real(message, size);
    if (replies_left < 0) take_fate(getenv("KMOE_FATE"));
    if (replies_left >= 0 && !replies_left--) meet_fate();
    return real(message, size);
}

int zmq_msg_send(zmq_msg_t *message, void *socket, int flags) {
    __typeof__(zmq_msg_send) *real;
    *(void **)&real = dlsym(RTLD_NEXT, "zmq_msg_send");
    if (memmem(zmq_msg_data(message), zmq_msg_size(message), SHUTDOWN, strlen(SHUTDOWN))) told = true;
    return real(message, socket, flags);
}

/* On a loaded machine, kmoed's one second of grace could turn an orderly shutdown into a crash. */
unsigned alarm(unsigned seconds) {
    __typeof__(alarm) *real;
    *(void **)&real = dlsym(RTLD_NEXT, "alarm");
    return real(seconds ? seconds + GRACE_SECONDS : 0);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
