/* The thread that answers one request. */
#include "client/gateway/exchange.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <sys/param.h>
#include <unistd.h>

#include "client/gateway/generation.h"
#include "client/gateway/monitor.h"
#include "client/lib/connection.h"
#include "proto/support/clock.h"

/* A daemon gives its status at once, however busy it is. */
#define STATUS_PATIENCE_SECONDS 5.0

enum {
    /* Each request has so much outside the quotas, so that large ones keep no small one out. */
    OWN_BODY_BYTES = 64 * 1024,
    OWN_WORK_BYTES = 256 * 1024,
    GRANT_BYTES = 64 * 1024, /* at a time */
    TEXT_COPIES = 3,         /* of a body's strings, as they are parsed, joined or repeated in a response */
    CONVERTED_TREES = 2,     /* the chat form has up to so many objects for each of another API's */
    /* Published templates and the tokenizer take about so much for each byte of a body. */
    PROMPT_BYTES_A_BYTE = 24,
};

/* Enough for the deepest template or schema that is allowed. AddressSanitizer pads each frame. */
#ifdef __SANITIZE_ADDRESS__
enum { STACK_BYTES = 8 << 20 };
#else
enum { STACK_BYTES = 2 << 20 };
#endif

static int64_t beyond(size_t bytes, size_t own) {
    return bytes > own ? (int64_t)(bytes - own) : 0;
}

bool exchange_add_body(struct daemon_exchange *exchange, struct span bytes) {
    int64_t total = beyond(exchange->body.count + bytes.length, OWN_BODY_BYTES);
    if (!claim_set(&exchange->claim, RESOURCE_BODY_BYTES, total, 0))
        return claim_refuse(&exchange->claim, RESOURCE_BODY_BYTES, total, &exchange->fault);
    return array_append(&exchange->body, bytes.bytes, bytes.length, 1, &exchange->fault.error) ||
           refuse_memory(&exchange->fault);
}

void exchange_drop_body(struct daemon_exchange *exchange) {
    struct memory_account *account = memory_account_swap(NULL);
    array_free(&exchange->body);
    memory_account_swap(account);
    claim_set(&exchange->claim, RESOURCE_BODY_BYTES, 0, 0);
}

/* The prompt's part is a guess. It is capped, so that it refuses nobody and two large requests can run side by side. */
bool exchange_estimate(struct daemon_exchange *exchange, struct memory_estimate *estimate) {
    size_t text = exchange->body.count, tree = json_tree_bytes(span_of_array(&exchange->body));
    bool converted = api_is_converted(exchange->admission.route->api);
    exchange->copy_bytes = TEXT_COPIES * text + (converted ? CONVERTED_TREES * (tree - text) : 0);
    size_t trees = tree + exchange->copy_bytes;
    int64_t certain = beyond(trees, OWN_WORK_BYTES), ceiling = claim_ceiling(&exchange->claim, RESOURCE_WORK_BYTES);
    int64_t likely = beyond(trees + PROMPT_BYTES_A_BYTE * text, OWN_WORK_BYTES);
    estimate->certain = MIN(certain, ceiling * 3 / 4);
    estimate->likely = MAX(estimate->certain, MIN(likely, ceiling * 3 / 8));
    return certain <= ceiling || claim_refuse(&exchange->claim, RESOURCE_WORK_BYTES, certain, &exchange->fault);
}

static bool hold_memory(struct daemon_exchange *exchange, size_t bytes) {
    if (!claim_set(&exchange->claim, RESOURCE_WORK_BYTES, beyond(bytes, OWN_WORK_BYTES), 0)) return false;
    exchange->memory.granted = MAX(bytes, OWN_WORK_BYTES);
    return true;
}

/* It never waits, since requests that hold memory could then wait for each other. */
static bool grant(struct memory_account *account) {
    struct daemon_exchange *exchange =
        (struct daemon_exchange *)((char *)account - offsetof(struct daemon_exchange, memory));
    size_t wanted = account->used + GRANT_BYTES;
    return hold_memory(exchange, wanted) ||
           claim_refuse(&exchange->claim, RESOURCE_WORK_BYTES, beyond(wanted, OWN_WORK_BYTES), &exchange->fault);
}

