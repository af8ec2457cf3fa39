/* The daemon's side of the protocol: a thread that answers requests and hands jobs to the engine.
 *
 * The engine's thread sends its own replies, under the lock. So a token wakes only ZeroMQ's I/O thread, and this one
 * sleeps through a decode. A failed send is also how the daemon learns that a client has gone. */
#include "daemon/server/server.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/server/admission.h"
#include "daemon/server/requests.h"
#include "daemon/server/shares.h"
#include "daemon/server/status.h"
#include "daemon/server/transport.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"

enum { MAX_PEER_CALLS = 256, MAX_PEER_TOKENS = 1 << 24 };

/* Pausing bounds what jobs add to a backlog. Past this size, a client's new requests add nothing to it either. */
enum { MAX_BACKLOG_BYTES = 128 << 20 };

#define KEEP_ALIVE_SECONDS 1.0
#define MASK_SECONDS 30.0
/* A flush can use up the signal that another client is ready, so backlogs are also tried by the clock. */
#define BACKLOG_RETRY_SECONDS 0.1

/* A request that the engine has. */
struct active_request {
    LIST_ENTRY(active_request) link;
    struct server *server;
    struct peer peer;
    uint64_t id;
    struct job *job;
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
    int call_count;
    struct fair_shares shares; /* of those that have not ended */
    struct peer flooding;      /* the last peer that was told of its full backlog, until it is served again */
    bool draining, shut_down, leaving;
};

static void end_request(struct active_request *active) {
    if (active->ended) return;
    shares_leave(&active->server->shares, active->share);
    active->ended = true;
    active->job->cancelled = true;
    engine_wake(active->server->info.engine);
}

static void peer_changed(void *owner, const struct peer *peer, enum peer_state state) {
    struct server *server = owner;
    struct active_request *active;
    LIST_FOREACH(active, &server->active_requests, link) {
        if (active->ended || !peer_equal(&active->peer, peer)) continue;
        if (state == PEER_GONE) {
            log_debug("the client of request %" PRIu64 " has gone", active->id);
            end_request(active);
        } else {
            active->job->paused = state == PEER_CONGESTED;
            engine_wake(server->info.engine);
        }
    }
}

static void send_error(struct server *server, const struct peer *peer, uint64_t id, Kmoe__Error__Code code,
                       const char *text) {
    zmq_msg_t message;
    if (reply_error(id, code, text, &message))
        transport_send(&server->transport, peer, &message);
    else
        log_warning("out of memory for the reply \"%s\"", text);
}

static void fail_request(struct active_request *active, Kmoe__Error__Code code, const char *text) {
    end_request(active);
    send_error(active->server, &active->peer, active->id, code, text);
}

/* Another thread's send may have taken a signal that was meant for the server's. */
static void unlock_after_sending(struct server *server) {
    bool ring = transport_has_input(&server->transport) || transport_has_backlog(&server->transport);
    pthread_mutex_unlock(&server->lock);
    if (ring) eventfd_write(server->doorbell, 1);
}

static void log_ending(const struct active_request *active, const struct report *report) {
    const struct usage *usage = &report->usage;
    if (report->ending == ENDING_NOT_FINITE)
        log_warning("a request failed on a NaN or an infinity in the logits at position %d", report->position);
    log_debug("request %" PRIu64 " %s: %.3f s queued, %d prompt tokens in %.3f s, %d new in %.3f s", active->id,
              report->ending == ENDING_CANCELLED ? "cancelled" : "done", usage->queue_seconds, usage->prompt_tokens,
              usage->prefill_seconds, usage->generated_tokens, usage->decode_seconds);
}

/* On the engine's thread. */
static void take_report(struct job *job, const struct report *report) {
    struct active_request *active = job->owner;
    struct server *server = active->server;
    bool last = report->ending != ENDING_NONE;
    zmq_msg_t message;
    bool packed = reply_report(active->id, job, report, &message);

    pthread_mutex_lock(&server->lock);
    if (packed && active->ended)
        zmq_msg_close(&message);
    else if (packed)
        transport_send(&server->transport, &active->peer, &message);
    else if (!active->ended)
        fail_request(active, KMOE__ERROR__CODE__INTERNAL, "the daemon is out of memory");
    active->last_reply = clock_seconds();
    if ((report->token_count || report->question) && job->awaits_mask)
        active->mask_deadline = active->last_reply + active->mask_seconds;
    if (last) {
        if (!active->ended) shares_leave(&server->shares, active->share);
        LIST_REMOVE(active, link);
        server->call_count--;
    }
    unlock_after_sending(server);

    if (!last) return;
    log_ending(active, report);
    job_destroy(job);
    free(active);
}

