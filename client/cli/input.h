/* What the user hands to kmoe: texts, and lists of token ids. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "proto/support/error.h"

/* Owns its bytes, and a NUL follows them. */
struct input {
    char *bytes;
    size_t length;
};

struct id_list {
    int32_t *ids; /* owned */
    size_t count;
};

/* The path, or "standard input" for "-". */
const char *input_name(const char *path);

/* All of a file, or of standard input for "-", without a byte order mark. The caller frees it, even on failure. */
bool input_read(const char *path, struct input *input, struct error *error);

/* Adds to `list` the ids in `argument`, or in FILE if that is "@FILE". Commas or white space part them, and brackets
 * may enclose them. Returns an exit status: a mistake on the command line is wrong usage. */
int ids_read(const char *argument, struct id_list *list, struct error *error);
