/* Turns what an exchange produces into an HTTP response, and notices a client that leaves meanwhile. */
#include <errno.h>
#include <poll.h>
#include <unistd.h>

#include "client/gateway/call.h"

#define CONTENT_SECURITY_POLICY                                                                                        \
    "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"

enum { STREAM_BLOCK = 16384 };

enum news { NEWS_BYTES, NEWS_END, NEWS_CLIENT_LEFT };

static enum news poll_exchange(struct call *call) {
    for (;;) {
        struct pollfd watched[] = {{.fd = call->socket, .events = POLLRDHUP},
                                   {.fd = call->exchange.stream[0], .events = POLLIN},
                                   {.fd = call->interrupted ? -1 : call->server->stopping, .events = POLLIN}};
        if ((poll(watched, 3, -1) < 0 && errno != EINTR) || watched[0].revents) return NEWS_CLIENT_LEFT;
        if (watched[2].revents) {
            call->interrupted = true;
            exchange_interrupt(&call->exchange);
        }
        if (watched[1].revents) return watched[1].revents & POLLIN ? NEWS_BYTES : NEWS_END;
    }
}

/* Waiting for the daemon is not idling. Going from no timeout to one starts the count anew. */
static enum news await_exchange(struct call *call) {
    enum news news = poll_exchange(call);
    MHD_set_connection_option(call->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    MHD_set_connection_option(call->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                              (unsigned)call->server->settings.idle_seconds);
    return news;
}

static ssize_t read_stream(void *context, uint64_t position, char *buffer, size_t size) {
    (void)position;
    struct call *call = context;
    enum news news = await_exchange(call);
    if (news == NEWS_END) return MHD_CONTENT_READER_END_OF_STREAM;
    ssize_t count = news == NEWS_BYTES ? read(call->exchange.stream[0], buffer, size) : -1;
    return count > 0 ? count : MHD_CONTENT_READER_END_WITH_ERROR;
}

static void add_cors_headers(const struct call *call, struct MHD_Response *response) {
    MHD_add_response_header(response, "Access-Control-Allow-Origin", call_header(call, "Origin"));
    MHD_add_response_header(response, "Access-Control-Expose-Headers", "Retry-After");
    if (call->exchange.admission.action != ACTION_PREFLIGHT) return;
    /* The packages add headers of their own. libmicrohttpd refuses a value with a line break. */
    const char *wanted = call_header(call, "Access-Control-Request-Headers");
    if (wanted) MHD_add_response_header(response, "Access-Control-Allow-Headers", wanted);
    MHD_add_response_header(response, "Access-Control-Allow-Methods", call->exchange.admission.methods);
    MHD_add_response_header(response, "Access-Control-Allow-Private-Network", "true");
    MHD_add_response_header(response, "Access-Control-Max-Age", "600");
}

/* Takes over `response`, which may be NULL. */
static enum MHD_Result queue(struct call *call, int status, const char *type, struct MHD_Response *response) {
    const struct admission *admission = &call->exchange.admission;
    const char *const headers[][2] = {
        {"Content-Type", type},
        {"Cache-Control", "no-store"},
        {"Content-Security-Policy", CONTENT_SECURITY_POLICY},
        {"X-Content-Type-Options", "nosniff"},
        {"X-Frame-Options", "DENY"},
        {"Referrer-Policy", "same-origin"},
        {"Allow", status == 405 || status == 204 ? admission->methods : NULL},
        {"WWW-Authenticate", status == 401 ? "Bearer" : NULL},
        {"Retry-After", status == 429 || status == 503 ? "1" : NULL},
    };
    if (!response) return MHD_NO;
    for (size_t i = 0; i < sizeof headers / sizeof *headers; i++)
        if (headers[i][1]) MHD_add_response_header(response, headers[i][0], headers[i][1]);
    if (admission->foreign) add_cors_headers(call, response);
    enum MHD_Result result = MHD_queue_response(call->connection, (unsigned)status, response);
    MHD_destroy_response(response);
    return result;
}

/* `bytes` last as long as the call. */
static enum MHD_Result queue_whole(struct call *call, int status, const char *type, const char *bytes, size_t size) {
    call->exchange.status = status;
    return queue(call, status, type, MHD_create_response_from_buffer(size, (void *)bytes, MHD_RESPMEM_PERSISTENT));
}

static enum MHD_Result queue_stream(struct call *call) {
    struct MHD_Response *response =
        MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK, read_stream, call, NULL);
    if (response) MHD_add_response_header(response, "X-Accel-Buffering", "no"); /* or nginx holds the events back */
    return queue(call, 200, "text/event-stream; charset=utf-8", response);
}

static void answer_with_fault(struct exchange *exchange) {
    exchange_answer(exchange, exchange->fault.status, fault_json(&exchange->fault, exchange->admission.form));
}

enum MHD_Result call_respond(struct call *call) {
    struct exchange *exchange = &call->exchange;
    const struct page_file *file = exchange->admission.file;
    if (!exchange->fault.status) {
        if (exchange->admission.action == ACTION_PREFLIGHT) return queue_whole(call, 204, NULL, "", 0);
        if (file) return queue_whole(call, 200, file->type, file->bytes, (size_t)(file->end - file->bytes));
        enum news news = exchange_start(exchange) ? await_exchange(call) : NEWS_END;
        if (news == NEWS_CLIENT_LEFT) return MHD_NO;
        if (news == NEWS_BYTES) return queue_stream(call);
        exchange_join(exchange);
    }
    if (exchange->fault.status) answer_with_fault(exchange);
    if (!exchange->answer) return MHD_NO;
    return queue_whole(call, exchange->status, exchange->type, exchange->answer, exchange->answer_size);
}

void call_refuse_midway(struct call *call) {
    struct exchange *exchange = &call->exchange;
    answer_with_fault(exchange);
    bool foreign = exchange->admission.foreign;
    dprintf(call->socket,
            "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n%s%s%s%s"
            "X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n%s",
            exchange->status, MHD_get_reason_phrase_for((unsigned)exchange->status), exchange->answer_size,
            exchange->status == 429 ? "Retry-After: 1\r\n" : "", foreign ? "Access-Control-Allow-Origin: " : "",
            foreign ? call_header(call, "Origin") : "", foreign ? "\r\n" : "",
            exchange->answer ? exchange->answer : "");
}
