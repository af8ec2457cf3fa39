/* Waiting for the daemon that follows one that has crashed or been restarted. */
#include <math.h>
#include <string.h>
#include <xxhash.h>

#include "client/lib/connection.h"
#include "proto/support/clock.h"

#define NOTICE_SECONDS 1.0
#define STATUS_PATIENCE_SECONDS 2.0

enum {
    FIRST_PAUSE_MS = 5,
    MAX_PAUSE_MS = 200,
    MAX_CRASHES = 2, /* a request that has been in so many may be their cause */
};

void kmoe_set_restart_wait(struct kmoe *client, double seconds) {
    client->restart.wait = seconds > 0 ? seconds : 0;
    client->restart.waited = false;
}

uint64_t model_identity(const Kmoe__Model *model) {
    uint64_t identity = XXH3_64bits(model->tokenizer_hash, strlen(model->tokenizer_hash));
    if (!model->n_files) identity = XXH3_64bits_withSeed(model->path, strlen(model->path), identity);
    for (size_t i = 0; i < model->n_files; i++) {
        const Kmoe__ModelFile *file = model->files[i];
        uint64_t fields[] = {file->size, file->inode, (uint64_t)file->modified_ns, file->content_hash};
        identity += XXH3_64bits(fields, sizeof fields);
    }
    return identity | 1;
}

static bool takes_requests(const Kmoe__Status *status) {
    return status->state == KMOE__STATUS__STATE__READY && !status->stopping;
}

/* Over TCP, an idle client cannot tell a restart from "kmoe stop". There, only a request's loss makes new ones wait. */
void restart_note_status(struct kmoe *client, const Kmoe__Status *status) {
    if (client->restart.wait == 0 || !takes_requests(status)) return;
    bool expected = endpoint_outlook(client->endpoint.text) == OUTLOOK_MAY_RETURN;
    struct daemon_presence *presence = client->restart.presence;
    pthread_mutex_lock(&presence->lock);
    presence->endpoint = client->endpoint;
    presence->expected = expected;
    presence->ready_at = clock_seconds();
    presence->gone_since = 0;
    pthread_mutex_unlock(&presence->lock);
}

void restart_note_loss(struct kmoe *client, enum daemon_loss loss) {
    if (loss > client->restart.loss) client->restart.loss = loss;
}

static bool is_expected(struct restart_state *restart) {
    pthread_mutex_lock(&restart->presence->lock);
    bool expected = restart->presence->expected;
    restart->endpoint = restart->presence->endpoint;
    pthread_mutex_unlock(&restart->presence->lock);
    return expected;
}

static bool stays_down(struct restart_state *restart) {
    if (restart->loss != LOSS_STAYS_DOWN && endpoint_outlook(restart->endpoint.text) != OUTLOOK_STOPPED) return false;
    pthread_mutex_lock(&restart->presence->lock);
    restart->presence->expected = false;
    pthread_mutex_unlock(&restart->presence->lock);
    return true;
}

/* The seconds since any of the clones found the daemon gone. 0 if one has found it ready since this one `looked`. */
static double note_absence(struct restart_state *restart, double looked) {
    struct daemon_presence *presence = restart->presence;
    pthread_mutex_lock(&presence->lock);
    bool gone = presence->ready_at < looked, first = gone && presence->gone_since == 0;
    if (first) presence->gone_since = clock_seconds();
    if (gone) presence->endpoint = restart->endpoint, presence->expected = true;
    double seconds = gone ? clock_seconds() - presence->gone_since : 0;
    pthread_mutex_unlock(&presence->lock);
    if (first && restart->on_outage) restart->on_outage(restart->wait);
    return seconds;
}

/* `*status` is NULL if no daemon answers. While the call's endpoint is dead, no other default endpoint is tried. */
static enum kmoe_result look_for_daemon(struct kmoe *client, const Kmoe__Status **status) {
    *status = NULL;
    if (endpoint_probe(client->restart.endpoint.text) == ENDPOINT_ABSENT) return KMOE_OK;
    double silence_limit = client->silence_limit;
    client->silence_limit = fmin(silence_limit, STATUS_PATIENCE_SECONDS);
    enum kmoe_result result = connection_status(client, status);
    client->silence_limit = silence_limit;
    return result == KMOE_NO_DAEMON || result == KMOE_LOST ? KMOE_OK : result;
}

