/* A connection's waits, for room and for its exchange, during which it notices a client that leaves. */
#include <errno.h>
#include <math.h>
#include <poll.h>

#include "client/gateway/call.h"
#include "proto/support/clock.h"

#define FIRST_PROBE_SECONDS 0.25
#define RETRY_SECONDS 0.02
#define MONITOR_WAIT_SECONDS 5.0

/* TCP shows the same end of input for a client that has left and for one that has only shut its sending side. Only the
 * first resets the connection when it gets a byte. Every response starts with the same bytes, so those go out early, at
 * doubling intervals. After them there is TCP's keep-alive, and a stream has keep-alives of its own. */
static bool may_probe(const struct http_call *call) {
    return call->half_closed && !call->committed && call->probes < strlen(STATUS_LINE_START) &&
           action_takes_body(call->exchange.admission.action);
}

static void probe(struct http_call *call) {
    call->probes += send(call->socket, &STATUS_LINE_START[call->probes], 1, MSG_NOSIGNAL) == 1;
    call->direct = call->direct || call->probes;
    call->next_probe = clock_seconds() + ldexp(FIRST_PROBE_SECONDS, (int)call->probes);
}

/* Waits at most so long. It may return NEWS_NONE sooner. */
static enum news watch(struct http_call *call, double seconds) {
    if (may_probe(call) && clock_seconds() >= call->next_probe) probe(call);
    if (may_probe(call)) seconds = fmax(0, fmin(seconds, call->next_probe - clock_seconds()));
    struct pollfd watched[] = {{.fd = call->socket, .events = call->half_closed ? 0 : POLLRDHUP},
                               {.fd = call->exchange.running ? call->exchange.stream[0] : -1, .events = POLLIN},
                               {.fd = call->interrupted ? -1 : call->server->stopping, .events = POLLIN}};
    if (poll(watched, 3, isinf(seconds) ? -1 : (int)ceil(seconds * 1e3)) < 0 && errno != EINTR) return NEWS_CLIENT_LEFT;
    if (watched[0].revents & ~POLLRDHUP) return NEWS_CLIENT_LEFT;
    if (watched[0].revents) call->half_closed = true, call->next_probe = clock_seconds() + FIRST_PROBE_SECONDS;
    if (watched[2].revents) {
        call->interrupted = true;
        if (call->exchange.running) exchange_interrupt(&call->exchange);
    }
    return !watched[1].revents ? NEWS_NONE : watched[1].revents & POLLIN ? NEWS_BYTES : NEWS_END;
}

enum news call_await_exchange(struct http_call *call) {
    enum news news = call_enter(call, PHASE_WORKING) ? NEWS_NONE : NEWS_CLIENT_LEFT;
    while (!news) news = watch(call, INFINITY);
    return news;
}

/* Takes a place among the requests, and then both memory and a thread or neither, so that no request holds the one
 * that another waits for. Returns what is lacking, or
 * RESOURCE_COUNT. Part of the memory is left for requests that turn out to need more than they reserved. A key
 * that holds none waits only for what is certain, or a busier key could keep it waiting for ever. */
static enum resource reserve(struct claim *claim, enum resource threads, struct memory_estimate bytes) {
    if (threads == RESOURCE_GENERATIONS && !claim_set(claim, RESOURCE_REQUESTS, 1, 0)) return RESOURCE_REQUESTS;
    if (!claim_set(claim, RESOURCE_WORK_BYTES, bytes.likely, claim_ceiling(claim, RESOURCE_WORK_BYTES) / 8) &&
        (claim_key_total(claim, RESOURCE_WORK_BYTES) || !claim_set(claim, RESOURCE_WORK_BYTES, bytes.certain, 0)))
        return RESOURCE_WORK_BYTES;
    if (claim_set(claim, threads, 1, 0)) return RESOURCE_COUNT;
    claim_set(claim, RESOURCE_WORK_BYTES, 0, 0);
    return threads;
}

enum news call_start_exchange(struct http_call *call) {
    struct daemon_exchange *exchange = &call->exchange;
    bool for_model = action_takes_body(exchange->admission.action);
    /* The others need no key, or no quota, so until they run they may have to make room. */
    if (for_model && !call_enter(call, PHASE_WORKING)) return NEWS_CLIENT_LEFT;
    struct memory_estimate bytes = {0};
    if (for_model && !claim_set(&exchange->claim, RESOURCE_REQUESTS, 1, 0) && !claim_key_fits(&exchange->claim))
        return claim_refuse(&exchange->claim, RESOURCE_REQUESTS, 1, &exchange->fault), NEWS_END;
    if (for_model && !exchange_estimate(exchange, &bytes)) return NEWS_END;
    double end = clock_seconds() + (for_model ? call->server->settings.idle_seconds : MONITOR_WAIT_SECONDS);
    enum resource lacking, threads = for_model ? RESOURCE_GENERATIONS : RESOURCE_MONITORS;
    while ((lacking = reserve(&exchange->claim, threads, bytes)) != RESOURCE_COUNT) {
        if (watch(call, RETRY_SECONDS)) return NEWS_CLIENT_LEFT;
        if (call->interrupted) return fault_from_result(&exchange->fault, KMOE_CANCELLED, ""), NEWS_END;
        if (clock_seconds() > end) return claim_refuse(&exchange->claim, lacking, 1, &exchange->fault), NEWS_END;
    }
    return exchange_start(exchange) ? NEWS_NONE : NEWS_END;
}
