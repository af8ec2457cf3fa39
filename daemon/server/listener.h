/* Binding a socket to an endpoint that only the right people can reach, and that no other daemon has. */
#pragma once

#include <sys/stat.h>

#include "daemon/server/access.h"
#include "proto/support/endpoint.h"

struct listener {
    struct endpoint endpoint; /* as bound: with the port that a "*" chose */
    int lock;                 /* held on PATH.lock beside an ipc socket; otherwise -1 */
    struct stat file;         /* that socket's */
};

/* Binds a ZeroMQ socket to `endpoint`, or with NULL to the default. TCP beyond loopback needs keys. Changes the umask
 * for a moment, so no other thread may be making files. */
bool listener_open(struct listener *listener, void *socket, const char *endpoint, const struct access *access,
                   struct error *error);

/* Removes an ipc socket's file, unless another has taken its place. It may be called twice. */
void listener_close(struct listener *listener);
