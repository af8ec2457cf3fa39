/* Gathers the faults of a checkpoint, so that one start names them all. */
#pragma once

#include <stdint.h>

#include "daemon/checkpoint/unused.h"
#include "proto/support/error.h"

struct faults {
    int64_t count;
    bool sizes_unknown; /* a setting that the shapes of tensors follow from is among them */
    bool quiet;         /* none is logged */
    struct error first;
    struct unused unused; /* no faults: these are for the log of a model that has none */
};

/* A lone fault becomes the error. Several are logged, a line each, up to a thousand. */
void faults_add(struct faults *faults, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* True if there were none. Otherwise the error is the first, with the number of the others. */
bool faults_none(const struct faults *faults, struct error *error);

struct excerpt {
    char text[128];
};

/* A file's text, made fit for a message: cut short, with "?" for control characters. It lasts until the end of the
 * statement. */
struct excerpt excerpt_of(const char *bytes, int64_t length);
