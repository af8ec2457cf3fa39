/* The daemon's side of the protocol: a thread that answers requests and hands jobs to the engine.
 *
 * The engine's thread sends its own replies, under the lock. So a token wakes only ZeroMQ's I/O thread, and this one
 * sleeps through a decode. A failed send is also how the daemon learns that a client has gone. */
#include "daemon/server/server.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/server/admission.h"
#include "daemon/server/state.h"
#include "proto/support/clock.h"

/* Pausing bounds what jobs add to a backlog. Past this size, a client's new requests add nothing to it either. */
enum { MAX_BACKLOG_BYTES = 128 << 20 };

/* A flush can use up the signal that another client is ready, so backlogs are also tried by the clock. */
#define BACKLOG_RETRY_SECONDS 0.1

/* Replies are packed outside the lock, as a tokenizer is megabytes. */
static bool answer(struct server *server, const struct peer *peer, const Kmoe__Request *request,
                   struct refusal *refusal) {
    pthread_mutex_lock(&server->lock);
    struct daemon_status info = server->info;
    info.stopping = server->departure != DEPARTURE_NONE;
    struct active_request *twin = active_find(server, peer, request->id);
    /* The client could not tell the two requests' replies apart, so one error ends both. */
    if (twin) active_end(twin);
    pthread_mutex_unlock(&server->lock);
    if (twin)
        return refuse(refusal, INVALID_ARGUMENT, "two requests in flight have the id %" PRIu64 "; both are ended",
                      request->id);

    zmq_msg_t message;
    bool packed;
    switch (request->body_case) {
    case KMOE__REQUEST__BODY_STATUS:
        packed = reply_status(request->id, &info, clock_seconds() - server->started, request->status->expert_counts,
                              &message);
        break;
    case KMOE__REQUEST__BODY_CLEAR_CACHE:
        if (!info.ready) return refuse(refusal, NOT_READY, "the model is still loading; \"kmoe wait\" waits for it");
        if (info.engine) engine_clear_cache(info.engine);
        packed = reply_status(request->id, &info, clock_seconds() - server->started, false, &message);
        break;
    case KMOE__REQUEST__BODY_DESCRIBE:
        if (!info.vocabulary)
            return refuse(refusal, NOT_READY, "the daemon is still starting; \"kmoe wait\" waits for it");
        packed = reply_description(request->id, &info, request->describe->known_tokenizer_hash, &message);
        break;
    case KMOE__REQUEST__BODY_CANCEL:
        packed = reply_cancelled(request->id, active_cancel(server, peer, request->cancel->id), &message);
        break;
    case KMOE__REQUEST__BODY_GUIDE:
        packed = reply_guided(request->id, active_guide(server, peer, request->guide), &message);
        break;
    default:
        return active_start(server, peer, request, &info, refusal);
    }
    if (!packed) return refuse(refusal, INTERNAL, "the daemon is out of memory");
    pthread_mutex_lock(&server->lock);
    transport_send(&server->transport, peer, &message);
    pthread_mutex_unlock(&server->lock);
    return true;
}

/* True if the peer's backlog is full. The first time, it is told so. */
static bool is_flooding(struct server *server, const struct peer *peer) {
    bool told = peer_equal(&server->flooding, peer);
    int64_t bytes = transport_backlog_bytes(&server->transport, peer);
    if (bytes <= MAX_BACKLOG_BYTES) {
        if (told) server->flooding.size = 0;
        return false;
    }
    if (told) return true;
    server->flooding = *peer;
    log_warning("a client sends requests and reads no replies; it is ignored until it does");
    server_send_error(
        server, peer, 0, KMOE__ERROR__CODE__BUSY,
        "this connection had 128 MiB of unread replies, so its requests from then until now were ignored");
    return true;
}

/* False if no request was there. */
static bool serve_one(struct server *server) {
    struct peer peer;
    zmq_msg_t message;
    zmq_msg_init(&message);
    int frames = 0;
    pthread_mutex_lock(&server->lock);
    bool received = transport_receive(&server->transport, &peer, &message, &frames);
    bool wanted = received && !is_flooding(server, &peer);
    pthread_mutex_unlock(&server->lock);

    struct refusal refusal;
    Kmoe__Request *request = NULL;
    bool ok = !wanted;
    if (wanted && frames != 1)
        ok = refuse(&refusal, MALFORMED, "the message has %d frames; send one, from a DEALER socket", frames);
    else if (wanted)
        ok = request_decode(zmq_msg_data(&message), zmq_msg_size(&message), &request, &refusal) &&
             answer(server, &peer, request, &refusal);
    if (!ok) {
        log_debug("refused a request: %s", refusal.error.message);
        pthread_mutex_lock(&server->lock);
        server_send_error(server, &peer, request ? request->id : 0, refusal.code, refusal.error.message);
        pthread_mutex_unlock(&server->lock);
    }
    request_free(request);
    zmq_msg_close(&message);
    return received;
}

