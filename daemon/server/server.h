/* The daemon's side of the protocol: a thread that answers requests and hands jobs to the engine. */
#pragma once

#include "daemon/server/access.h"
#include "daemon/server/daemon_status.h"

struct server;

/* Listens as `access` says, and answers from then on. Call it before this thread is pinned to a processor, since
 * the new threads inherit that. NULL on failure. */
struct server *server_start(const struct access *access, const struct daemon_status *info, struct error *error);

/* All of them, for people. */
const char *server_endpoints(const struct server *server);

/* Replaces what the server tells clients. Any thread may call it. */
void server_publish(struct server *server, const struct daemon_status *info);

/* Before a drain: tells clients that no daemon is to follow, so that they do not wait for one. */
void server_announce_stop(struct server *server);

/* Refuses new requests, and ends those that wait. Returns how many are still running. Any thread may call it, often. */
int server_drain(struct server *server);

/* Ends every request with an error, refuses new ones, and stops the engine if there is one, now or later. `failure` is
 * the cause, or NULL for an orderly stop. Any thread may call it; the first call counts. */
void server_shut_down(struct server *server, const char *failure);

/* Ends the server's thread. Then the engine may be destroyed, and after it the server. */
void server_join(struct server *server);
void server_destroy(struct server *server);
