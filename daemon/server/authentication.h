/* Admits to the TCP endpoints only the clients whose CURVE keys are listed. */
#pragma once

#include <pthread.h>

#include "proto/support/error.h"

struct authentication {
    const char *allowed_keys; /* the file's path */
    void *socket;             /* NULL unless the thread runs */
    pthread_t thread;
    double last_warning;
};

/* Starts the thread that ZeroMQ asks about each handshake, and has `router`'s later endpoints use CURVE. */
bool authentication_open(struct authentication *authentication, void *context, void *router, const char *secret_key,
                         const char *allowed_keys, struct error *error);

/* After zmq_ctx_shutdown or zmq_ctx_term. */
void authentication_close(struct authentication *authentication);
