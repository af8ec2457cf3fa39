/* Inside the server: a request on its connection. */
#pragma once

#include <microhttpd.h>
#include <stdatomic.h>

#include "client/gateway/server.h"

struct server {
    const struct gateway *gateway;
    struct server_settings settings;
    struct MHD_Daemon *daemon;
    int stopping;            /* an eventfd, readable from then on */
    atomic_llong body_bytes; /* that all requests hold */
};

struct call {
    struct server *server;
    struct MHD_Connection *connection;
    int socket;
    double start;
    char line[160];   /* the method and the path, for the log */
    bool body_unread; /* the answer went out before the request's end */
    bool interrupted; /* by the server's stop */
    struct exchange exchange;
};

static inline const char *call_header(const struct call *call, const char *name) {
    return MHD_lookup_connection_value(call->connection, MHD_HEADER_KIND, name);
}

/* Answers a request that has been read, or refused. It returns once the status is known. */
enum MHD_Result call_respond(struct call *call);

/* Sends the fault while the body is still coming, which libmicrohttpd has no way to do. The connection must close. */
void call_refuse_midway(struct call *call);

/* `status` is the one that counts: a stream's may be that of the error in its middle. */
void call_log(const struct call *call, int status);
