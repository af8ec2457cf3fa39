/* Starting a daemon in the background, and watching one load. */
#pragma once

#include "client/cli/places.h"
#include "client/lib/kmoe.h"

/* Shows the load's progress, and returns once the daemon is ready. Unlike kmoe_wait, it fails if there is none. */
bool await_daemon(struct kmoe *client, struct error *error);

enum launch_result {
    LAUNCH_FAILED,
    LAUNCH_READY,
    LAUNCH_OVERTAKEN, /* another daemon got to the endpoint first, and this one has ended */
};

/* Starts the kmoed beside this program, at the client's endpoint, and returns once it is ready. It outlives this
 * program and its terminal, unless the wait is interrupted. `flags` end with a NULL, and `*log` becomes its log. Once
 * it is ready, the client's last status is that daemon's. */
enum launch_result launch_daemon(struct kmoe *client, const char *model, char *const *flags, struct path *log,
                                 struct error *error);
