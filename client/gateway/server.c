/* HTTP, through libmicrohttpd: connections, and each request from its headers to its end. */
#include "client/gateway/server.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "client/gateway/call.h"
#include "client/gateway/counters.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

enum {
    SPARE_CONNECTIONS = 64,       /* beyond the limit, which are taken only to be told so */
    DESCRIPTORS_PER_REQUEST = 16, /* its socket, its pipe, and a ZeroMQ context with three sockets */
    OWN_DESCRIPTORS = 32,
    CONNECTION_BYTES = 128 * 1024, /* for a request's headers and the buffers */
    BODIES_AT_ONCE = 8,            /* of the largest size */
};

#define LINGER_SECONDS 2.0
#define PARTING_SECONDS 0.5

static bool is_stopping(const struct server *server) {
    return poll(&(struct pollfd){.fd = server->stopping, .events = POLLIN}, 1, 0) > 0;
}

/* A connection's context is not NULL if it came beyond the limit. */
static void on_connection(void *context, struct MHD_Connection *connection, void **surplus,
                          enum MHD_ConnectionNotificationCode code) {
    (void)connection;
    struct server *server = context;
    atomic_int *count = &server->gateway->counters->connections;
    if (code == MHD_CONNECTION_NOTIFY_STARTED && *count >= server->settings.most_connections) *surplus = server;
    if (!*surplus) *count += code == MHD_CONNECTION_NOTIFY_STARTED ? 1 : -1;
}

static bool admit(struct call *call, const char *method, const char *path) {
    const struct server *server = call->server;
    struct exchange *exchange = &call->exchange;
    const struct head head = {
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
    if (is_stopping(server))
        fault_from_result(&exchange->fault, KMOE_CANCELLED, "");
    else if (MHD_get_connection_info(call->connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context)
        return refuse(
            &exchange->fault, 429, "rate_limit_exceeded",
            "the gateway has its %d connections; try again later, or start it with a larger --max-connections",
            server->settings.most_connections);
    return !exchange->fault.status;
}

static struct call *begin_call(struct server *server, struct MHD_Connection *connection, const char *method,
                               const char *path) {
    struct call *call = calloc(1, sizeof *call);
    if (!call) return NULL;
    call->server = server;
    call->connection = connection;
    call->socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    call->start = clock_seconds();
    call->exchange.gateway = server->gateway;
    snprintf(call->line, sizeof call->line, "%.20s %s", method, path);
    server->gateway->counters->in_flight++;
    return call;
}

static bool take_body(struct call *call, const char *bytes, size_t size) {
    struct exchange *exchange = &call->exchange;
    const struct guard *guard = &exchange->gateway->guard;
    if (!guard_body(guard, exchange->body.count + size, &exchange->fault)) return false;
    /* These need no key, so they must not hold memory that others' requests need. */
    if (!action_takes_body(exchange->admission.action))
        return refuse(&exchange->fault, 400, "invalid_value", "%s takes no body; send none", call->line);
    if (!array_append(&exchange->body, bytes, size, 1, &exchange->fault.error)) return refuse_memory(&exchange->fault);
    int64_t most = BODIES_AT_ONCE * (guard->most_body_bytes > 32 * MIB ? guard->most_body_bytes : 32 * MIB);
    return atomic_fetch_add(&call->server->body_bytes, (int64_t)size) + (int64_t)size <= most ||
           refuse(&exchange->fault, 429, "rate_limit_exceeded", "the requests in flight hold over %s; try again later",
                  size_format(most).text);
}

/* Called once with the headers, once for each piece of the body, and once at its end. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *bytes, size_t *size,
                                  void **own) {
    (void)version;
    struct call *call = *own;
    if (!call) {
        *own = call = begin_call(context, connection, method, path);
        if (!call) return MHD_NO;
        call->body_unread = !admit(call, method, path);
        return call->body_unread ? call_respond(call) : MHD_YES;
    }
    if (!*size) return call_respond(call);
    call->body_unread = !take_body(call, bytes, *size);
    *size = 0;
    if (call->body_unread) call_refuse_midway(call);
    return call->body_unread ? MHD_NO : MHD_YES;
}

/* Closing on a client that is still sending resets its connection, and most then never read the answer. */
static void linger(const struct call *call) {
    char waste[65536];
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
    struct server *server = context;
    struct call *call = *own;
    if (!call) return;
    *own = NULL;
    struct exchange *exchange = &call->exchange;
    exchange_join(exchange);
    bool delivered = code == MHD_REQUEST_TERMINATED_COMPLETED_OK || call->body_unread;
    int status = !delivered               ? STATUS_CLIENT_LEFT
                 : exchange->fault.status ? exchange->fault.status
                 : exchange->streamed     ? 200
                                          : exchange->status;
    counters_add(server->gateway->counters, exchange, status, call->start);
    call_log(call, status);
    server->body_bytes -= (int64_t)exchange->body.count;
    server->gateway->counters->in_flight--;
    free(exchange->body.items);
    free(exchange->answer);
    if (call->body_unread) linger(call);
    free(call);
}

/* ZeroMQ aborts the program if it runs out of descriptors, so their limit also limits the connections. */
static bool claim_descriptors(int *connections, struct error *error) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    if (!setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max})) limit.rlim_cur = limit.rlim_max;
    long long descriptors = limit.rlim_cur < INT_MAX ? (long long)limit.rlim_cur : INT_MAX;
    long long most = (descriptors - SPARE_CONNECTIONS - OWN_DESCRIPTORS) / DESCRIPTORS_PER_REQUEST;
    if (most >= *connections) return true;
    if (most < 1) return fail(error, "%lld descriptors are too few to serve; raise \"ulimit -n\"", descriptors);
    log_warning("%lld descriptors allow only %lld connections; raise \"ulimit -n\" for more", descriptors, most);
    *connections = (int)most;
    return true;
}

static bool start_daemon(struct server *server, int listener, struct error *error) {
    server->stopping = eventfd(0, EFD_CLOEXEC);
    if (server->stopping >= 0)
        server->daemon = MHD_start_daemon(MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0,
                                          NULL, NULL, on_request, server, MHD_OPTION_LISTEN_SOCKET, listener,
                                          MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
                                          MHD_OPTION_NOTIFY_COMPLETED, on_end, server, MHD_OPTION_CONNECTION_LIMIT,
                                          (unsigned)(server->settings.most_connections + SPARE_CONNECTIONS),
                                          MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)server->settings.idle_seconds,
                                          MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_BYTES, MHD_OPTION_END);
    if (server->daemon) return true;
    error_set(error, "cannot start the HTTP server: %s", strerror(errno));
    if (server->stopping >= 0) close(server->stopping);
    return false;
}

struct server *http_server_start(const struct gateway *gateway, const struct server_settings *settings, int listener,
                                 struct error *error) {
    struct server *server = calloc(1, sizeof *server);
    if (server) server->gateway = gateway, server->settings = *settings;
    if ((server || fail_memory(error)) && claim_descriptors(&server->settings.most_connections, error) &&
        start_daemon(server, listener, error))
        return server;
    close(listener);
    free(server);
    return NULL;
}

void http_server_stop(struct server *server) {
    eventfd_write(server->stopping, 1);
    for (double end = clock_seconds() + PARTING_SECONDS; server->gateway->counters->in_flight && clock_seconds() < end;)
        usleep(2000);
    MHD_stop_daemon(server->daemon);
    close(server->stopping);
    free(server);
}
