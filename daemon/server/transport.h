/* A ROUTER socket that drops nothing: what a client is not ready for waits in a backlog. Threads may take turns at it,
 * under one lock. */
#pragma once

#include <stdint.h>
#include <string.h>
#include <sys/queue.h>
#include <zmq.h>

#include "daemon/server/authentication.h"
#include "daemon/server/listener.h"

enum {
    MAX_REQUEST_BYTES = 16 << 20,
    CONGESTED_BYTES = 64 << 10, /* in a backlog */
};

/* A connection's routing id. */
struct peer {
    uint8_t size;
    uint8_t bytes[UINT8_MAX];
};

static inline bool peer_equal(const struct peer *a, const struct peer *b) {
    return a->size == b->size && !memcmp(a->bytes, b->bytes, a->size);
}

enum peer_state { PEER_FLOWING, PEER_CONGESTED, PEER_GONE };

struct transport {
    void *context, *socket;
    int descriptor; /* readable when transport_receive or transport_flush may have work, but see transport_has_input */
    int listener_count;
    struct listener listeners[MAX_ENDPOINTS]; /* the ipc ones first */
    struct authentication authentication;
    LIST_HEAD(, backlog) backlogs;

    /* Told of each change, from within transport_send and transport_flush. */
    void (*changed)(void *owner, const struct peer *peer, enum peer_state state);
    void *owner;
};

/* The caller has zeroed the transport and set `changed` and `owner`. Either way, call transport_close. */
bool transport_open(struct transport *transport, const struct access *access, struct error *error);

/* Gives messages that are on their way a moment to leave. */
void transport_close(struct transport *transport);

/* Takes the next message into an initialised `message`, or returns false. Of several frames, it keeps the last. */
bool transport_receive(struct transport *transport, struct peer *peer, zmq_msg_t *message, int *frames);

/* Sends the message or keeps it for later, and closes the caller's. It never blocks. */
void transport_send(struct transport *transport, const struct peer *peer, zmq_msg_t *message);

/* Sends as much of each backlog as its client is ready for. */
void transport_flush(struct transport *transport);

int64_t transport_backlog_bytes(const struct transport *transport, const struct peer *peer);

/* Any call on the socket may use up the descriptor's signal. So ask this after the last one: true if a message has
 * come. */
bool transport_has_input(struct transport *transport);

static inline bool transport_has_backlog(const struct transport *transport) {
    return !LIST_EMPTY(&transport->backlogs);
}
