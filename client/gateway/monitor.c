/* The routes that report the daemon's status: /health, /status, /metrics and /v1/models. */
#include "client/gateway/monitor.h"

#include <sys/param.h>
#include <time.h>

#include "client/gateway/counters.h"
#include "client/lib/connection.h"
#include "client/lib/message_json.h"
#include "client/lib/metrics.h"

enum { ADVISED_OUTPUT_TOKENS = 32000 };

static enum kmoe_result ask_status(struct daemon_exchange *exchange, Kmoe__Reply **reply) {
    Kmoe__StatusRequest body = KMOE__STATUS_REQUEST__INIT;
    body.expert_counts = exchange->expert_counts;
    Kmoe__Request request = KMOE__REQUEST__INIT;
    request.body_case = KMOE__REQUEST__BODY_STATUS;
    request.status = &body;
    return connection_ask(exchange->client, &request, KMOE__REPLY__BODY_STATUS, reply);
}

/* It needs no key, so it names no path and no model. A fault may name both, and is told only to who could read /status.
 */
static void answer_health(struct daemon_exchange *exchange, enum kmoe_result result, const Kmoe__Status *status) {
    bool ready = status && status->state == KMOE__STATUS__STATE__READY;
    if (status && *status->fault) {
        bool trusted = exchange->admission.identity.key || !exchange->gateway->guard.keys.count;
        const char *reason =
            trusted ? status->fault : "the daemon can compute no more requests; ask with an API key for the cause";
        exchange_answer(exchange, 503, OBJECT("status", json_string("fault"), "reason", json_string(reason)));
        return;
    }
    const char *state = !status ? (result == KMOE_NO_DAEMON ? "no_daemon" : "no_answer")
                        : ready ? "ok"
                        : status->state == KMOE__STATUS__STATE__LOADING ? "loading"
                                                                        : "starting";
    struct json_object *answer = OBJECT("status", json_string(state));
    if (status && !ready && status->load && status->load->total_bytes)
        EXTEND(answer, "progress", real_json((double)status->load->done_bytes / (double)status->load->total_bytes));
    exchange_answer(exchange, ready ? 200 : 503, answer);
}

static void answer_metrics(struct daemon_exchange *exchange, const Kmoe__Status *status) {
    FILE *out = open_memstream(&exchange->answer, &exchange->answer_size);
    if (out && status) metrics_print(status, out);
    if (out) counters_print(exchange->gateway->counters, status, out);
    if (!out || fclose(out)) (void)refuse_memory(&exchange->fault);
    exchange->status = 200;
    exchange->type = "text/plain; version=0.0.4; charset=utf-8";
}

/* Agents set this much of the context aside for a reply, and compact their history when the rest is full. */
static uint32_t advised_output_tokens(const struct gateway *gateway, uint32_t context) {
    return MAX(1, MIN(gateway->max_tokens ? gateway->max_tokens : ADVISED_OUTPUT_TOKENS, context / 4));
}

/* OpenAI's members and Anthropic's, and the limits also as vLLM, OpenRouter, LiteLLM, Groq and llama-server name them.
 */
static struct json_object *model_json(const struct gateway *gateway, const Kmoe__Status *status) {
    time_t started = time(NULL) - (time_t)status->uptime_seconds;
    char date[32];
    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&started, &(struct tm){0}));
    struct json_object *name = json_string(status->model->name);
    struct json_object *context = status->cache ? WHOLE(status->cache->context) : NULL;
    struct json_object *output = status->cache ? WHOLE(advised_output_tokens(gateway, status->cache->context)) : NULL;
    return OBJECT("id", name, "object", json_string("model"), "created", WHOLE(started), "owned_by",
                  json_string("kmoe"), "type", json_string("model"), "display_name", SHARED(name), "created_at",
                  json_string(date), "lifecycle", json_string("active"), "context_length", context, "context_window",
                  SHARED(context), "max_model_len", SHARED(context), "max_input_tokens", SHARED(context),
                  "max_output_tokens", output, "max_tokens", SHARED(output), "max_completion_tokens", SHARED(output),
                  "top_provider", OBJECT("context_length", SHARED(context), "max_completion_tokens", SHARED(output)),
                  "meta",
                  OBJECT("n_ctx", SHARED(context), "n_ctx_train", WHOLE(status->model->context_limit), "n_vocab",
                         WHOLE(status->model->vocabulary)));
}

static void answer_models(struct daemon_exchange *exchange, const Kmoe__Status *status) {
    if (!status->model) {
        fault_from_result(&exchange->fault, KMOE_NOT_READY, "the daemon is still starting; try again later");
        return;
    }
    struct json_object *model = model_json(exchange->gateway, status), *id = json_member(model, "id");
    exchange_answer(exchange, 200,
                    exchange->admission.action == ACTION_MODEL
                        ? model
                        : OBJECT("object", json_string("list"), "data", LIST_OF(model), "has_more", TRUTH(false),
                                 "first_id", SHARED(id), "last_id", SHARED(id)));
}

void monitor_answer(struct daemon_exchange *exchange) {
    Kmoe__Reply *reply;
    enum kmoe_result result = ask_status(exchange, &reply);
    const Kmoe__Status *status = result ? NULL : reply->status;
    enum action action = exchange->admission.action;
    if (action == ACTION_HEALTH)
        answer_health(exchange, result, status);
    else if (action == ACTION_METRICS)
        answer_metrics(exchange, status);
    else if (!status)
        fault_from_result(&exchange->fault, result, kmoe_message(exchange->client));
    else if (action == ACTION_STATUS)
        exchange_answer(exchange, 200, message_json(&status->base));
    else
        answer_models(exchange, status);
    kmoe__reply__free_unpacked(reply, NULL);
}
