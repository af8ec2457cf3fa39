/* kmoed: its exit status, and the signals that end it. */
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "daemon/instance.h"
#include "proto/support/log.h"

enum { EXIT_USAGE = 2 };

/* After a signal, the time left to a step that cannot be cut short, such as a read from a stuck disk. */
enum { GRACE_SECONDS = 1 };

/* The thread that takes the signals, which all the others block. */
struct watcher {
    sigset_t signals;
    struct instance *instance;
    atomic_bool dismissed; /* the run has failed, and the signal is the main thread's own */
    sem_t run_over;
};

static void *watch(void *argument) {
    struct watcher *watcher = argument;
    int number;
    sigwait(&watcher->signals, &number);
    if (watcher->dismissed) return NULL;
    instance_stop(watcher->instance);

    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += GRACE_SECONDS;
    while (sem_timedwait(&watcher->run_over, &deadline)) {
        if (errno == EINTR) continue;
        /* Nothing is lost: the weights are a copy, and the expert counts' file is replaced in one step. */
        log_debug("leaving without waiting for the step in progress");
        server_unlink(watcher->instance->server);
        _exit(EXIT_SUCCESS);
    }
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

    sem_init(&watcher.run_over, 0, 0);
    pthread_t thread;
    int cause = pthread_create(&thread, NULL, watch, &watcher);
    bool ok = !cause || fail(error, "cannot start a thread: %s", strerror(cause));
    if (ok) {
        ok = instance_run(instance, error);
        sem_post(&watcher.run_over);
        watcher.dismissed = !ok;
        if (!ok) pthread_kill(thread, SIGINT);
        pthread_join(thread, NULL);
    }
    sem_destroy(&watcher.run_over);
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
    bool ok = options->plan ? instance_print_plan(&instance, error) : run_daemon(&instance, error);
    instance_close(&instance);
    return ok;
}

int main(int argc, char **argv) {
    struct error error;
    struct daemon_options options;
    int status = EXIT_USAGE;
    if (daemon_options_read(&options, argc - 1, argv + 1, &error)) {
        bool ok = run(&options, &error);
        if (fflush(stdout) && ok) ok = fail(&error, "cannot write the output: %s", strerror(errno));
        status = ok ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    if (status != EXIT_SUCCESS) log_error("%s", error.message);
    daemon_options_free(&options);
    return status;
}