static void *serve(void *argument) {
    enum { BURST = 64 }; /* the most requests that are read before backlogs and deadlines are seen to */
    struct server *server = argument;
    for (;;) {
        for (int i = 0; i < BURST && serve_one(server); i++) continue;

        pthread_mutex_lock(&server->lock);
        transport_flush(&server->transport);
        double wait = active_keep_alive(server);
        if (transport_has_backlog(&server->transport)) wait = fmin(wait, BACKLOG_RETRY_SECONDS);
        if (transport_has_input(&server->transport)) wait = 0;
        bool leaving = server->leaving;
        pthread_mutex_unlock(&server->lock);
        if (leaving) return NULL;

        struct pollfd descriptors[] = {{.fd = server->doorbell, .events = POLLIN},
                                       {.fd = server->transport.descriptor, .events = POLLIN}};
        poll(descriptors, 2, isinf(wait) ? -1 : (int)ceil(wait * 1000));
        eventfd_t rings;
        if (descriptors[0].revents) eventfd_read(server->doorbell, &rings);
    }
}

struct server *server_start(const struct access *access, const struct daemon_status *info, struct error *error) {
    struct server *server = malloc(sizeof *server);
    if (!server) return error_set(error, "out of memory"), NULL;
    *server = (struct server){
        .started = clock_seconds(),
        .max_requests = access->max_requests,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .transport = {.changed = active_peer_changed, .owner = server},
        .info = *info,
        .doorbell = -1,
    };
    if (transport_open(&server->transport, access, error)) {
        for (int i = 0; i < server->transport.listener_count; i++) {
            size_t used = strlen(server->endpoints);
            snprintf(server->endpoints + used, sizeof server->endpoints - used, "%s%s", i ? " and " : "",
                     server->transport.listeners[i].endpoint.text);
        }
        server->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        int cause = server->doorbell < 0 ? errno : pthread_create(&server->thread, NULL, serve, server);
        if (!cause) {
            pthread_setname_np(server->thread, "kmoed-server");
            return server;
        }
        error_set(error, "cannot start the server's thread: %s", strerror(cause));
    }
    server_destroy(server);
    return NULL;
}

const char *server_endpoints(const struct server *server) {
    return server->endpoints;
}

void server_publish(struct server *server, const struct daemon_status *info) {
    pthread_mutex_lock(&server->lock);
    server->info = *info;
    if (info->ready) admission_set_ready();
    if (server->shut_down && info->engine) engine_stop(info->engine);
    pthread_mutex_unlock(&server->lock);
}

void server_announce_stop(struct server *server) {
    for (int i = 0; i < server->transport.listener_count; i++)
        endpoint_mark_stopped(server->transport.listeners[i].endpoint.text, true);
    pthread_mutex_lock(&server->lock);
    if (!server->shut_down) server->departure = DEPARTURE_STOPPED;
    pthread_mutex_unlock(&server->lock);
}

int server_drain(struct server *server) {
    int running = 0;
    struct active_request *active;
    pthread_mutex_lock(&server->lock);
    if (!server->departure) server->departure = DEPARTURE_SIGNALLED;
    LIST_FOREACH(active, &server->active_requests, link) {
        if (!active->ended && !active->job->running && !server->draining)
            active_fail(active, KMOE__ERROR__CODE__STOPPING, "the daemon is shutting down");
        running += !active->ended;
    }
    server->draining = true;
    running += transport_has_backlog(&server->transport); /* replies that have yet to be read */
    server_unlock_after_sending(server);
    return running;
}

void server_shut_down(struct server *server, const char *failure) {
    pthread_mutex_lock(&server->lock);
    if (server->shut_down) {
        pthread_mutex_unlock(&server->lock);
        return;
    }
    server->shut_down = true;
    if (server->departure != DEPARTURE_STOPPED) server->departure = failure ? DEPARTURE_FAILED : DEPARTURE_SIGNALLED;
    if (server->info.engine) engine_stop(server->info.engine);
    struct active_request *active;
    LIST_FOREACH(active, &server->active_requests, link) {
        if (active->ended) continue;
        if (failure)
            active_fail(active, KMOE__ERROR__CODE__INTERNAL, failure);
        else
            active_fail(active, KMOE__ERROR__CODE__STOPPING, "the daemon is shutting down");
    }
    server_unlock_after_sending(server);
}

void server_join(struct server *server) {
    pthread_mutex_lock(&server->lock);
    server->leaving = true;
    pthread_mutex_unlock(&server->lock);
    eventfd_write(server->doorbell, 1);
    pthread_join(server->thread, NULL);
}

void server_destroy(struct server *server) {
    if (!server) return;
    transport_close(&server->transport);
    if (server->doorbell >= 0) close(server->doorbell);
    pthread_mutex_destroy(&server->lock);
    free(server);
}
