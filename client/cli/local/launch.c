/* Starting a daemon in the background, and watching one load. */
#include "client/cli/local/launch.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/local/process.h"
#include "client/cli/local/spawn.h"
#include "client/cli/terminal.h"
#include "client/lib/connection.h"

enum { POLL_MILLISECONDS = 50 };

struct child_process {
    pid_t pid; /* 0 once it has ended */
    int status;
    bool overtaken;
};

static bool has_ended(struct child_process *child) {
    if (child->pid && waitpid(child->pid, &child->status, WNOHANG)) child->pid = 0;
    return !child->pid;
}

/* A child may have yet to listen, and one that has stopped listening is about to end. */
static enum kmoe_result watch(struct kmoe *client, struct child_process *child) {
    struct progress_bar bar = {0};
    enum kmoe_result result;
    for (const struct kmoe_status *status;;) {
        result = kmoe_status(client, &status);
        if (!result && child) child->overtaken = client->status_reply->status->pid != (uint32_t)child->pid;
        if (!result && (status->state == KMOE_READY || (child && child->overtaken))) break;
        if (result && (!child || (result != KMOE_NO_DAEMON && result != KMOE_LOST) || has_ended(child))) break;
        progress_bar_show(&bar, "loading", result ? 0 : (int64_t)status->loaded_bytes,
                          result ? 0 : (int64_t)status->total_bytes);
        if ((result = connection_pause(client, POLL_MILLISECONDS))) break;
    }
    progress_bar_clear(&bar);
    return result;
}

bool await_daemon(struct kmoe *client, struct error *error) {
    return !watch(client, NULL) || fail(error, "%s", kmoe_message(client));
}

static bool start(const struct kmoe *client, const char *model, char *const *flags, struct path *log_path, pid_t *pid,
                  struct error *error) {
    const char *own[] = {"--model", model, client->find_endpoint ? NULL : "--listen", client->endpoint.text, NULL};
    int log = state_open_unused("kmoed", ".log", log_path, error);
    if (log < 0) return false;
    bool ok = spawn_kmoed(own, flags, log, log, true, pid, error);
    close(log);
    return ok;
}

static void relay_log(const char *path, bool warnings_only) {
    FILE *log = fopen(path, "re");
    for (char line[sizeof(struct error)]; log && fgets(line, sizeof line, log);)
        if (!warnings_only || strstr(line, "warning: ")) terminal_write(span_of(line), stderr);
    if (log) fclose(log);
}

static bool explain_end(struct kmoe *client, const struct child_process *child, struct error *error) {
    if (child->pid) return kill(child->pid, SIGTERM), fail(error, "%s", kmoe_message(client));
    if (WIFSIGNALED(child->status))
        return fail(error, "kmoed was ended by signal %d (%s); \"kmoe doctor\" shows the limits on its memory",
                    WTERMSIG(child->status), strsignal(WTERMSIG(child->status)));
    return fail(error, "kmoed ended before it was ready; its words are above");
}

enum launch_result launch_daemon(struct kmoe *client, const char *model, char *const *flags, struct path *log,
                                 struct error *error) {
    struct child_process child = {0};
    struct endpoint endpoint;
    if (!start(client, model, flags, log, &child.pid, error)) return LAUNCH_FAILED;
    enum kmoe_result result = watch(client, &child);
    if (child.overtaken && child.pid) kill(child.pid, SIGTERM), waitpid(child.pid, NULL, 0);
    if (child.overtaken || (!child.pid && locate_daemon(client, &endpoint) == ENDPOINT_LIVE)) return LAUNCH_OVERTAKEN;
    relay_log(log->text, child.pid);
    return !result || explain_end(client, &child, error) ? LAUNCH_READY : LAUNCH_FAILED;
}
