/* The daemon's status, and waiting until it is ready. */
#include <math.h>

#include "client/lib/connection.h"
#include "client/lib/message_json.h"
#include "proto/support/clock.h"

enum { FIRST_PAUSE_MS = 2, MAX_PAUSE_MS = 100 };

enum kmoe_result connection_status(struct kmoe *client, const Kmoe__Status **status) {
    Kmoe__StatusRequest body = KMOE__STATUS_REQUEST__INIT;
    Kmoe__Request request = KMOE__REQUEST__INIT;
    request.body_case = KMOE__REQUEST__BODY_STATUS;
    request.status = &body;
    kmoe__reply__free_unpacked(client->status_reply, NULL);
    enum kmoe_result result = connection_ask(client, &request, KMOE__REPLY__BODY_STATUS, &client->status_reply);
    if (!result) *status = client->status_reply->status;
    return result;
}

enum kmoe_result kmoe_status(struct kmoe *client, const struct kmoe_status **status) {
    const Kmoe__Status *message;
    enum kmoe_result result = connection_status(client, &message);
    if (result) return result;
    json_object_put(client->status_json);
    client->status_json = message_json(&message->base);
    client->status = (struct kmoe_status){
        .state = (enum kmoe_state)message->state,
        .model = message->model ? message->model->name : "",
        .vocabulary = message->model ? message->model->vocabulary : 0,
        .context = message->cache ? message->cache->context : 0,
        .has_tokenizer = message->model && *message->model->tokenizer_hash,
        .loaded_bytes = message->load ? message->load->done_bytes : 0,
        .total_bytes = message->load ? message->load->total_bytes : 0,
        .json = json_object_to_json_string_ext(client->status_json, JSON_STYLE),
    };
    *status = &client->status;
    return KMOE_OK;
}

static enum kmoe_result check_ready(struct kmoe *client) {
    const Kmoe__Status *status;
    enum kmoe_result result = connection_status(client, &status);
    if (!result && *status->fault) return connection_fail(client, KMOE_FAILED, "%s", status->fault);
    if (result || status->state == KMOE__STATUS__STATE__READY) return result;
    if (!status->load || !status->load->total_bytes)
        return connection_fail(client, KMOE_NOT_READY, "the daemon is still starting");
    return connection_fail(client, KMOE_NOT_READY, "the model is still loading (%.0f%%)",
                           100.0 * (double)status->load->done_bytes / (double)status->load->total_bytes);
}

enum kmoe_result kmoe_wait(struct kmoe *client, double seconds) {
    double deadline = seconds < 0 ? INFINITY : clock_seconds() + seconds;
    double silence_limit = client->silence_limit;
    bool seen_loading = false;
    for (int pause = FIRST_PAUSE_MS;; pause = (int)fmin(2 * pause, MAX_PAUSE_MS)) {
        /* Even a wait of no time gives the daemon a moment to answer. */
        client->silence_limit = fmin(silence_limit, fmax(1, deadline - clock_seconds()));
        enum kmoe_result result = check_ready(client);
        client->silence_limit = silence_limit;
        bool absent = result == KMOE_NO_DAEMON || result == KMOE_LOST;
        if (!absent && result != KMOE_NOT_READY) return result;
        if (result == KMOE_NO_DAEMON && seen_loading)
            return connection_fail(client, KMOE_LOST, "the daemon at %s stopped before it was ready; see its log",
                                   client->endpoint.text);
        seen_loading = seen_loading || !absent;
        if (clock_seconds() >= deadline) {
            error_prefix(&client->error, "not ready after %g s", seconds);
            return result;
        }
        if (connection_pause(client, pause)) return KMOE_CANCELLED;
    }
}
