/* The requests that the engine has: their admission, their replies, their deadlines and their end. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "daemon/server/state.h"
#include "proto/support/clock.h"

enum { MAX_PEER_REQUESTS = 256, MAX_PEER_TOKENS = 1 << 24 };

#define KEEP_ALIVE_SECONDS 1.0
#define MASK_SECONDS 30.0

void active_end(struct active_request *active) {
    if (active->ended) return;
    shares_leave(&active->server->shares, active->share);
    active->ended = true;
    active->job->cancelled = true;
    engine_wake(active->server->info.engine);
}

void active_peer_changed(void *owner, const struct peer *peer, enum peer_state state) {
    struct server *server = owner;
    struct active_request *active;
    LIST_FOREACH(active, &server->active_requests, link) {
        if (active->ended || !peer_equal(&active->peer, peer)) continue;
        if (state == PEER_GONE) {
            log_debug("the client of request %" PRIu64 " has gone", active->id);
            active_end(active);
        } else {
            active->job->paused = state == PEER_CONGESTED;
            engine_wake(server->info.engine);
        }
    }
}

void active_fail(struct active_request *active, Kmoe__Error__Code code, const char *text) {
    active_end(active);
    server_send_error(active->server, &active->peer, active->id, code, text);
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
        active_fail(active, KMOE__ERROR__CODE__INTERNAL, "the daemon is out of memory");
    active->last_reply = clock_seconds();
    if ((report->token_count || report->question) && job->awaits_mask)
        active->mask_deadline = active->last_reply + active->mask_seconds;
    if (last) {
        if (!active->ended) shares_leave(&server->shares, active->share);
        LIST_REMOVE(active, link);
        server->active_count--;
    }
    server_unlock_after_sending(server);

    if (!last) return;
    log_ending(active, report);
    job_destroy(job);
    free(active);
}

struct active_request *active_find(struct server *server, const struct peer *peer, uint64_t id) {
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
        active_fail(chosen, KMOE__ERROR__CODE__BUSY,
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
        tokens += active->tokens;
    }
    if (tokens + job->count > MAX_PEER_TOKENS)
        return refuse(refusal, BUSY,
                      "this connection has %" PRId64 " prompt tokens in flight; wait for a request to end", tokens);
    if (count >= MAX_PEER_REQUESTS)
        return refuse(refusal, BUSY, "this connection has %d requests in flight; wait for one to end", count);
    /* A request that has ended holds memory until the pass in progress is over, so those are bounded too. */
    if (server->active_count > 2 * server->max_requests ||
        (server->shares.requests > server->max_requests && !take_room(server, share)))
        return refuse(refusal, BUSY, "the daemon has %d requests in flight; try again later", server->max_requests);
    return true;
}

bool active_start(struct server *server, const struct peer *peer, const Kmoe__Request *request,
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
                                          .tokens = job->count,
                                          .share = share,
                                          .last_reply = clock_seconds()};
        active->deadline = request->timeout_seconds > 0 ? active->last_reply + request->timeout_seconds : INFINITY;
        double given = job->sampling.mask ? request->generate->mask_timeout_seconds : 0;
        active->mask_seconds = given > 0 ? given : MASK_SECONDS;
        active->mask_deadline = INFINITY;
        LIST_INSERT_HEAD(&server->active_requests, active, link);
        server->active_count++;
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

bool active_cancel(struct server *server, const struct peer *peer, uint64_t id) {
    pthread_mutex_lock(&server->lock);
    struct active_request *active = active_find(server, peer, id);
    if (active) active_fail(active, KMOE__ERROR__CODE__CANCELLED, "the request was cancelled");
    pthread_mutex_unlock(&server->lock);
    return active;
}

bool active_guide(struct server *server, const struct peer *peer, const Kmoe__GuideRequest *request) {
    struct refusal refusal;
    pthread_mutex_lock(&server->lock);
    struct active_request *active = active_find(server, peer, request->id);
    if (active && isinf(active->mask_deadline)) {
        active_fail(active, KMOE__ERROR__CODE__INVALID_ARGUMENT,
                    active->job->guide.sends_drafts
                        ? "a mask came that was not due; send one after each proposal"
                        : "a mask came that was not due; send one after each token of a request that had a mask");
    } else if (active && !request_take_guide(request, &server->info, active->job, &refusal)) {
        active_fail(active, refusal.code, refusal.error.message);
    } else if (active) {
        active->mask_deadline = INFINITY;
        active->job->awaits_mask = false;
        engine_wake(server->info.engine);
    }
    pthread_mutex_unlock(&server->lock);
    return active;
}

double active_keep_alive(struct server *server) {
    double now = clock_seconds(), wait = INFINITY;
    struct active_request *active;
    LIST_FOREACH(active, &server->active_requests, link) {
        if (!active->ended && now >= active->deadline)
            active_fail(active, KMOE__ERROR__CODE__DEADLINE_EXCEEDED,
                        active->job->running ? "the request's time ran out before it was done"
                                             : "the request's time ran out in the queue");
        if (!active->ended && now >= active->mask_deadline)
            active_fail(active, KMOE__ERROR__CODE__DEADLINE_EXCEEDED,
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
