/* Starting a daemon in the background, and watching one load. */
#include "client/cli/local/launch.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/places.h"
#include "client/cli/terminal.h"
#include "client/lib/connection.h"

enum { POLL_MILLISECONDS = 50 };

struct child {
    pid_t pid; /* 0 once it has ended */
    int status;
};

static bool has_ended(struct child *child) {
    if (child->pid && waitpid(child->pid, &child->status, WNOHANG)) child->pid = 0;
    return !child->pid;
}

/* A child may have yet to listen, and one that has stopped listening is about to end. */
static enum kmoe_result watch(struct kmoe *client, struct child *child) {
    struct meter meter = {0};
    enum kmoe_result result;
    for (const struct kmoe_status *status;;) {
        result = kmoe_status(client, &status);
        if (!result && status->state == KMOE_READY) break;
        if (result && (!child || (result != KMOE_NO_DAEMON && result != KMOE_LOST) || has_ended(child))) break;
        meter_show(&meter, "loading", result ? 0 : (int64_t)status->loaded_bytes,
                   result ? 0 : (int64_t)status->total_bytes);
        if ((result = connection_pause(client, POLL_MILLISECONDS))) break;
    }
    meter_clear(&meter);
    return result;
}

bool await_daemon(struct kmoe *client, struct error *error) {
    return !watch(client, NULL) || fail(error, "%s", kmoe_message(client));
}

/* Returns 0 or an errno. */
static int spawn(char *const *arguments, int log, pid_t *pid) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    posix_spawn_file_actions_adddup2(&files, log, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, log, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    int cause = posix_spawn(pid, *arguments, &files, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return cause;
}

static bool start(const struct kmoe *client, const char *model, char *const *flags, int flag_count,
                  const char *log_path, pid_t *pid, struct error *error) {
    struct path program = path_of("%s/kmoed", program_folder().text);
    const char *own[] = {program.text, "--model", model, "--listen", client->endpoint.text};
    size_t own_count = client->find_endpoint ? 3 : 5;
    char **arguments = calloc(own_count + (size_t)flag_count + 1, sizeof *arguments);
    if (!arguments) return fail_memory(error);
    memcpy(arguments, own, own_count * sizeof *arguments);
    memcpy(arguments + own_count, flags, (size_t)flag_count * sizeof *arguments);
    unlink(log_path); /* a daemon at another endpoint may still be writing to it */
    int log = open(log_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    int cause = log < 0 ? errno : spawn(arguments, log, pid);
    if (log >= 0) close(log);
    free(arguments);
    if (log < 0)
        return fail(error, "cannot write %s: %s; set XDG_STATE_HOME to a folder of yours", log_path, strerror(cause));
    return !cause || fail(error, "cannot start %s: %s; install kmoed beside kmoe", program.text, strerror(cause));
}

static void relay_log(const char *path, bool warnings_only) {
    FILE *log = fopen(path, "re");
    for (char line[sizeof(struct error)]; log && fgets(line, sizeof line, log);)
        if (!warnings_only || strstr(line, "warning: ")) terminal_write(span_of(line), stderr);
    if (log) fclose(log);
}

bool launch_daemon(struct kmoe *client, const char *model, char *const *flags, int flag_count, struct error *error) {
    struct path log;
    struct child child = {0};
    if (!state_file("kmoed.log", &log, error) || !start(client, model, flags, flag_count, log.text, &child.pid, error))
        return false;
    enum kmoe_result result = watch(client, &child);
    relay_log(log.text, child.pid);
    if (!result) return true;
    if (child.pid) return kill(child.pid, SIGTERM), fail(error, "%s", kmoe_message(client));
    if (WIFSIGNALED(child.status))
        return fail(error, "kmoed was ended by signal %d (%s); \"kmoe doctor\" shows the limits on its memory",
                    WTERMSIG(child.status), strsignal(WTERMSIG(child.status)));
    return fail(error, "kmoed ended before it was ready; its words are above");
}
