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

/* Whether a daemon that has left an endpoint is expected back. The lock beside an ipc socket, PATH.lock, says so: it is
 * empty unless "kmoe stop" has marked it. systemd removes its folder at a stop, and keeps it through a restart. */
enum endpoint_outlook { OUTLOOK_UNKNOWN, OUTLOOK_MAY_RETURN, OUTLOOK_STOPPED };
enum endpoint_outlook endpoint_outlook(const char *endpoint);
/* Sets or clears that mark, if there is a lock and this user may. */
void endpoint_mark_stopped(const char *endpoint, bool stopped);

/* The lock of the socket at `path`. */
struct lock_path {
    char text[sizeof(struct endpoint) + 8];
};
struct lock_path endpoint_lock_path(const char *path);

/* For a client: the first live one of this user's default endpoints and the system's. With none, one that is denied,
 * or else this user's. A client that waits for a daemon asks again while the answer is ENDPOINT_ABSENT. */
enum endpoint_state endpoint_find(struct endpoint *endpoint);
