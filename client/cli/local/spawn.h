/* Starting the kmoed that is beside this program. */
#pragma once

#include <sys/types.h>

#include "proto/support/error.h"

/* Its arguments are `own` and then `flags`, each up to a NULL; `flags` may be NULL. It writes to `output` and `log`.
 * One that is `detached` has a session of its own, and inherits no other descriptor. */
bool spawn_kmoed(const char *const *own, char *const *flags, int output, int log, bool detached, pid_t *pid,
                 struct error *error);
