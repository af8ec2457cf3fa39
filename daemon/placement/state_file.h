/* A versioned JSON file that the daemon keeps across restarts, such as that of the expert counts. */
#pragma once

#include <json-c/json.h>
#include <stdbool.h>
#include <stdio.h>

struct state_format {
    const char *name; /* the file's "format" */
    int version;
    const char *mismatch; /* the fault of a file that is something else */
};

/* Returns NULL, or what is wrong with the file. Such a file may be someone's only copy of something else, so the caller
 * never replaces it. `root` is NULL if there is a fault, or the file is absent or empty; the caller releases it. */
const char *state_file_read(const char *path, const struct state_format *format, json_object **root);

/* Makes the folders that lead to `path`, for this user alone. Returns 0, or the errno of the first that failed. */
int make_parent_folders(char *path);

/* Replaces the file atomically, and makes its folders. `write_members` prints what follows "format" and "version".
 * After a failure, errno has the cause. */
bool state_file_write(const char *path, const struct state_format *format,
                      void (*write_members)(const void *context, FILE *file), const void *context);
