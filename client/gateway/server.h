/* HTTP, through libmicrohttpd, with a thread for each connection. */
#pragma once

#include "client/gateway/exchange.h"

struct server_settings {
    int max_connections;
    int idle_seconds;
    int64_t max_memory_bytes; /* that all requests hold together */
    bool quiet;               /* log only the requests that fail */
};

struct http_server;

/* Takes over `listener`. The caller has blocked the signals that it wants for itself. NULL sets the error. */
struct http_server *http_server_start(const struct gateway *gateway, const struct server_settings *settings,
                                      int listener, struct error *error);

/* Cancels the requests in flight, gives their clients a moment to hear of it, and frees the server. */
void http_server_stop(struct http_server *server);
