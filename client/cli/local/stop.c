/* kmoe stop: ends the daemon on this machine, and waits until its memory is free. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <unistd.h>

#include "client/cli/command.h"
#include "client/cli/local/process.h"
#include "client/cli/places.h"
#include "client/cli/terminal.h"
#include "proto/support/log.h"

struct stop_options {
    double timeout;
    bool force;
};

static bool check_is_ours(pid_t pid, const char *endpoint, struct error *error) {
    struct service service = service_of("", pid);
    if (!*service.unit && !strcmp(endpoint, SYSTEM_ENDPOINT)) service = (struct service){"kmoed.service", false};
    if (*service.unit)
        return fail(error, "this daemon is systemd's; stop it with %s", how_to_stop_service(&service).text);
    if (!pid) return fail(error, "the daemon at %s runs outside this container; stop it where it runs", endpoint);
    char name[32] = "";
    FILE *file = fopen(path_of("/proc/%d/comm", pid).text, "re");
    if (file && fgets(name, sizeof name, file)) name[strcspn(name, "\n")] = '\0';
    if (file) fclose(file);
    return !strcmp(name, "kmoed") || fail(error, "%s belongs to \"%s\" (pid %d), which is not kmoed; check --connect",
                                          endpoint, excerpt(name).text, pid);
}

/* A daemon that is killed or stuck cannot tell its clients not to wait for a restart, so the mark comes first. */
static bool send_signal(int process, pid_t pid, const char *endpoint, bool force, struct error *error) {
    endpoint_mark_stopped(endpoint, true);
    if (!pidfd_send_signal(process, force ? SIGKILL : SIGINT, NULL, 0) || errno == ESRCH) return true;
    error_set(error, "cannot stop kmoed (pid %d): %s; run this as its owner", pid, strerror(errno));
    endpoint_mark_stopped(endpoint, false);
    return false;
}

static bool await_exit(int process, pid_t pid, const struct stop_options *options, struct error *error) {
    if (poll(&(struct pollfd){process, POLLIN, 0}, 1, (int)(options->timeout * 1e3)) != 1)
        return fail(error, "kmoed (pid %d) has not ended after %g s; wait for it, or run \"kmoe stop --force\"", pid,
                    options->timeout);
    log_info("kmoed (pid %d) has stopped", pid);
    return true;
}

/* The descriptor keeps to one process, even if its pid is used again. */
static bool stop(const char *endpoint, const struct stop_options *options, struct error *error) {
    pid_t pid = listener_pid(endpoint);
    if (pid < 0) return fail(error, "cannot reach %s: %s; end kmoed with kill", endpoint, strerror(errno));
    int process = pidfd_open(pid, 0), cause = errno;
    bool ok = check_is_ours(pid, endpoint, error) &&
              (process >= 0 || fail(error, "cannot watch kmoed: %s; run \"kill %d\"", strerror(cause), pid)) &&
              send_signal(process, pid, endpoint, options->force, error) && await_exit(process, pid, options, error);
    if (process >= 0) close(process);
    return ok;
}

static int run_stop(const struct invocation *call) {
    struct endpoint endpoint;
    switch (locate_daemon(call->client, &endpoint)) {
    case ENDPOINT_LIVE:
        return stop(endpoint.text, call->options, call->error) ? EXIT_SUCCESS : EXIT_FAILURE;
    case ENDPOINT_ABSENT:
        endpoint_mark_stopped(endpoint.text, true); /* for clients that wait for one that has crashed */
        log_info("no daemon is running at %s", endpoint.text);
        return EXIT_SUCCESS;
    case ENDPOINT_DENIED:
        error_set(call->error, "the daemon at %s is another user's; %s", endpoint.text,
                  strcmp(endpoint.text, SYSTEM_ENDPOINT) ? "run this as its owner"
                                                         : "run \"sudo systemctl stop kmoed\"");
        return EXIT_FAILURE;
    default:
        error_set(call->error,
                  "%s is not a socket file on this machine; where that daemon runs, use \"kmoe stop\", "
                  "\"systemctl stop kmoed\" or kill",
                  endpoint.text);
        return EXIT_FAILURE;
    }
}

const struct command stop_command = {
    .name = "stop",
    .synopsis = "[--timeout SECONDS] [--force]",
    .summary = "End the daemon on this machine, and wait until it has gone",
    .options = (const struct option_spec[]){{"timeout", OPTION_REAL, offsetof(struct stop_options, timeout), "SECONDS",
                                             .help = "Fail if it is still there after this long", .fallback = "120",
                                             .max = 86400},
                                            {"force", OPTION_FLAG, offsetof(struct stop_options, force),
                                             .help = "Kill it at once, without letting requests finish"},
                                            {0}},
    .options_size = sizeof(struct stop_options),
    .run = run_stop,
};
