/* Starting a daemon in the background, and watching one load. */
#pragma once

#include "client/lib/kmoe.h"
#include "proto/support/error.h"

/* Shows the load's progress, and returns once the daemon is ready. Unlike kmoe_wait, it fails if there is none. */
bool await_daemon(struct kmoe *client, struct error *error);

/* Starts the kmoed beside this program, at the client's endpoint, and returns once it is ready. It outlives this
 * program and its terminal, unless the wait is interrupted. */
bool launch_daemon(struct kmoe *client, const char *model, char *const *flags, int flag_count, struct error *error);
