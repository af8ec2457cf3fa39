/* Options from one table: it gives each one's flag, configuration key, default and help text. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "proto/support/error.h"

/* The type of the member that an option sets. */
enum option_kind {
    OPTION_FLAG,   /* bool. On the command line it takes no value, or "=true" or "=false" */
    OPTION_TEXT,   /* char *, owned */
    OPTION_PATH,   /* likewise. A leading "~/" is $HOME; in a configuration file, others are relative to that file */
    OPTION_INT,    /* int, from `min` to `max` */
    OPTION_REAL,   /* double, finite, from `min` to `max` */
    OPTION_UINT64, /* uint64_t */
    OPTION_SIZE,   /* int64_t, as size_parse reads it */
    OPTION_LIST,   /* struct option_list: the option may be repeated */
};

struct option_list {
    int count;
    char **items; /* owned */
};

/* A table ends with a row whose name is NULL. */
struct option_spec {
    const char *name; /* the flag without its "--", and the configuration key */
    enum option_kind kind;
    size_t offset;          /* of the member in the caller's struct */
    const char *value_name; /* for the help, as in "N" */
    const char *help;
    const char *fallback; /* the default, as it would be typed; NULL leaves the member as the caller set it */
    double min, max;      /* both 0 for no bounds but the type's */
    char letter;          /* a short flag, or 0 */
    bool command_line_only;
};

/* Sets each member that has a fallback. Owned members must start out zero. */
bool options_set_defaults(const struct option_spec *table, void *values, struct error *error);

/* Sets one option from text. `given` arguments below are NULL, or one bool for each row, set where it was named. */
bool option_set(const struct option_spec *option, void *values, const char *text, struct error *error);

/* Reads "--name VALUE", "--name=VALUE" and "-n VALUE" from `arguments`, which holds no program name. The other
 * arguments, and all after "--", are moved to its front in order, and `*count` becomes their number. With
 * `stop_at_operand`, reading ends at the first of them, as before a subcommand. */
bool options_parse(const struct option_spec *table, void *values, bool *given, int *count, char **arguments,
                   bool stop_at_operand, struct error *error);

/* Reads "name = value" lines, with # comments. Rows that `given` already marks keep their values, so that the command
 * line wins. */
bool options_read_file(const struct option_spec *table, void *values, const bool *given, const char *path,
                       struct error *error);

/* The option of this name, or NULL. Case does not matter, and underscores count as hyphens. */
const struct option_spec *option_find(const struct option_spec *table, const char *name, size_t length);

/* A line or more for each option, with its default. */
void options_print_help(const struct option_spec *table, FILE *stream);

/* Frees and zeroes the owned members. */
void options_free(const struct option_spec *table, void *values);