/* KMOE_LOST says why no daemon will serve the call. The time that the old one spends on its drain does not count. */
static enum kmoe_result await_next_daemon(struct kmoe *client, restart_listener *on_wait, void *context) {
    struct restart_state *restart = &client->restart;
    double next_notice = 0;
    restart->waited = true;
    if (!on_wait) on_wait = restart->on_wait, context = restart->wait_context;
    for (int pause = FIRST_PAUSE_MS;; pause = (int)fmin(2 * pause, MAX_PAUSE_MS)) {
        if (stays_down(restart)) return connection_fail(client, KMOE_LOST, "the daemon has been stopped");
        if (on_wait && clock_seconds() >= next_notice) {
            next_notice = clock_seconds() + NOTICE_SECONDS;
            if (!on_wait(context)) return connection_fail(client, KMOE_CANCELLED, "the request was cancelled");
        }
        const Kmoe__Status *status = NULL;
        enum kmoe_result result = connection_pause(client, pause);
        double looked = clock_seconds();
        if (result || (result = look_for_daemon(client, &status))) return result;
        if (clock_seconds() >= restart->deadline)
            return connection_fail(client, KMOE_DEADLINE_EXCEEDED,
                                   "the request's time ran out while it waited for the daemon to restart");
        if (status && status->stopping) continue;
        if (status && status->model && restart->model && model_identity(status->model) != restart->model)
            return connection_fail(client, KMOE_LOST,
                                   "the daemon came back with another model; send the request again");
        if (status && takes_requests(status)) return restart->loss = LOSS_NONE, KMOE_OK;
        if (note_absence(restart, looked) >= restart->wait)
            return connection_fail(client, KMOE_LOST, "the daemon was not back within %g s", restart->wait);
    }
}

/* A daemon that is silent has not gone, and no other can take its place. */
bool restart_is_due(const struct kmoe *client, enum kmoe_result result) {
    return client->restart.wait > 0 && (result == KMOE_NO_DAEMON || (result == KMOE_LOST && client->restart.loss));
}

enum kmoe_result restart_begin(struct kmoe *client, const Kmoe__Status **status) {
    struct restart_state *restart = &client->restart;
    if (restart->wait == 0) return connection_status(client, status);
    restart->model = 0;
    restart->loss = LOSS_NONE;
    restart->crashes = 0;
    restart->waited = false;
    restart->deadline = client->settings.timeout > 0 ? clock_seconds() + client->settings.timeout : INFINITY;

    enum kmoe_result result = connection_status(client, status);
    bool away = result ? restart_is_due(client, result) : (*status)->state != KMOE__STATUS__STATE__READY;
    if (away && is_expected(restart)) {
        result = await_next_daemon(client, NULL, NULL);
        if (!result || result == KMOE_LOST) result = connection_status(client, status);
    }
    if (result) return result;
    restart->endpoint = client->endpoint;
    restart->model = (*status)->model ? model_identity((*status)->model) : 0;
    restart->loss = LOSS_NONE;
    return KMOE_OK;
}

enum kmoe_result restart_await(struct kmoe *client, restart_listener *on_wait, void *context) {
    struct restart_state *restart = &client->restart;
    struct error cause = client->error;
    if (restart->loss == LOSS_CRASH && !stays_down(restart) && ++restart->crashes >= MAX_CRASHES)
        return connection_fail(client, KMOE_CRASHED,
                               "the daemon has crashed twice during this request, so it is not tried again (%s)",
                               cause.message);
    enum kmoe_result result = await_next_daemon(client, on_wait, context);
    struct error reason = client->error;
    return result == KMOE_LOST ? connection_fail(client, result, "%s (%s)", reason.message, cause.message) : result;
}

enum kmoe_result restart_ensure(struct kmoe *client) {
    if (client->restart.wait == 0 || connection_is_intact(client)) return connection_ensure(client);
    error_set(&client->error, "the daemon at %s went away", client->restart.endpoint.text);
    return restart_await(client, NULL, NULL);
}
