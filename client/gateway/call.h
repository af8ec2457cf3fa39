/* Inside the server: a request on its connection. */
#pragma once

#include "client/gateway/acceptor.h"
#include "client/gateway/server.h"

struct http_server {
    const struct gateway *gateway;
    struct server_settings settings;
    struct MHD_Daemon *daemon;
    struct acceptor *acceptor;
    struct quotas *quotas;
    int listener;
    int stopping; /* an eventfd, readable from then on */
};

struct http_call {
    struct http_server *server;
    struct MHD_Connection *connection;
    int socket;
    double start;
    char line[160];   /* the method and the path, for the log */
    bool head_only;   /* the method is HEAD */
    bool body_unread; /* the answer went out before the request's end */
    bool interrupted; /* by the server's stop */

    /* watch.c */
    bool half_closed;  /* the client sends no more. It may or may not have left */
    double next_probe; /* when to find out */
    size_t probes;     /* bytes of STATUS_LINE_START that have gone out for that */
    bool committed;    /* the response has begun */

    /* respond.c */
    struct span body; /* of a whole answer */
    bool direct;      /* the response bypasses libmicrohttpd, and the connection then closes */
    bool delivered;   /* such a response went out whole */

    struct daemon_exchange exchange;
};

#define STATUS_LINE_START "HTTP/1.1 "

static inline const char *call_header(const struct http_call *call, const char *name) {
    return MHD_lookup_connection_value(call->connection, MHD_HEADER_KIND, name);
}

static inline bool call_enter(const struct http_call *call, enum connection_phase phase) {
    return acceptor_enter(call->server->acceptor, call->connection, phase);
}

enum news { NEWS_NONE, NEWS_BYTES, NEWS_END, NEWS_CLIENT_LEFT };

/* Waits for room and starts the exchange. NEWS_NONE once it runs, and NEWS_END with a fault. */
enum news call_start_exchange(struct http_call *call);
/* Waits until the exchange has something. */
enum news call_await_exchange(struct http_call *call);

/* Answers a request that has been read, or refused. It returns once the status is known, or if the response is direct,
 * at its end. */
enum MHD_Result call_respond(struct http_call *call);

/* `status` is the one that counts: a stream's may be that of the error in its middle. */
void call_log(const struct http_call *call, int status);
