/* A ROUTER socket that drops nothing.
 *
 * There are no heartbeats. A client that has only stopped reading would miss its pings and lose its replies, and the
 * kernel reports a dead one: at once on this machine, and through TCP's keep-alives on another. */
#include "daemon/server/transport.h"

#include <stdlib.h>

#include "daemon/server/admission.h"
#include "proto/support/log.h"

/* Messages that ZeroMQ itself queues for a connection, each way. A message of logits is 1 MiB. */
enum { SEND_QUEUE = 32, RECEIVE_QUEUE = 16 };

/* Connections that wait to be accepted. The kernel lowers it to net.core.somaxconn. */
enum { LISTEN_BACKLOG = 16384 };

enum { LINGER_MILLISECONDS = 200, KEEPALIVE_SECONDS = 30 };

struct held {
    STAILQ_ENTRY(held) link;
    zmq_msg_t message;
};

struct backlog {
    LIST_ENTRY(backlog) link;
    struct peer peer;
    STAILQ_HEAD(, held) messages;
    int64_t bytes;
};

static bool set_option(void *socket, int option, int value) {
    return !zmq_setsockopt(socket, option, &value, sizeof value);
}

static bool listen_on(struct transport *transport, const char *endpoint, const struct access *access,
                      struct error *error) {
    struct listener *listener = &transport->listeners[transport->listener_count++];
    if (!listener_open(listener, transport->socket, endpoint, access, error)) return false;
    admission_guard(listener->endpoint.text, transport->authentication.socket);
    return true;
}

/* An endpoint keeps the options that the socket had when it was bound. So those of ipc get no keys. */
static bool listen_on_all(struct transport *transport, const struct access *access, struct error *error) {
    const struct option_list *endpoints = &access->endpoints;
    bool ok = endpoints->count || listen_on(transport, NULL, access, error);
    for (int i = 0; ok && i < endpoints->count; i++)
        if (endpoint_path(endpoints->items[i])) ok = listen_on(transport, endpoints->items[i], access, error);
    if (ok && access->secret_key)
        ok = authentication_open(&transport->authentication, transport->context, transport->socket, access->secret_key,
                                 access->allowed_keys, error);
    for (int i = 0; ok && i < endpoints->count; i++)
        if (!endpoint_path(endpoints->items[i])) ok = listen_on(transport, endpoints->items[i], access, error);
    return ok;
}

bool transport_open(struct transport *transport, const struct access *access, struct error *error) {
    admission_start();
    transport->context = zmq_ctx_new();
    void *socket = transport->socket = transport->context ? zmq_socket(transport->context, ZMQ_ROUTER) : NULL;
    int64_t max = MAX_REQUEST_BYTES;
    size_t size = sizeof transport->descriptor;
    if (!socket || !set_option(socket, ZMQ_ROUTER_MANDATORY, 1) || !set_option(socket, ZMQ_SNDHWM, SEND_QUEUE) ||
        !set_option(socket, ZMQ_RCVHWM, RECEIVE_QUEUE) || !set_option(socket, ZMQ_LINGER, LINGER_MILLISECONDS) ||
        !set_option(socket, ZMQ_TCP_KEEPALIVE, 1) || !set_option(socket, ZMQ_TCP_KEEPALIVE_IDLE, KEEPALIVE_SECONDS) ||
        !set_option(socket, ZMQ_TCP_KEEPALIVE_INTVL, KEEPALIVE_SECONDS / 3) ||
        !set_option(socket, ZMQ_BACKLOG, LISTEN_BACKLOG) || zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &max, sizeof max) ||
        zmq_getsockopt(socket, ZMQ_FD, &transport->descriptor, &size))
        return fail(error, "cannot make a ZeroMQ socket: %s", zmq_strerror(errno));
    return listen_on_all(transport, access, error);
}

static int64_t held_bytes(const struct held *held) {
    return (int64_t)(sizeof *held + zmq_msg_size(&held->message));
}

static void drop_first(struct backlog *backlog) {
    struct held *held = STAILQ_FIRST(&backlog->messages);
    STAILQ_REMOVE_HEAD(&backlog->messages, link);
    zmq_msg_close(&held->message);
    free(held);
}

static void drop_backlog(struct backlog *backlog) {
    while (!STAILQ_EMPTY(&backlog->messages)) drop_first(backlog);
    LIST_REMOVE(backlog, link);
    free(backlog);
}

void transport_close(struct transport *transport) {
    for (struct backlog *backlog = LIST_FIRST(&transport->backlogs), *next; backlog; backlog = next) {
        next = LIST_NEXT(backlog, link);
        drop_backlog(backlog);
    }
    if (transport->socket) zmq_close(transport->socket);
    if (transport->context) zmq_ctx_term(transport->context);
    authentication_close(&transport->authentication);
    for (int i = 0; i < transport->listener_count; i++) listener_close(&transport->listeners[i]);
}

