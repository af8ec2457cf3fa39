/* HTTP, through libmicrohttpd: connections, and each request from its headers to its end. */
#include "client/gateway/server.h"

#include <errno.h>
#include <limits.h>
#include <malloc.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#include "client/gateway/call.h"
#include "client/gateway/counters.h"
#include "client/lib/connection.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"

enum {
    /* Beyond --max-connections: for clients that have yet to send a request, or are being refused. */
    SPARE_CONNECTIONS = 128,
    MONITORS = 8,
    EXCHANGE_DESCRIPTORS = CLONE_DESCRIPTORS + 3, /* its pipe, and one that ZeroMQ has yet to close */
    OWN_DESCRIPTORS = 32 + MONITORS * EXCHANGE_DESCRIPTORS,
    CONNECTION_BYTES = 128 * 1024, /* for a request's headers and the buffers */
    CONNECTION_STACK_BYTES = 256 * 1024,
    MMAP_THRESHOLD_BYTES = 128 * 1024,
};

#define LINGER_SECONDS 2.0
#define CLOSING_SECONDS 0.5

static bool is_stopping(const struct http_server *server) {
    return poll(&(struct pollfd){.fd = server->stopping, .events = POLLIN}, 1, 0) > 0;
}

/* Called with the request's line, so a connection that was kept alive now has the deadline for headers. */
static void *on_request_line(void *context, const char *uri, struct MHD_Connection *connection) {
    (void)uri;
    const struct http_server *server = context;
    acceptor_enter(server->acceptor, connection, PHASE_RECEIVING);
    return NULL;
}

static bool admit(struct http_call *call, const char *method, const char *path) {
    const struct http_server *server = call->server;
    struct daemon_exchange *exchange = &call->exchange;
    const struct request_head head = {
        .method = method,
        .path = path,
        .host = call_header(call, "Host"),
        .origin = call_header(call, "Origin"),
        .authorization = call_header(call, "Authorization"),
        .api_key = call_header(call, "x-api-key"),
        .content_length = call_header(call, "Content-Length"),
        .content_encoding = call_header(call, "Content-Encoding"),
        .anthropic_version = call_header(call, "anthropic-version"),
    };
    const char *experts = MHD_lookup_connection_value(call->connection, MHD_GET_ARGUMENT_KIND, "experts");
    if (!route_admit(&server->gateway->guard, &head, &exchange->admission, &exchange->fault)) return false;
    exchange->expert_counts = exchange->admission.action == ACTION_STATUS && experts && !strcmp(experts, "1");
    exchange->claim.key = exchange->admission.identity.key;
    if (is_stopping(server))
        fault_from_result(&exchange->fault, KMOE_CANCELLED, "");
    else if (action_takes_body(exchange->admission.action) && !claim_set(&exchange->claim, RESOURCE_CONNECTIONS, 1, 0))
        return claim_refuse(&exchange->claim, RESOURCE_CONNECTIONS, 1, &exchange->fault);
    return !exchange->fault.status;
}

static struct http_call *begin_call(struct http_server *server, struct MHD_Connection *connection, const char *method,
                                    const char *path) {
    struct http_call *call = calloc(1, sizeof *call);
    if (!call) return NULL;
    call->server = server;
    call->connection = connection;
    call->socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    call->start = clock_seconds();
    call->head_only = !strcmp(method, "HEAD");
    call->exchange.gateway = server->gateway;
    call->exchange.claim.quotas = server->quotas;
    snprintf(call->line, sizeof call->line, "%.20s %s", method, path);
    server->gateway->counters->in_flight++;
    return call;
}

static bool take_body(struct http_call *call, const char *bytes, size_t size) {
    struct daemon_exchange *exchange = &call->exchange;
    const struct guard *guard = &exchange->gateway->guard;
    if (!guard_body(guard, exchange->body.count + size, &exchange->fault)) return false;
    /* These need no key, so they must not hold memory that others' requests need. */
    if (!action_takes_body(exchange->admission.action))
        return refuse(&exchange->fault, 400, "invalid_value", "%s takes no body; send none", call->line);
    acceptor_credit(call->server->acceptor, call->connection, size);
    return exchange_add_body(exchange, (struct span){bytes, size});
}

/* Called once with the headers, once for each piece of the body, and once at its end. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *bytes, size_t *size,
                                  void **own) {
    (void)version;
    struct http_call *call = *own;
    if (!call) {
        *own = call = begin_call(context, connection, method, path);
        if (!call) return MHD_NO;
        call->body_unread = !admit(call, method, path);
        return call->body_unread ? call_respond(call) : MHD_YES;
    }
    if (!*size) return call_respond(call);
    call->direct = call->body_unread = !take_body(call, bytes, *size);
    *size = 0;
    return call->body_unread ? call_respond(call) : MHD_YES;
}

/* Closing on a client that is still sending resets its connection, and most then never read the answer. */
static void linger(const struct http_call *call) {
    char waste[16384];
    shutdown(call->socket, SHUT_WR);
    for (double end = clock_seconds() + LINGER_SECONDS, left; (left = end - clock_seconds()) > 0;) {
        struct pollfd watched[] = {{.fd = call->socket, .events = POLLIN},
                                   {.fd = call->server->stopping, .events = POLLIN}};
        if (poll(watched, 2, (int)(left * 1e3)) < 1 || watched[1].revents) return;
        if (recv(call->socket, waste, sizeof waste, MSG_DONTWAIT) < 1) return;
    }
}

