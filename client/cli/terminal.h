/* Showing other people's text, and progress, on what may be a terminal. */
#pragma once

#include <stdio.h>

#include "client/text/span.h"

/* Whether escape sequences may go there; for colours, NO_COLOR must be absent too. */
bool terminal_is(FILE *stream);
bool terminal_has_colour(FILE *stream);

/* Writes UTF-8 text with a visible sign for each control character but tab and line feed. A CR is left out. */
void terminal_write(struct span text, FILE *stream);

struct terminal_excerpt {
    char text[300];
};

/* The start of a text for a message, with "?" for all but printable ASCII. NULL counts as empty. */
struct terminal_excerpt excerpt(const char *text);

/* Progress on standard error: a bar on a terminal, and an occasional line elsewhere. It starts as zeros. */
struct progress_bar {
    double started, sampled, shown; /* by clock_seconds */
    int64_t done;                   /* when it was sampled */
    double bytes, seconds;          /* sums in which the past fades: their ratio is the rate */
    bool on_screen;
};

/* Call it several times a second. With a `total` of 0, only the label shows. */
void progress_bar_show(struct progress_bar *progress, const char *label, int64_t done, int64_t total);
void progress_bar_clear(struct progress_bar *progress);