static struct active_request *find_call(struct server *server, const struct peer *peer, uint64_t id) {
    struct active_request *active;
    LIST_FOREACH(active, &server->active_requests, link) {
        if (!active->ended && active->id == id && peer_equal(&active->peer, peer)) break;
    }
    return active;
}

/* At --max-requests, the largest share gives up a request to a smaller one: its newest that is not running, or else its
 * newest. `share` already counts the request that wants room. */
static bool take_room(struct server *server, const struct fair_share *share) {
    const struct fair_share *largest = shares_largest(&server->shares);
    if (largest->requests <= share->requests) return false;
    struct active_request *active, *chosen = NULL;
    LIST_FOREACH(active, &server->active_requests, link) {
        if (!active->ended && active->share == largest && (!chosen || (chosen->job->running && !active->job->running)))
            chosen = active;
    }
    if (chosen)
        fail_request(chosen, KMOE__ERROR__CODE__BUSY,
                     "the daemon is full, and this request gave way to a client with fewer in flight; try again later");
    return chosen;
}

static bool check_room(struct server *server, const struct peer *peer, const struct fair_share *share,
                       const struct job *job, struct refusal *refusal) {
    if (server->shut_down || server->draining) return refuse(refusal, STOPPING, "the daemon is shutting down");
    int count = 0;
    int64_t tokens = 0;
    struct active_request *active;
    LIST_FOREACH(active, &server->active_requests, link) {
        if (active->ended || !peer_equal(&active->peer, peer)) continue;
        count++;
        tokens += active->job->prompt_count;
    }
    if (tokens + job->prompt_count > MAX_PEER_TOKENS)
        return refuse(refusal, BUSY,
                      "this connection has %" PRId64 " prompt tokens in flight; wait for a request to end", tokens);
    if (count >= MAX_PEER_CALLS)
        return refuse(refusal, BUSY, "this connection has %d requests in flight; wait for one to end", count);
    /* A request that has ended holds memory until the pass in progress is over, so those are bounded too. */
    if (server->call_count > 2 * server->max_requests ||
        (server->shares.requests > server->max_requests && !take_room(server, share)))
        return refuse(refusal, BUSY, "the daemon has %d requests in flight; try again later", server->max_requests);
    return true;
}

static bool start_call(struct server *server, const struct peer *peer, const Kmoe__Request *request,
                       const struct daemon_status *info, struct refusal *refusal) {
    struct job *job;
    if (!request_make_job(request, info, &job, refusal)) return false;
    struct active_request *active = malloc(sizeof *active);
    pthread_mutex_lock(&server->lock);
    struct fair_share *share =
        active ? shares_join(&server->shares, peer, request->tenant.data, request->tenant.len) : NULL;
    bool ok = share ? check_room(server, peer, share, job, refusal)
                    : refuse(refusal, INTERNAL, "the daemon is out of memory");
    if (share && !ok) shares_leave(&server->shares, share);
    if (ok) {
        *active = (struct active_request){.server = server,
                                          .peer = *peer,
                                          .id = request->id,
                                          .job = job,
                                          .share = share,
                                          .last_reply = clock_seconds()};
        active->deadline = request->timeout_seconds > 0 ? active->last_reply + request->timeout_seconds : INFINITY;
        double given = job->sampling.mask ? request->generate->mask_timeout_seconds : 0;
        active->mask_seconds = given > 0 ? given : MASK_SECONDS;
        active->mask_deadline = INFINITY;
        LIST_INSERT_HEAD(&server->active_requests, active, link);
        server->call_count++;
        job->report = take_report;
        job->owner = active;
        job->client = share->id;
        job->paused = transport_backlog_bytes(&server->transport, peer) > CONGESTED_BYTES;
        engine_submit(info->engine, job);
    }
    pthread_mutex_unlock(&server->lock);
    if (ok) return true;
    job_destroy(job);
    free(active);
    return false;
}

/* The client hears at once, and need not wait for the pass in progress. */
static bool cancel_call(struct server *server, const struct peer *peer, uint64_t id) {
    pthread_mutex_lock(&server->lock);
    struct active_request *active = find_call(server, peer, id);
    if (active) fail_request(active, KMOE__ERROR__CODE__CANCELLED, "the request was cancelled");
    pthread_mutex_unlock(&server->lock);
    return active;
}

static bool guide_call(struct server *server, const struct peer *peer, const Kmoe__GuideRequest *request) {
    struct refusal refusal;
    pthread_mutex_lock(&server->lock);
    struct active_request *active = find_call(server, peer, request->id);
    if (active && isinf(active->mask_deadline)) {
        fail_request(active, KMOE__ERROR__CODE__INVALID_ARGUMENT,
                     active->job->guide.sends_drafts
                         ? "a mask came that was not due; send one after each proposal"
                         : "a mask came that was not due; send one after each token of a request that had a mask");
    } else if (active && !request_take_guide(request, &server->info, active->job, &refusal)) {
        fail_request(active, refusal.code, refusal.error.message);
    } else if (active) {
        active->mask_deadline = INFINITY;
        active->job->awaits_mask = false;
        engine_wake(server->info.engine);
    }
    pthread_mutex_unlock(&server->lock);
    return active;
}

