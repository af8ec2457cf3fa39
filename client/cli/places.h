/* The folders that the commands keep things in, and the files that were installed with kmoe. */
#pragma once

#include <limits.h>
#include <sys/types.h>

#include "proto/support/error.h"

struct path {
    char text[PATH_MAX];
};

/* One that is too long stays too long for the system, which refuses it. */
struct path path_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* All before the last slash, or ".". */
struct path path_folder(const char *path);

/* Makes the folders that lead to `file`. */
bool make_parents(const char *file, mode_t mode, struct error *error);

/* A variable's value, or NULL if it is absent or empty. */
const char *variable(const char *name);

const char *home_folder(void);

/* The file of this name in $XDG_STATE_HOME/kmoe. Makes that folder, for this user alone. */
bool state_file(const char *name, struct path *path, struct error *error);

/* Empties and opens the first of STEM.SUFFIX, STEM-2.SUFFIX and so on in that folder that no process has open in this
 * way. Its lock lasts as long as the descriptor or a copy of it. Returns -1 on failure. */
int state_open_unused(const char *stem, const char *suffix, struct path *path, struct error *error);

/* The folder that holds this program. */
struct path program_folder(void);
