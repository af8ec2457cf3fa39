/* kmoed: its exit status, the signals that end it, and the pings that say it is alive. */
#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "daemon/instance.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"

enum { EXIT_USAGE = 2 };

/* After a signal, the time left to a step that cannot be cut short, such as a stuck read or write. */
enum { GRACE_SECONDS = 1 };

/* The thread that takes the signals, which all the others block. */
struct watcher {
    sigset_t signals;
    struct instance *instance;
    atomic_bool dismissed; /* the run has failed, and the signal is the main thread's own */
};

/* Without a watchdog, the thread never wakes. */
static void ping_until_signal(struct watcher *watcher) {
    double seconds = service_ping_interval();
    struct timespec interval = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    while (sigtimedwait(&watcher->signals, NULL, seconds > 0 ? &interval : NULL) < 0) {
        if (errno != EAGAIN) continue;
        if (instance_is_stalled(watcher->instance))
            log_warning("one layer has taken over %.3g s; systemd's watchdog gets no ping until it ends", seconds);
        else
            service_ping();
    }
}

/* The weights are a copy, the expert counts' file is replaced in one step, and a dead socket's file does no harm. */
static void leave_now(int number) {
    (void)number;
    _exit(EXIT_SUCCESS);
}

static void leave_within(double seconds) {
    signal(SIGALRM, leave_now);
    alarm((unsigned)ceil(seconds) + GRACE_SECONDS);
}

/* A second signal cuts it short. The notice to systemd is a write that can be stuck like any other. */
static void drain(struct watcher *watcher) {
    double seconds = watcher->instance->options->drain_seconds, deadline = clock_seconds() + seconds;
    leave_within(server_drain(watcher->instance->server) ? seconds : 0);
    service_stopping(seconds);
    while (server_drain(watcher->instance->server) && clock_seconds() < deadline)
        if (sigtimedwait(&watcher->signals, NULL, &(struct timespec){.tv_nsec = 10000000}) >= 0) return;
}

static void *watch(void *argument) {
    struct watcher *watcher = argument;
    ping_until_signal(watcher);
    if (watcher->dismissed) return NULL;
    drain(watcher);
    leave_within(0);
    instance_stop(watcher->instance);
    return NULL;
}

static bool run_daemon(struct instance *instance, struct error *error) {
    struct watcher watcher = {.instance = instance};
    sigemptyset(&watcher.signals);
    sigaddset(&watcher.signals, SIGTERM);
    sigaddset(&watcher.signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &watcher.signals, NULL);
    /* A log's reader that goes away must not take the model with it. */
    signal(SIGPIPE, SIG_IGN);
    if (!instance_listen(instance, error)) return false;

    pthread_t thread;
    int cause = pthread_create(&thread, NULL, watch, &watcher);
    if (cause) return fail(error, "cannot start a thread: %s", strerror(cause));
    bool ok = instance_run(instance, error);
    watcher.dismissed = !ok;
    if (!ok) pthread_kill(thread, SIGINT);
    pthread_join(thread, NULL);
    return ok;
}

static bool run(const struct daemon_options *options, struct error *error) {
    if (options->help) {
        daemon_options_print_help(stdout);
        return true;
    }
    if (options->version) {
        puts("kmoed " KMOE_VERSION);
        return true;
    }
    if (options->verbose) log_set_level(LOG_LEVEL_DEBUG);
    struct instance instance = {.options = options};
    bool ok = (options->plan      ? instance_print_plan
               : options->profile ? instance_profile
                                  : run_daemon)(&instance, error);
    instance_close(&instance);
    alarm(0);
    return ok;
}

int main(int argc, char **argv) {
    struct error error;
    struct daemon_options options;
    int status = EXIT_USAGE;
    log_detect_journal();
    if (daemon_options_read(&options, argc - 1, argv + 1, &error)) {
        bool ok = run(&options, &error);
        if (fflush(stdout) && ok) ok = fail(&error, "cannot write the output: %s", strerror(errno));
        status = ok ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    if (status != EXIT_SUCCESS) log_error("%s", error.message);
    daemon_options_free(&options);
    return status;
}
