/* Where the daemon listens unless told otherwise, and how a client finds it. */
#pragma once

#include "proto/support/error.h"

#define SYSTEM_ENDPOINT "ipc:///run/kmoe/kmoed.sock"

struct endpoint {
    char text[512];
};

/* The file of an ipc endpoint, or NULL for another kind. */
const char *endpoint_path(const char *endpoint);

/* For the daemon: kmoed.sock in the service's runtime directory, $XDG_RUNTIME_DIR/kmoe or /tmp/kmoe-UID. Makes the
 * folder, and refuses one that another user could write to. */
bool endpoint_make_default(struct endpoint *endpoint, struct error *error);

enum endpoint_state {
    ENDPOINT_ABSENT,  /* nothing listens there */
    ENDPOINT_LIVE,    /* something does */
    ENDPOINT_DENIED,  /* this user may not use the socket */
    ENDPOINT_UNKNOWN, /* not an ipc endpoint */
};

/* Tells at once what ZeroMQ never does: whether an ipc endpoint has a listener. */
enum endpoint_state endpoint_probe(const char *endpoint);

/* For a client: the first live one of this user's default endpoints and the system's. With none, one that is denied,
 * or else this user's. A client that waits for a daemon asks again while the answer is ENDPOINT_ABSENT. */
enum endpoint_state endpoint_find(struct endpoint *endpoint);
