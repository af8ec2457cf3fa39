/* How far a command has come: one line that is written over on a terminal, and otherwise lines in the log. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct progress {
    int64_t total, before; /* bytes: in all, and done by earlier runs */
    double started, next_line;
    bool on_terminal;
};

struct progress progress_start(int64_t total, int64_t before);
void progress_show(struct progress *progress, int64_t done);
void progress_end(const struct progress *progress);
