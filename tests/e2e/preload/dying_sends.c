/* Preloaded into kmoed, this ends it in the middle of a request. A test writes "COUNT SIGNAL" to the file $KMOE_FATE,
 * and the daemon gets that signal once the engine has sent so many more replies. If it lives on, it is slow. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <zmq.h>

enum { PAUSE_MICROSECONDS = 25000 };

static long replies_left = -1, signal_number;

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

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): ZeroMQ's end in underscores */
int zmq_msg_send(zmq_msg_t *message, void *socket, int flags) {
    __typeof__(zmq_msg_send) *real;
    *(void **)&real = dlsym(RTLD_NEXT, "zmq_msg_send");
    if (gettid() != getpid()) return real(message, socket, flags);
    if (replies_left < 0) take_fate(getenv("KMOE_FATE"));
    if (replies_left > 0)
        replies_left--;
    else if (!replies_left) {
        usleep(PAUSE_MICROSECONDS); /* in which ZeroMQ's thread sends the earlier ones */
        kill(getpid(), (int)signal_number);
        signal_number = 0;
    }
    return real(message, socket, flags);
}
