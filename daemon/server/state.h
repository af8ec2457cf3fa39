/* The server, as its two files share it. */
#pragma once

#include <pthread.h>
#include <sys/eventfd.h>

#include "daemon/server/requests.h"
#include "daemon/server/server.h"
#include "daemon/server/shares.h"
#include "daemon/server/status.h"
#include "daemon/server/transport.h"
#include "proto/support/log.h"

/* A request that the engine has. */
struct active_request {
    LIST_ENTRY(active_request) link;
    struct server *server;
    struct peer peer;
    uint64_t id;
    struct job *job;
    int tokens;               /* that came with the request */
    struct fair_share *share; /* until it has ended */
    double last_reply, deadline;
    double mask_seconds, mask_deadline; /* the latter is infinite unless a mask is due */
    bool ended; /* for the client, which gets no more replies; the engine may still have the job */
};

struct server {
    pthread_t thread;
    int doorbell; /* an eventfd that wakes the thread */
    double started;
    int max_requests;
    char endpoints[1024];

    pthread_mutex_t lock; /* guards what follows */
    struct transport transport;
    struct daemon_status info;
    LIST_HEAD(, active_request) active_requests; /* the newest first */
    int active_count;
    struct fair_shares shares; /* of those that have not ended */
    struct peer flooding;      /* the last peer that was told of its full backlog, until it is served again */
    bool draining, shut_down, leaving;
    enum departure departure;
};

static inline void server_send_error(struct server *server, const struct peer *peer, uint64_t id,
                                     Kmoe__Error__Code code, const char *text) {
    zmq_msg_t message;
    if (reply_error(id, code, text, server->departure, &message))
        transport_send(&server->transport, peer, &message);
    else
        log_warning("out of memory for the reply \"%s\"", text);
}

/* Another thread's send may have taken a signal that was meant for the server's. */
static inline void server_unlock_after_sending(struct server *server) {
    bool ring = transport_has_input(&server->transport) || transport_has_backlog(&server->transport);
    pthread_mutex_unlock(&server->lock);
    if (ring) eventfd_write(server->doorbell, 1);
}

/* active_requests.c. These need the lock. */
void active_end(struct active_request *active);
void active_fail(struct active_request *active, Kmoe__Error__Code code, const char *text);
struct active_request *active_find(struct server *server, const struct peer *peer, uint64_t id);
/* Ends requests whose time is up, and sends Progress for those with no recent reply. Returns the seconds until either
 * is next due. */
double active_keep_alive(struct server *server);
void active_peer_changed(void *owner, const struct peer *peer, enum peer_state state);

/* These take it. */
bool active_start(struct server *server, const struct peer *peer, const Kmoe__Request *request,
                  const struct daemon_status *info, struct refusal *refusal);
/* The client hears at once, and need not wait for the pass in progress. */
bool active_cancel(struct server *server, const struct peer *peer, uint64_t id);
bool active_guide(struct server *server, const struct peer *peer, const Kmoe__GuideRequest *request);