static void on_end(void *context, struct MHD_Connection *connection, void **own, enum MHD_RequestTerminationCode code) {
    (void)connection;
    struct http_server *server = context;
    struct http_call *call = *own;
    if (!call) return;
    *own = NULL;
    struct daemon_exchange *exchange = &call->exchange;
    exchange_join(exchange);
    bool delivered = code == MHD_REQUEST_TERMINATED_COMPLETED_OK || call->body_unread || call->delivered;
    int status = !delivered               ? STATUS_CLIENT_LEFT
                 : exchange->fault.status ? exchange->fault.status
                 : exchange->streamed     ? 200
                                          : exchange->status;
    counters_add(server->gateway->counters, exchange, status, call->start);
    call_log(call, status);
    array_free(&exchange->body);
    free(exchange->answer);
    claim_release(&exchange->claim);
    server->gateway->counters->in_flight--;
    if (call_enter(call, PHASE_IDLE) && (call->body_unread || call->delivered)) linger(call);
    free(call);
}

static int64_t token_cache_bytes(const struct server_settings *settings) {
    return settings->max_memory_bytes / 32;
}

/* Each connection takes a descriptor, and each exchange several. If those are short, requests wait for an exchange. */
static bool plan_limits(const struct server_settings *settings, int64_t limits[RESOURCE_COUNT], struct error *error) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    if (!setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max})) limit.rlim_cur = limit.rlim_max;
    int descriptors = (int)MIN(limit.rlim_cur, INT_MAX), usable = descriptors - OWN_DESCRIPTORS;
    int connections = MIN(settings->max_connections + SPARE_CONNECTIONS, usable / 2);
    int requests = MIN(settings->max_connections, MAX(connections - SPARE_CONNECTIONS, connections / 2));
    int generations = MIN(requests, (usable - connections) / EXCHANGE_DESCRIPTORS);
    if (generations < 1) return fail(error, "%d descriptors are too few to serve; raise \"ulimit -n\"", descriptors);
    if (generations < settings->max_connections)
        log_warning(
            "%d descriptors allow %d requests at once, of which %d run while the others wait; raise \"ulimit -n\" "
            "for more",
            descriptors, requests, generations);
    limits[RESOURCE_CONNECTIONS] = connections;
    limits[RESOURCE_REQUESTS] = requests;
    limits[RESOURCE_GENERATIONS] = generations;
    limits[RESOURCE_MONITORS] = MONITORS;
    limits[RESOURCE_BODY_BYTES] = settings->max_memory_bytes / 4;
    limits[RESOURCE_WORK_BYTES] =
        settings->max_memory_bytes - limits[RESOURCE_BODY_BYTES] - token_cache_bytes(settings);
    return true;
}

static bool start_daemon(struct http_server *server, struct error *error) {
    int64_t limits[RESOURCE_COUNT];
    if (!plan_limits(&server->settings, limits, error)) return false;
    /* With one arena, what a request frees serves the next, whatever its thread. Large blocks go straight back. */
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES);
    if (!connection_share(server->gateway->client, (int)limits[RESOURCE_GENERATIONS] + MONITORS))
        return fail(error, "%s", kmoe_message(server->gateway->client));
    int capacity = (int)limits[RESOURCE_CONNECTIONS];
    server->stopping = eventfd(0, EFD_CLOEXEC);
    server->quotas = quotas_create(limits, server->gateway->guard.keys.count);
    server->acceptor = acceptor_create(server->listener, server->stopping, capacity, server->settings.idle_seconds);
    server->gateway->counters->acceptor = server->acceptor;
    /* The acceptor keeps the limit. libmicrohttpd still counts a connection for a moment after it has reported its end.
     */
    if (server->stopping >= 0 && server->quotas && server->acceptor)
        server->daemon = MHD_start_daemon(
            MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC | MHD_USE_NO_LISTEN_SOCKET, 0,
            NULL, NULL, on_request, server, MHD_OPTION_NOTIFY_CONNECTION, acceptor_notify, server->acceptor,
            MHD_OPTION_URI_LOG_CALLBACK, on_request_line, server, MHD_OPTION_NOTIFY_COMPLETED, on_end, server,
            MHD_OPTION_CONNECTION_LIMIT, 2 * (unsigned)capacity, MHD_OPTION_THREAD_STACK_SIZE,
            (size_t)CONNECTION_STACK_BYTES, MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_BYTES,
            MHD_OPTION_END);
    return (server->daemon && acceptor_start(server->acceptor, server->daemon)) ||
           fail(error, "cannot start the HTTP server: %s", strerror(errno));
}

static void server_free(struct http_server *server) {
    if (server->daemon) MHD_stop_daemon(server->daemon);
    acceptor_free(server->acceptor);
    quotas_free(server->quotas);
    if (server->stopping >= 0) close(server->stopping);
    close(server->listener);
    free(server);
}

struct http_server *http_server_start(const struct gateway *gateway, const struct server_settings *settings,
                                      int listener, struct error *error) {
    struct http_server *server = malloc(sizeof *server);
    if (!server) return close(listener), error_set(error, "out of memory"), NULL;
    *server = (struct http_server){gateway, *settings, .listener = listener, .stopping = -1};
    chat_cache_tokens(gateway->chat, (size_t)token_cache_bytes(settings));
    if (start_daemon(server, error)) return server;
    server_free(server);
    return NULL;
}

void http_server_stop(struct http_server *server) {
    eventfd_write(server->stopping, 1);
    acceptor_join(server->acceptor);
    for (double end = clock_seconds() + CLOSING_SECONDS; server->gateway->counters->in_flight && clock_seconds() < end;)
        usleep(2000);
    server_free(server);
}
