/* The thread that answers one request. */
#include "client/gateway/exchange.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "client/gateway/generation.h"
#include "client/gateway/monitor.h"
#include "client/lib/connection.h"
#include "proto/support/clock.h"

static void *answer(void *context) {
    struct exchange *exchange = context;
    if (action_takes_body(exchange->admission.action))
        generation_answer(exchange);
    else
        monitor_answer(exchange);
    close(exchange->stream[1]);
    return NULL;
}

/* Each request has a connection of its own to the daemon, so none meets what is left of another's, or of a daemon that
 * has gone. */
bool exchange_start(struct exchange *exchange) {
    exchange->client = connection_clone(exchange->gateway->client);
    int cause = exchange->client && !pipe2(exchange->stream, O_CLOEXEC) ? 0 : errno;
    if (!cause && (cause = pthread_create(&exchange->thread, NULL, answer, exchange))) {
        close(exchange->stream[0]);
        close(exchange->stream[1]);
    }
    exchange->running = !cause;
    if (!cause) return true;
    kmoe_close(exchange->client);
    return refuse(&exchange->fault, 503, "overloaded", "the gateway cannot take another request: %s; try again later",
                  strerror(cause));
}

void exchange_interrupt(struct exchange *exchange) {
    kmoe_interrupt(exchange->client);
}

void exchange_join(struct exchange *exchange) {
    if (!exchange->running) return;
    exchange->running = false;
    close(exchange->stream[0]);
    kmoe_interrupt(exchange->client);
    pthread_join(exchange->thread, NULL);
    kmoe_close(exchange->client);
}

void exchange_answer(struct exchange *exchange, int status, struct json_object *value) {
    struct span text = json_written(value);
    free(exchange->answer);
    exchange->answer = strdup(text.bytes);
    exchange->answer_size = exchange->answer ? text.length : 0;
    exchange->status = exchange->answer ? status : 500;
    exchange->type = "application/json";
    json_object_put(value);
}

void exchange_send(struct exchange *exchange, struct span bytes) {
    exchange->streamed = true;
    while (bytes.length && !exchange->reader_left) {
        ssize_t written = write(exchange->stream[1], bytes.bytes, bytes.length);
        exchange->reader_left = written < 0 && errno != EINTR;
        if (written > 0) bytes = span_slice(bytes, (size_t)written, bytes.length);
    }
    exchange->last_sent = clock_seconds();
}

void exchange_send_event(struct exchange *exchange, const char *name, struct json_object *value) {
    char *event;
    const char *data = json_written(value).bytes;
    int length =
        name ? asprintf(&event, "event: %s\ndata: %s\n\n", name, data) : asprintf(&event, "data: %s\n\n", data);
    if (length >= 0) {
        exchange_send(exchange, (struct span){event, (size_t)length});
        free(event);
    } else {
        exchange->reader_left = true; /* a stream with a gap would be worse than one that breaks off */
    }
    json_object_put(value);
}