void exchange_settle(struct daemon_exchange *exchange) {
    hold_memory(exchange, exchange->memory.used);
}

void exchange_keep_only_answer(struct daemon_exchange *exchange) {
    exchange_drop_body(exchange);
    hold_memory(exchange, MIN(exchange->answer_size, exchange->memory.granted));
}

static void *answer(void *context) {
    struct daemon_exchange *exchange = context;
    size_t reserved = (size_t)exchange->claim.held[RESOURCE_WORK_BYTES];
    exchange->memory = (struct memory_account){.granted = OWN_WORK_BYTES + reserved, .grant = grant};
    memory_account_swap(&exchange->memory);
    if (!action_takes_body(exchange->admission.action))
        kmoe_set_silence_limit(exchange->client, MIN(exchange->client->silence_limit, STATUS_PATIENCE_SECONDS));
    /* It would keep a monitor's thread from /health. */
    if (exchange->admission.action == ACTION_PROPERTIES) kmoe_set_restart_wait(exchange->client, 0);
    if (exchange->admission.action <= ACTION_TEMPLATE)
        generation_answer(exchange);
    else if (exchange->admission.action <= ACTION_PROPERTIES)
        query_answer(exchange);
    else
        monitor_answer(exchange);
    close(exchange->stream[1]);
    return NULL;
}

static int start_thread(struct daemon_exchange *exchange) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int cause = pthread_create(&exchange->thread, &attributes, answer, exchange);
    pthread_attr_destroy(&attributes);
    return cause;
}

/* Each request has a connection of its own to the daemon, so none meets what is left of another's, or of a daemon that
 * has gone. */
bool exchange_start(struct daemon_exchange *exchange) {
    exchange->client = connection_clone(exchange->gateway->client);
    int cause = exchange->client && !pipe2(exchange->stream, O_CLOEXEC) ? 0 : errno;
    if (!cause && (cause = start_thread(exchange))) {
        close(exchange->stream[0]);
        close(exchange->stream[1]);
    }
    exchange->running = !cause;
    if (!cause) return true;
    kmoe_close(exchange->client);
    return refuse(&exchange->fault, 503, "overloaded", "the gateway cannot take another request: %s; try again later",
                  strerror(cause));
}

void exchange_interrupt(struct daemon_exchange *exchange) {
    kmoe_interrupt(exchange->client);
}

void exchange_join(struct daemon_exchange *exchange) {
    if (!exchange->running) return;
    exchange->running = false;
    close(exchange->stream[0]);
    kmoe_interrupt(exchange->client);
    pthread_join(exchange->thread, NULL);
    kmoe_close(exchange->client);
    claim_set(&exchange->claim, RESOURCE_GENERATIONS, 0, 0);
    claim_set(&exchange->claim, RESOURCE_MONITORS, 0, 0);
}

void exchange_answer(struct daemon_exchange *exchange, int status, struct json_object *value) {
    struct span text = json_written(value);
    free(exchange->answer);
    exchange->answer = strdup(text.bytes);
    exchange->answer_size = exchange->answer ? text.length : 0;
    exchange->status = exchange->answer ? status : 500;
    exchange->type = "application/json";
    json_object_put(value);
}

void exchange_send(struct daemon_exchange *exchange, struct span bytes) {
    exchange->streamed = true;
    while (bytes.length && !exchange->reader_left) {
        ssize_t written = write(exchange->stream[1], bytes.bytes, bytes.length);
        exchange->reader_left = written < 0 && errno != EINTR;
        if (written > 0) bytes = span_slice(bytes, (size_t)written, bytes.length);
    }
    exchange->last_sent = clock_seconds();
}

void exchange_send_event(struct daemon_exchange *exchange, const char *name, struct json_object *value) {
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
