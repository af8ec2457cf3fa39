/* A conversion: some output files, each of which a command can lay out at any time. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/convert/stream/output.h"

struct conversion {
    const struct checkpoint *source;
    /* The last file is the one that makes the output usable. It gets its name last. */
    int file_count;
    void (*lay_out)(const void *context, int file, struct output *output);
    const void *context;

    const char *folder;
    const char *stem; /* the journal is STEM.journal, in that folder */
    const char
        *strays[3]; /* optional patterns, within it: files of another such output, which must not stay beside this */
    const char *options; /* those that shape the output, for messages */
};

struct manner {
    int threads;
    bool dry_run, overwrite;
};

/* Checks the destination, goes on from any journal, writes the files, and gives them their names. */
bool conversion_run(const struct conversion *conversion, const struct manner *manner, struct error *error);

/* The caller calls output_free either way. */
bool conversion_lay_out(const struct conversion *conversion, int file, struct output *output, struct error *error);

/* Appends `text` so that a pattern matches it as it is. */
void pattern_add_literal(struct bytes *pattern, const char *text);
