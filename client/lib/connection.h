/* Inside libkmoe: the connection to a daemon, in the protocol's own messages. */
#pragma once

#include "client/lib/kmoe.h"
#include "client/lib/restart.h"
#include "proto/kmoe.pb-c.h"
#include "proto/support/endpoint.h"
#include "proto/support/keys.h"

struct json_object;

struct kmoe {
    bool find_endpoint;
    struct endpoint endpoint;
    void *zmq;
    bool lends_zmq, borrows_zmq; /* see connection_share */
    void *socket, *monitor;      /* NULL while there is no connection */
    bool turned_away;            /* the daemon's listen queue was full, and ZeroMQ is trying again */
    bool answered;               /* this connection has brought a reply */
    int interrupts;              /* an eventfd */
    double silence_limit;        /* seconds */
    struct request_settings {
        struct key secret_key, public_key, daemon_key; /* all empty without keys */
        double timeout;
        size_t salt_size, tenant_size;
        uint8_t salt[64], tenant[64];
    } settings;
    struct restart_state restart;
    uint64_t last_id;
    uint64_t unconfirmed_id; /* of the last cancel, until the daemon has answered it */
    struct error error;

    /* What the API lends to its caller. */
    Kmoe__Reply *status_reply;
    struct json_object *status_json;
    struct kmoe_status status;
    struct kmoe_outcome outcome;
};

/* Sets the client's message, and is `result`. */
#define connection_fail(client, result, ...) (error_set(&(client)->error, __VA_ARGS__), (result))

/* Another client, with the same endpoint and settings, which the first must outlast. NULL as from kmoe_open. */
struct kmoe *connection_clone(const struct kmoe *client);

/* Starts the client's ZeroMQ threads now, and has its later clones use them. Up to `clones` may
 * be open at once. Each then takes CLONE_DESCRIPTORS, and fails cleanly without them, where a new context would abort.
 */
bool connection_share(struct kmoe *client, int clones);
enum { CLONE_DESCRIPTORS = 6 }; /* an eventfd, three sockets' mailboxes, the connection, and a probe or a file */

/* Anything but KMOE_OK cancels the request, and is its result. */
typedef enum kmoe_result reply_handler(struct kmoe *client, const Kmoe__Reply *reply, void *context);

/* Sends `request`, filling in its version and id, and hands each reply whose body is `body` to `handle`. */
enum kmoe_result connection_stream(struct kmoe *client, Kmoe__Request *request, Kmoe__Reply__BodyCase body,
                                   reply_handler *handle, void *context);

/* Likewise sends a request from within a handler. Its reply is passed over. */
enum kmoe_result connection_send(struct kmoe *client, Kmoe__Request *request);

/* For a caller that has several requests in flight. It first makes sure of a connection, and then reads the next reply
 * to any of them, which it frees. */
enum kmoe_result connection_ensure(struct kmoe *client);
enum kmoe_result connection_receive(struct kmoe *client, Kmoe__Reply **reply);
/* Whether there is a connection, and still to the same daemon. */
bool connection_is_intact(const struct kmoe *client);
/* The result that a reply's error stands for. It sets the client's message. */
enum kmoe_result connection_error(struct kmoe *client, const Kmoe__Error *error);

/* Cancels a request without waiting. connection_flush waits until the daemon has confirmed all such, and passes over
 * other replies. Both keep the client's message. */
void connection_cancel(struct kmoe *client, uint64_t id);
void connection_flush(struct kmoe *client);

/* For a request with one reply, which the caller frees with kmoe__reply__free_unpacked. */
enum kmoe_result connection_ask(struct kmoe *client, Kmoe__Request *request, Kmoe__Reply__BodyCase body,
                                Kmoe__Reply **reply);

/* Sleeps, unless it is interrupted. */
enum kmoe_result connection_pause(struct kmoe *client, int milliseconds);

/* The daemon's status, which lasts until the next call of this. */
enum kmoe_result connection_status(struct kmoe *client, const Kmoe__Status **status);

/* kmoe_score, with each token's likeliest alternatives. */
enum kmoe_result connection_score(struct kmoe *client, const int32_t *tokens, size_t count, size_t first,
                                  uint32_t top_logprobs, kmoe_token_callback *on_token, void *context);
