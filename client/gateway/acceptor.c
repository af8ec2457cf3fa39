/* Accepts connections, and closes those whose clients are too slow. libmicrohttpd's own timeout starts anew with each
 * byte, and at its limit of connections it closes new ones without a word. */
#include "client/gateway/acceptor.h"

#include <errno.h>
#include <malloc.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "proto/support/clock.h"

#define RECEIVING_SECONDS 20.0       /* for the headers, and the most that a body may fall behind */
#define MIN_BODY_BYTES_A_SECOND 8192 /* a slower body falls behind */
#define GRACE_SECONDS 0.5            /* before a connection may have to make room */
#define TICK_SECONDS 0.1
#define TRIM_SECONDS 1.0

struct client_socket {
    bool used, closed; /* once it is closed, it only waits for libmicrohttpd to let go of it */
    int socket;
    enum connection_phase phase;
    double since; /* the client has kept the gateway waiting from then on */
};

struct acceptor {
    int listener, stopping, capacity, idle_seconds;
    int changes; /* an eventfd: a connection has started or ended */
    struct MHD_Daemon *daemon;
    pthread_t thread;

    pthread_mutex_t lock; /* guards the members below */
    int count;
    /* libmicrohttpd starts a connection in a thread of its own, and says nothing if it fails. So one is handed over at
     * a time, and the next waits for its start, or until this time. */
    double handover_ends;
    bool memory_was_freed;
    struct client_socket clients[]; /* [capacity] */
};

