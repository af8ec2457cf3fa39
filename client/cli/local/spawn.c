/* Starting the kmoed that is beside this program. */
#include "client/cli/local/spawn.h"

#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include "client/cli/places.h"
#include "client/text/span.h"

/* Returns 0 or an errno. */
static int spawn(char *const *arguments, int output, int log, bool detached, pid_t *pid) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, log, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (detached) posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
    posix_spawnattr_setflags(&attributes, detached ? POSIX_SPAWN_SETSID : 0);
    int cause = posix_spawn(pid, *arguments, &files, &attributes, arguments, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return cause;
}

static bool append_all(struct array *arguments, const char *const *list, struct error *error) {
    size_t count = 0;
    while (list && list[count]) count++;
    return array_append(arguments, list, count, sizeof *list, error);
}

bool spawn_kmoed(const char *const *own, char *const *flags, int output, int log, bool detached, pid_t *pid,
                 struct error *error) {
    struct path program = path_of("%s/kmoed", program_folder().text);
    struct array arguments = {0};
    bool ok = append_all(&arguments, (const char *[]){program.text, NULL}, error) &&
              append_all(&arguments, own, error) && append_all(&arguments, (const char *const *)flags, error) &&
              array_append(&arguments, (char *[]){NULL}, 1, sizeof(char *), error);
    int cause = ok ? spawn(arguments.items, output, log, detached, pid) : 0;
    free(arguments.items);
    return ok &&
           (!cause || fail(error, "cannot start %s: %s; install kmoed beside kmoe", program.text, strerror(cause)));
}
