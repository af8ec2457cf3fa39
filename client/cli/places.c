/* The folders that the commands keep things in, and the files that were installed with kmoe. */
#include "client/cli/places.h"

#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_NUMBERED_FILES = 1000 };

struct path path_of(const char *format, ...) {
    struct path path;
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(path.text, sizeof path.text, format, arguments) >= PATH_MAX)
        memset(path.text + PATH_MAX - NAME_MAX - 2, '~', NAME_MAX + 1);
    va_end(arguments);
    return path;
}

struct path path_folder(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? path_of("%.*s", (int)(slash - path) + (slash == path), path) : path_of(".");
}

bool make_parents(const char *file, mode_t mode, struct error *error) {
    struct path path = path_of("%s", file);
    for (char *slash = path.text; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(path.text, mode) && errno != EEXIST)
            return fail(error, "cannot make the folder %s: %s", path.text, strerror(errno));
        *slash = '/';
    }
    return true;
}

const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

const char *home_folder(void) {
    if (variable("HOME")) return variable("HOME");
    const struct passwd *user = getpwuid(geteuid());
    return user ? user->pw_dir : "/";
}

bool state_file(const char *name, struct path *path, struct error *error) {
    const char *state = variable("XDG_STATE_HOME");
    *path = state && *state == '/' ? path_of("%s/kmoe/%s", state, name)
                                   : path_of("%s/.local/state/kmoe/%s", home_folder(), name);
    if (make_parents(path->text, 0700, error)) return true;
    struct error cause = *error;
    return fail(error, "%s; set XDG_STATE_HOME to a folder of yours", cause.message);
}

int state_open_unused(const char *stem, const char *suffix, struct path *path, struct error *error) {
    for (int number = 1; number <= MAX_NUMBERED_FILES; number++) {
        struct path name = number == 1 ? path_of("%s%s", stem, suffix) : path_of("%s-%d%s", stem, number, suffix);
        if (!state_file(name.text, path, error)) return -1;
        int file = open(path->text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
        if (file < 0) break;
        if ((!flock(file, LOCK_EX | LOCK_NB) || errno != EWOULDBLOCK) && (!ftruncate(file, 0) || errno == EINVAL))
            return file;
        close(file);
    }
    error_set(error, "cannot write %s: %s; set XDG_STATE_HOME to a folder of yours", path->text, strerror(errno));
    return -1;
}

struct path program_folder(void) {
    struct path program;
    return path_folder(realpath("/proc/self/exe", program.text) ? program.text : "");
}