/* Replies are packed outside the lock, as a tokenizer is megabytes. */
static bool answer(struct server *server, const struct peer *peer, const Kmoe__Request *request,
                   struct refusal *refusal) {
    pthread_mutex_lock(&server->lock);
    struct daemon_status info = server->info;
    struct active_request *twin = find_call(server, peer, request->id);
    /* The client could not tell the two requests' replies apart, so one error ends both. */
    if (twin) end_request(twin);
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
    case KMOE__REQUEST__BODY_DESCRIBE:
        if (!info.vocabulary)
            return refuse(refusal, NOT_READY, "the daemon is still starting; \"kmoe wait\" waits for it");
        packed = reply_description(request->id, &info, request->describe->known_tokenizer_hash, &message);
        break;
    case KMOE__REQUEST__BODY_CANCEL:
        packed = reply_cancelled(request->id, cancel_call(server, peer, request->cancel->id), &message);
        break;
    case KMOE__REQUEST__BODY_GUIDE:
        packed = reply_guided(request->id, guide_call(server, peer, request->guide), &message);
        break;
    default:
        return start_call(server, peer, request, &info, refusal);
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
    send_error(server, peer, 0, KMOE__ERROR__CODE__BUSY,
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
        send_error(server, &peer, request ? request->id : 0, refusal.code, refusal.error.message);
        pthread_mutex_unlock(&server->lock);
    }
    request_free(request);
    zmq_msg_close(&message);
    return received;
}

/* Ends requests whose time is up, and sends Progress for those with no recent reply. Returns the seconds until either
 * is next due. */
static double keep_alive(struct server *server) {
    double now = clock_seconds(), wait = INFINITY;
    struct active_request *active;
    LIST_FOREACH(active, &server->active_requests, link) {
        if (!active->ended && now >= active->deadline)
            fail_request(active, KMOE__ERROR__CODE__DEADLINE_EXCEEDED,
                         active->job->running ? "the request's time ran out before it was done"
                                              : "the request's time ran out in the queue");
        if (!active->ended && now >= active->mask_deadline)
            fail_request(active, KMOE__ERROR__CODE__DEADLINE_EXCEEDED,
                         "the guided request's next mask did not come in time");
        if (active->ended) continue;
        /* A little early, so that requests share their wake-ups. */
        if (now - active->last_reply >= 0.75 * KEEP_ALIVE_SECONDS) {
            active->last_reply = now;
            zmq_msg_t message;
            if (!transport_backlog_bytes(&server->transport, &active->peer) &&
                reply_progress(active->id, active->job, &message))
                transport_send(&server->transport, &active->peer, &message);
        }
        wait = fmin(wait,
                    fmin(active->last_reply + KEEP_ALIVE_SECONDS, fmin(active->deadline, active->mask_deadline)) - now);
    }
    return wait;
}

static void *serve(void *argument) {
    enum { BURST = 64 }; /* the most requests that are read before backlogs and deadlines are seen to */
    struct server *server = argument;
    for (;;) {
        for (int i = 0; i < BURST && serve_one(server); i++) continue;

        pthread_mutex_lock(&server->lock);
        transport_flush(&server->transport);
        double wait = keep_alive(server);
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
        .transport = {.changed = peer_changed, .owner = server},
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

int server_drain(struct server *server) {
    int running = 0;
    struct active_request *active;
    pthread_mutex_lock(&server->lock);
    LIST_FOREACH(active, &server->active_requests, link) {
        if (!active->ended && !active->job->running && !server->draining)
            fail_request(active, KMOE__ERROR__CODE__STOPPING, "the daemon is shutting down");
        running += !active->ended;
    }
    server->draining = true;
    running += transport_has_backlog(&server->transport); /* replies that have yet to be read */
    unlock_after_sending(server);
    return running;
}

void server_shut_down(struct server *server, const char *failure) {
    pthread_mutex_lock(&server->lock);
    if (server->shut_down) {
        pthread_mutex_unlock(&server->lock);
        return;
    }
    server->shut_down = true;
    if (server->info.engine) engine_stop(server->info.engine);
    struct active_request *active;
    LIST_FOREACH(active, &server->active_requests, link) {
        if (active->ended) continue;
        if (failure)
            fail_request(active, KMOE__ERROR__CODE__INTERNAL, failure);
        else
            fail_request(active, KMOE__ERROR__CODE__STOPPING, "the daemon is shutting down");
    }
    unlock_after_sending(server);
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