struct acceptor *acceptor_create(int listener, int stopping, int capacity, int idle_seconds) {
    struct acceptor *acceptor = calloc(1, sizeof *acceptor + (size_t)capacity * sizeof *acceptor->clients);
    if (!acceptor) return NULL;
    *acceptor = (struct acceptor){listener, stopping, capacity, idle_seconds,
                                  .changes = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    pthread_mutex_init(&acceptor->lock, NULL);
    return acceptor;
}

void acceptor_free(struct acceptor *acceptor) {
    if (!acceptor) return;
    if (acceptor->changes >= 0) close(acceptor->changes);
    pthread_mutex_destroy(&acceptor->lock);
    free(acceptor);
}

void acceptor_notify(void *context, struct MHD_Connection *connection, void **own,
                     enum MHD_ConnectionNotificationCode code) {
    struct acceptor *acceptor = context;
    pthread_mutex_lock(&acceptor->lock);
    if (code == MHD_CONNECTION_NOTIFY_STARTED) {
        int socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd, place = 0;
        while (place < acceptor->capacity && acceptor->clients[place].used) place++;
        if (place < acceptor->capacity) {
            acceptor->clients[place] = (struct client_socket){true, false, socket, PHASE_RECEIVING, clock_seconds()};
            *own = &acceptor->clients[place];
            acceptor->count++;
        } else {
            shutdown(socket, SHUT_RDWR);
        }
        acceptor->handover_ends = 0;
    } else if (*own) {
        ((struct client_socket *)*own)->used = false;
        acceptor->count--;
        acceptor->memory_was_freed = true;
    }
    pthread_mutex_unlock(&acceptor->lock);
    eventfd_write(acceptor->changes, 1);
}

int acceptor_connections(struct acceptor *acceptor) {
    pthread_mutex_lock(&acceptor->lock);
    int count = acceptor->count;
    pthread_mutex_unlock(&acceptor->lock);
    return count;
}

bool acceptor_is_full(struct acceptor *acceptor) {
    return acceptor_connections(acceptor) == acceptor->capacity;
}

static struct client_socket *client_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

bool acceptor_enter(struct acceptor *acceptor, struct MHD_Connection *connection, enum connection_phase phase) {
    pthread_mutex_lock(&acceptor->lock);
    struct client_socket *client = client_of(connection);
    bool open = client && !client->closed;
    if (open) client->phase = phase, client->since = clock_seconds();
    if (phase == PHASE_IDLE) acceptor->memory_was_freed = true;
    pthread_mutex_unlock(&acceptor->lock);
    return open;
}

void acceptor_credit(struct acceptor *acceptor, struct MHD_Connection *connection, size_t bytes) {
    pthread_mutex_lock(&acceptor->lock);
    struct client_socket *client = client_of(connection);
    if (client) client->since = fmin(clock_seconds(), client->since + (double)bytes / MIN_BODY_BYTES_A_SECOND);
    pthread_mutex_unlock(&acceptor->lock);
}

/* The request's API may not be known yet, so the error has the members that clients of each API read. */
static void close_client(struct client_socket *client, unsigned status, const char *code, const char *message) {
    char body[512];
    int length = snprintf(
        body, sizeof body,
        "{\"type\":\"error\",\"error\":{\"message\":\"%s\",\"type\":\"%s_error\",\"param\":null,\"code\":\"%s\"}}",
        message, code, code);
    if (client->phase == PHASE_RECEIVING)
        dprintf(client->socket,
                "HTTP/1.1 %u %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\nRetry-After: 1\r\n"
                "Connection: close\r\n\r\n%s",
                status, MHD_get_reason_phrase_for(status), length, body);
    shutdown(client->socket, SHUT_RDWR);
    client->closed = true;
}

static void close_overdue(struct acceptor *acceptor, double now) {
    for (struct client_socket *client = acceptor->clients; client < acceptor->clients + acceptor->capacity; client++) {
        double limit = fmin(acceptor->idle_seconds, client->phase == PHASE_RECEIVING ? RECEIVING_SECONDS : INFINITY);
        if (client->used && !client->closed && client->phase != PHASE_WORKING && now - client->since > limit)
            close_client(client, 408, "timeout", "the request's headers or body came too slowly; send it again");
    }
}

static void make_room(struct acceptor *acceptor, double now) {
    struct client_socket *slowest = NULL;
    for (struct client_socket *client = acceptor->clients; client < acceptor->clients + acceptor->capacity; client++)
        if (client->used && !client->closed && client->phase <= PHASE_RECEIVING &&
            client->since < (slowest ? slowest->since : now - GRACE_SECONDS))
            slowest = client;
    if (slowest)
        close_client(slowest, 503, "overloaded",
                     "the gateway has too many connections, and this request had not arrived; try again later");
}

/* Takes a connection from the listen queue, or makes room for it. */
static void serve_queue(struct acceptor *acceptor, double now) {
    pthread_mutex_lock(&acceptor->lock);
    bool busy = now < acceptor->handover_ends, full = acceptor->count == acceptor->capacity;
    if (!busy && full) make_room(acceptor, now);
    if (!busy && !full) acceptor->handover_ends = now + 1;
    pthread_mutex_unlock(&acceptor->lock);
    if (busy || full) return;
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    int socket = accept4(acceptor->listener, (struct sockaddr *)&address, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket < 0 || !MHD_add_connection(acceptor->daemon, socket, (struct sockaddr *)&address, size)) {
        pthread_mutex_lock(&acceptor->lock);
        acceptor->handover_ends = 0;
        pthread_mutex_unlock(&acceptor->lock);
    }
}

static void *run(void *context) {
    struct acceptor *acceptor = context;
    double next_tick = 0, next_trim = 0;
    for (bool listening = true, idle = true;;) {
        struct pollfd watched[] = {{.fd = acceptor->stopping, .events = POLLIN},
                                   {.fd = acceptor->changes, .events = POLLIN},
                                   {.fd = listening ? acceptor->listener : -1, .events = POLLIN}};
        poll(watched, 3, idle && listening ? -1 : (int)(TICK_SECONDS * 1e3));
        if (watched[0].revents) return NULL;
        if (watched[1].revents) eventfd_read(acceptor->changes, &(eventfd_t){0});
        double now = clock_seconds();
        /* After each try, the queue waits for a connection to start or end, or for a tick. */
        listening = !watched[2].revents;
        if (watched[2].revents) serve_queue(acceptor, now);
        idle = false;
        if (now < next_tick) continue;
        next_tick = now + TICK_SECONDS;
        pthread_mutex_lock(&acceptor->lock);
        close_overdue(acceptor, now);
        bool trims = acceptor->memory_was_freed && now >= next_trim;
        if (trims) acceptor->memory_was_freed = false, next_trim = now + TRIM_SECONDS;
        idle = !acceptor->count && !acceptor->memory_was_freed;
        pthread_mutex_unlock(&acceptor->lock);
        if (trims) malloc_trim(0); /* free() alone keeps the pages of small blocks */
    }
}

bool acceptor_start(struct acceptor *acceptor, struct MHD_Daemon *daemon) {
    acceptor->daemon = daemon;
    return acceptor->changes >= 0 && !(errno = pthread_create(&acceptor->thread, NULL, run, acceptor));
}

void acceptor_join(struct acceptor *acceptor) {
    pthread_join(acceptor->thread, NULL);
}