bool transport_receive(struct transport *transport, struct peer *peer, zmq_msg_t *message, int *frames) {
    int size = zmq_recv(transport->socket, peer->bytes, sizeof peer->bytes, ZMQ_DONTWAIT);
    if (size < 0) return false;
    /* A peer that is not ZeroMQ's own may send a longer id. Cut short, it matches no connection, and gets no reply. */
    peer->size = size < UINT8_MAX ? size : UINT8_MAX;
    *frames = 0;
    while (zmq_msg_recv(message, transport->socket, ZMQ_DONTWAIT) >= 0) {
        ++*frames;
        if (!zmq_msg_more(message)) break;
    }
    admission_note_request(zmq_msg_get(message, ZMQ_SRCFD));
    return true;
}

/* The routing id's frame alone can fail: once it is taken, so is the body. */
static enum peer_state try_send(struct transport *transport, const struct peer *peer, zmq_msg_t *message) {
    if (zmq_send(transport->socket, peer->bytes, peer->size, ZMQ_SNDMORE | ZMQ_DONTWAIT) < 0)
        return errno == EHOSTUNREACH ? PEER_GONE : PEER_CONGESTED;
    while (zmq_msg_send(message, transport->socket, ZMQ_DONTWAIT) < 0 && errno == EINTR) continue;
    return PEER_FLOWING;
}

static struct backlog *find_backlog(const struct transport *transport, const struct peer *peer) {
    struct backlog *backlog;
    LIST_FOREACH(backlog, &transport->backlogs, link) {
        if (peer_equal(&backlog->peer, peer)) break;
    }
    return backlog;
}

static bool hold(struct transport *transport, struct backlog *backlog, const struct peer *peer, zmq_msg_t *message) {
    struct held *held = malloc(sizeof *held);
    if (!held) return false;
    if (!backlog) {
        backlog = calloc(1, sizeof *backlog);
        if (!backlog) {
            free(held);
            return false;
        }
        backlog->peer = *peer;
        STAILQ_INIT(&backlog->messages);
        LIST_INSERT_HEAD(&transport->backlogs, backlog, link);
    }
    zmq_msg_init(&held->message);
    zmq_msg_move(&held->message, message);
    STAILQ_INSERT_TAIL(&backlog->messages, held, link);
    bool was_congested = backlog->bytes > CONGESTED_BYTES;
    backlog->bytes += held_bytes(held);
    if (!was_congested && backlog->bytes > CONGESTED_BYTES) transport->changed(transport->owner, peer, PEER_CONGESTED);
    return true;
}

void transport_send(struct transport *transport, const struct peer *peer, zmq_msg_t *message) {
    struct backlog *backlog = find_backlog(transport, peer);
    enum peer_state state = backlog ? PEER_CONGESTED : try_send(transport, peer, message);
    if (state == PEER_CONGESTED && !hold(transport, backlog, peer, message)) {
        log_warning("out of memory for a client's replies; its requests are cancelled");
        state = PEER_GONE;
    }
    if (state == PEER_GONE) transport->changed(transport->owner, peer, PEER_GONE);
    zmq_msg_close(message);
}

static void flush_backlog(struct transport *transport, struct backlog *backlog) {
    bool was_congested = backlog->bytes > CONGESTED_BYTES;
    enum peer_state state = PEER_FLOWING;
    while (state == PEER_FLOWING && !STAILQ_EMPTY(&backlog->messages)) {
        struct held *held = STAILQ_FIRST(&backlog->messages);
        int64_t bytes = held_bytes(held);
        state = try_send(transport, &backlog->peer, &held->message);
        if (state != PEER_FLOWING) break;
        backlog->bytes -= bytes;
        drop_first(backlog);
    }
    if (state == PEER_GONE)
        transport->changed(transport->owner, &backlog->peer, PEER_GONE);
    else if (was_congested && backlog->bytes <= CONGESTED_BYTES)
        transport->changed(transport->owner, &backlog->peer, PEER_FLOWING);
    if (state != PEER_CONGESTED) drop_backlog(backlog);
}

void transport_flush(struct transport *transport) {
    for (struct backlog *backlog = LIST_FIRST(&transport->backlogs), *next; backlog; backlog = next) {
        next = LIST_NEXT(backlog, link);
        flush_backlog(transport, backlog);
    }
}

int64_t transport_backlog_bytes(const struct transport *transport, const struct peer *peer) {
    const struct backlog *backlog = find_backlog(transport, peer);
    return backlog ? backlog->bytes : 0;
}

bool transport_has_input(struct transport *transport) {
    int events = 0;
    size_t size = sizeof events;
    return !zmq_getsockopt(transport->socket, ZMQ_EVENTS, &events, &size) && events & ZMQ_POLLIN;
}
