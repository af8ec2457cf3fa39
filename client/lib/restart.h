/* Inside libkmoe: carrying a call over a daemon's crash or restart. With a `wait` of 0, nothing here waits. */
#pragma once

#include <pthread.h>

#include "client/lib/kmoe.h"
#include "proto/kmoe.pb-c.h"
#include "proto/support/endpoint.h"

/* How a call has lost its daemon. If that happens in several ways, the later in this list counts. */
enum daemon_loss { LOSS_NONE, LOSS_SHUTDOWN, LOSS_CRASH, LOSS_STAYS_DOWN };

/* What a client and its clones have seen of the daemon. They share one limit, so a daemon that never comes back holds
 * requests up only once. */
struct daemon_presence {
    pthread_mutex_t lock;
    struct endpoint endpoint; /* where it was last ready */
    bool expected;            /* new calls wait for it too */
    double ready_at;          /* clock_seconds */
    double gone_since;        /* likewise, or 0 */
};

/* Called at the start of a wait, and then about every second. Returns false to cancel. */
typedef bool restart_listener(void *context);

struct restart_state {
    double wait;                       /* seconds */
    void (*on_outage)(double seconds); /* may be NULL; once for a client and its clones, as a wait of so long begins */
    restart_listener *on_wait;         /* may be NULL; for the waits that have no listener of their own */
    void *wait_context;
    struct daemon_presence own, *presence;

    /* Of the call in progress. */
    struct endpoint endpoint;
    uint64_t model; /* its model_identity; 0 takes any */
    enum daemon_loss loss;
    int crashes;
    bool waited;
    double deadline; /* by kmoe_set_timeout; may be infinite */
};

/* Equal for two daemons that read the same files, whatever their names. Never 0. */
uint64_t model_identity(const Kmoe__Model *model);

/* For connection.c, which reports each status and each loss. */
void restart_note_status(struct kmoe *client, const Kmoe__Status *status);
void restart_note_loss(struct kmoe *client, enum daemon_loss loss);

/* Begins a call, as connection_status does. If a daemon that was ready is away, it first waits for the next. */
enum kmoe_result restart_begin(struct kmoe *client, const Kmoe__Status **status);

/* connection_ensure, for a call that began some time ago and must keep to its model. */
enum kmoe_result restart_ensure(struct kmoe *client);

/* Whether a request that ended so should go on after restart_await. */
bool restart_is_due(const struct kmoe *client, enum kmoe_result result);

/* Returns once a daemon with the call's model is ready, whose status is then in status_reply. No request may be in
 * flight. `on_wait` may be NULL. */
enum kmoe_result restart_await(struct kmoe *client, restart_listener *on_wait, void *context);
