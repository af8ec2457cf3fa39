/* Accepts connections for libmicrohttpd, and closes those whose clients are too slow. When all places are taken, new
 * connections wait in the listen queue, and the client that has kept the gateway waiting longest makes room. */
#pragma once

#include <microhttpd.h>

#include "proto/support/error.h"

enum connection_phase {
    PHASE_IDLE,      /* between requests, or sending an answer that holds no quota. It may have to make room */
    PHASE_RECEIVING, /* a request's headers or body. Likewise, and the client is told why */
    PHASE_WORKING,   /* the client waits for the gateway, so there is no deadline */
    PHASE_SENDING,   /* the client has the idle timeout to read each block */
};

struct acceptor;

/* It borrows both descriptors. `stopping` is an eventfd that ends its thread. NULL if memory is short. */
struct acceptor *acceptor_create(int listener, int stopping, int capacity, int idle_seconds);
/* Sets errno if it fails. */
bool acceptor_start(struct acceptor *acceptor, struct MHD_Daemon *daemon);
void acceptor_join(struct acceptor *acceptor);
/* After the daemon has stopped. */
void acceptor_free(struct acceptor *acceptor);

/* For MHD_OPTION_NOTIFY_CONNECTION, with the acceptor as its context. */
void acceptor_notify(void *context, struct MHD_Connection *connection, void **own,
                     enum MHD_ConnectionNotificationCode code);

int acceptor_connections(struct acceptor *acceptor);
bool acceptor_is_full(struct acceptor *acceptor);

/* Starts the phase's clock. False if the connection has been closed, and so nothing more may be written to it. */
bool acceptor_enter(struct acceptor *acceptor, struct MHD_Connection *connection, enum connection_phase phase);
/* So many bytes of a body have come, which earns the client time. */
void acceptor_credit(struct acceptor *acceptor, struct MHD_Connection *connection, size_t bytes);
