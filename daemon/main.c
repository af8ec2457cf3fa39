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
/* And before that, for other ranks to answer and for MPI to end. */
enum { LEAVE_SECONDS = 5 };
/* And for the disk to take the next record of --cache-dir. */
enum { DISK_SECONDS = 10 };

/* The thread that takes the signals, which all the others block. */
struct watcher {
    sigset_t signals;
    struct instance *instance;
    atomic_bool dismissed; /* the run has failed, and the signal is the main thread's own */
    atomic_bool run_over;  /* instance_run has returned */
};

/* Returns the signal. Without a watchdog, the thread never wakes. */
static int ping_until_signal(struct watcher *watcher) {
    double seconds = service_ping_interval();
    struct timespec interval = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    int number;
    while ((number = sigtimedwait(&watcher->signals, NULL, seconds > 0 ? &interval : NULL)) < 0) {
        if (errno != EAGAIN) continue;
        if (instance_is_stalled(watcher->instance))
            log_warning("one layer has taken over %.3g s; systemd's watchdog gets no ping until it ends", seconds);
        else
            service_ping();
    }
    return number;
}

static struct counts_saver *counts_saver;

/* The weights are a copy, the expert counts' file is replaced in one step, and a dead socket's file does no harm. */
static void leave_now(int number) {
    (void)number;
    /* NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): it uses only an atomic, sem_post and poll */
    counts_saver_abandon(counts_saver);
    _exit(EXIT_SUCCESS);
}

static void leave_within(double seconds) {
    signal(SIGALRM, leave_now);
    alarm((unsigned)ceil(seconds) + GRACE_SECONDS);
}

/* Ctrl-C, "kmoe stop" and "systemctl stop" send SIGINT, and "systemctl restart" sends SIGTERM. */
static void announce_if_stop(struct instance *instance, int number) {
    if (number == SIGINT && !instance->stopping) server_announce_stop(instance->server);
}

/* A second signal cuts it short. The notice to systemd is a write that can be stuck like any other. */
static void drain(struct watcher *watcher) {
    double seconds = watcher->instance->options->drain_seconds, deadline = clock_seconds() + seconds;
    bool running = server_drain(watcher->instance->server);
    if (!running) watcher->instance->stopping = true; /* a load must not go on to say that it is ready */
    leave_within(running ? seconds : 0);
    service_stopping(seconds);
    int number = -1;
    while (number < 0 && server_drain(watcher->instance->server) && clock_seconds() < deadline)
        number = sigtimedwait(&watcher->signals, NULL, &(struct timespec){.tv_nsec = 10000000});
    announce_if_stop(watcher->instance, number);
}

/* The run ends once --cache-dir has every page. That takes as long as the disk makes progress, or until another
 * signal. */
static void wait_for_cache_dir(struct watcher *watcher) {
    for (int64_t written = -1; !watcher->run_over;) {
        int64_t now = disk_tier_count(watcher->instance->disk_tier).written_bytes;
        if (now != written) {
            leave_within(DISK_SECONDS);
            service_saving();
        }
        written = now;
        if (sigtimedwait(&watcher->signals, NULL, &(struct timespec){.tv_nsec = 10000000}) >= 0) return;
    }
}

static atomic_int watcher_id;

/* A thread that a profiler or another preloaded library started before main blocks no signal. */
static void pass_to_watcher(int number) {
    /* NOLINTBEGIN(bugprone-signal-handler,cert-sig30-c): errno and a plain system call */
    int before = errno;
    tgkill(getpid(), watcher_id, number);
    errno = before;
    /* NOLINTEND(bugprone-signal-handler,cert-sig30-c) */
}

static void *watch(void *argument) {
    struct watcher *watcher = argument;
    watcher_id = gettid();
    signal(SIGTERM, pass_to_watcher);
    signal(SIGINT, pass_to_watcher);
    int number = ping_until_signal(watcher);
    if (watcher->dismissed) return NULL;
    if (watcher->instance->cluster.link) link_suspect(watcher->instance->cluster.link);
    if (watcher->instance->stopping) return NULL; /* a host is lost */
    announce_if_stop(watcher->instance, number);
    drain(watcher);
    double seconds = watcher->instance->cluster.link ? LEAVE_SECONDS : 0;
    leave_within(seconds);
    instance_stop(watcher->instance);
    if (watcher->instance->disk_tier) {
        wait_for_cache_dir(watcher);
        leave_within(seconds);
    }
    return NULL;
}

