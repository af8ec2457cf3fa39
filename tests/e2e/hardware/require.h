/* Ends a test program, with the daemon's message, at the first step that fails. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "proto/support/error.h"

static struct error error;

static inline void require(bool ok, const char *step) {
    if (ok) return;
    fprintf(stderr, "%s: %s\n", step, error.message);
    exit(EXIT_FAILURE);
}
