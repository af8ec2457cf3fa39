/* What the checks of kmoe doctor share: the machine's files, and how a finding is printed. */
#pragma once

#include <stdint.h>

#include "client/cli/places.h"
#include "client/lib/kmoe.h"

struct doctor {
    const char *root; /* goes before /proc, /sys and /dev */
    bool live;        /* the root is this machine's, so system calls can be tried too */
    struct kmoe *client;
    int changes, faults;
};

enum verdict {
    VERDICT_OK,
    VERDICT_NOTE,   /* worth knowing */
    VERDICT_CHANGE, /* kmoed would do better */
    VERDICT_FAULT,  /* something will not work */
};

void finding(struct doctor *doctor, enum verdict verdict, const char *topic, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* A command that mends the last finding. */
void remedy(const char *format, ...) __attribute__((format(printf, 1, 2)));

struct file_line {
    char text[4096];
};

/* What follows `key` and any colon and blanks, on the first line of a file that starts with it; "" if there is none.
 * With a `key` of "", the first line. */
struct file_line read_line(const struct doctor *doctor, const char *file, const char *key);
int64_t read_number(const struct doctor *doctor, const char *file, const char *key, int64_t absent);
bool exists(const struct doctor *doctor, const char *file);

/* Whether blanks or the ends enclose `word` somewhere in `text`. */
bool has_word(const char *text, const char *word);

void check_processor(struct doctor *doctor);
void check_memory(struct doctor *doctor);
void check_limits(struct doctor *doctor);
void check_gpus(struct doctor *doctor);