/* Ends the service as a signal would, but at once, and with the cause for each request. */
static void lose_host(void *context, const char *failure) {
    struct instance *instance = context;
    instance->stopping = true;
    server_shut_down(instance->server, failure);
    service_broken(failure);
    kill(getpid(), SIGINT);
}

/* A daemon that has failed gets no signal to limit this wait, and is not restarted until it ends. */
static void finish_counts(bool ok, const struct error *error) {
    if (!ok && !counts_saver_abandon(counts_saver)) {
        log_error("%s", error->message);
        _exit(EXIT_FAILURE);
    }
    counts_saver_stop(counts_saver);
}

static bool run_daemon(struct instance *instance, struct error *error) {
    struct watcher watcher = {.instance = instance};
    counts_saver = &instance->saver;
    sigemptyset(&watcher.signals);
    sigaddset(&watcher.signals, SIGTERM);
    sigaddset(&watcher.signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &watcher.signals, NULL);
    /* A log's reader that goes away must not take the model with it. */
    signal(SIGPIPE, SIG_IGN);
    if (!instance_join(instance, error) || !instance_listen(instance, error)) return false;
    if (instance->cluster.link) link_watch(instance->cluster.link, lose_host, instance);

    pthread_t thread;
    int cause = pthread_create(&thread, NULL, watch, &watcher);
    if (cause) return fail(error, "cannot start a thread: %s", strerror(cause));
    bool ok = instance_run(instance, error);
    if (ok && instance->disk_tier) disk_tier_flush(instance->disk_tier);
    watcher.run_over = true;
    finish_counts(ok, error);
    watcher.dismissed = !ok;
    if (!ok) pthread_kill(thread, SIGINT);
    pthread_join(thread, NULL);
    return ok;
}

static atomic_bool *follower_stopping;

static void stop_follower(int number) {
    (void)number;
    *follower_stopping = true;
}

/* Only rank 0 speaks to systemd. */
static bool run_follower(struct instance *instance, struct error *error) {
    unsetenv("NOTIFY_SOCKET");
    follower_stopping = &instance->stopping;
    signal(SIGTERM, stop_follower);
    signal(SIGINT, stop_follower);
    signal(SIGPIPE, SIG_IGN);
    return instance_follow(instance, error);
}

static bool run_command(struct instance *instance, struct error *error) {
    return instance_join(instance, error) &&
           (instance->options->plan ? instance_print_plan : instance_profile)(instance, error);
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
    struct instance instance;
    instance_init(&instance, options);
    bool ok = (instance.cluster.launch.rank        ? run_follower
               : options->plan || options->profile ? run_command
                                                   : run_daemon)(&instance, error);
    ok = cluster_leave(&instance.cluster, ok, error);
    /* Giving the weights back can take longer than mpirun waits once a rank has gone. */
    if (!ok && instance.cluster.launch.rank) error_prefix(error, "rank %d", instance.cluster.launch.rank);
    if (!ok) log_error("%s", error->message);
    instance_close(&instance);
    alarm(0);
    return ok;
}

int main(int argc, char **argv) {
    struct error error;
    struct daemon_options options;
    int status = EXIT_USAGE;
    /* CUDA would load each kernel at its first launch. That takes VRAM which the plan has given away, and can wait for
     * a graph that is itself waiting for a message. The environment may change only while there is one thread. */
    setenv("CUDA_MODULE_LOADING", "EAGER", false);
    log_detect_journal();
    if (!daemon_options_read(&options, argc - 1, argv + 1, &error)) {
        log_error("%s", error.message);
    } else if (!run(&options, &error)) {
        status = EXIT_FAILURE;
    } else {
        status = fflush(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
        if (status) log_error("cannot write the output: %s", strerror(errno));
    }
    daemon_options_free(&options);
    return status;
}
