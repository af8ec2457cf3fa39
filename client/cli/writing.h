/* Writing files so that a full disk or a kill leaves none cut short under its name. */
#pragma once

#include <stdio.h>

#include "client/cli/places.h"

/* A file that is written beside its target, and renamed over it once it is whole. */
struct replacement {
    FILE *stream;
    struct path partial; /* "" for what is written in place: a pipe, a device or an open descriptor */
    struct path target;  /* with links followed */
};

/* The functions that fail here set errno. */

/* `mode` is for a new file, less the umask. An old one keeps its own. */
bool replacement_open(struct replacement *file, const char *path, mode_t mode);
/* Closes it. The target is replaced only if `whole` is true and every write has succeeded, which is the result. */
bool replacement_close(struct replacement *file, bool whole);
/* Removes the partial files of the same target that killed programs have left. */
void replacement_sweep(const struct replacement *file);

/* An unused name beside `target`, as partial files have. */
struct path partial_name(const char *target);

/* Writes one line to a file that must not exist. On failure it leaves none. */
bool write_new_file(const char *path, mode_t mode, const char *line);

/* Waits until a file is on the disk, where the file system can tell. */
bool sync_file(int descriptor);
