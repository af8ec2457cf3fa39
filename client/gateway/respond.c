/* Turns what an exchange produces into an HTTP response. */
#include <errno.h>
#include <poll.h>
#include <unistd.h>

#include "client/gateway/call.h"

#define CONTENT_SECURITY_POLICY                                                                                        \
    "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"

enum { STREAM_BLOCK = 16384 };

/* A request that holds a quota keeps its connection for as long as its client reads. */
static bool begin_sending(const struct http_call *call) {
    return call_enter(call, call->exchange.claim.held[RESOURCE_REQUESTS] ? PHASE_SENDING : PHASE_IDLE);
}

static ssize_t read_stream(void *context, uint64_t position, char *buffer, size_t size) {
    (void)position;
    struct http_call *call = context;
    enum news news = call_await_exchange(call);
    if (!begin_sending(call)) news = NEWS_CLIENT_LEFT;
    if (news == NEWS_END) return MHD_CONTENT_READER_END_OF_STREAM;
    ssize_t count = news == NEWS_BYTES ? read(call->exchange.stream[0], buffer, size) : -1;
    return count > 0 ? count : MHD_CONTENT_READER_END_WITH_ERROR;
}

static ssize_t read_whole(void *context, uint64_t position, char *buffer, size_t size) {
    const struct http_call *call = context;
    if (position == call->body.length) return MHD_CONTENT_READER_END_OF_STREAM;
    if (!begin_sending(call)) return MHD_CONTENT_READER_END_WITH_ERROR;
    if (size > call->body.length - position) size = call->body.length - position;
    memcpy(buffer, call->body.bytes + position, size);
    return (ssize_t)size;
}

/* The acceptor ends the wait for a client that does not read. */
static bool send_all(const struct http_call *call, const char *bytes, size_t size) {
    while (size) {
        ssize_t sent = send(call->socket, bytes, size, MSG_NOSIGNAL);
        if (sent < 0 && errno != EAGAIN && errno != EINTR) return false;
        if (sent < 0) poll(&(struct pollfd){.fd = call->socket, .events = POLLOUT}, 1, -1);
        if (sent > 0) bytes += sent, size -= (size_t)sent;
    }
    return true;
}

static enum MHD_Result print_header(void *out, enum MHD_ValueKind kind, const char *name, const char *value) {
    (void)kind;
    fprintf(out, "%s: %s\r\n", name, value);
    return MHD_YES;
}

/* libmicrohttpd cannot answer while a body is still coming, nor go on from a status line that has begun. A stream that
 * is sent this way ends with its connection. */
static bool send_directly(struct http_call *call, int status, struct MHD_Response *response,
                          MHD_ContentReaderCallback reader) {
    char *head = NULL, block[STREAM_BLOCK];
    size_t size;
    FILE *out = open_memstream(&head, &size);
    if (!out) return false;
    fprintf(out, STATUS_LINE_START "%d %s\r\n", status, MHD_get_reason_phrase_for((unsigned)status));
    if (reader == read_whole) fprintf(out, "Content-Length: %zu\r\n", call->body.length);
    MHD_get_response_headers(response, print_header, out);
    fputs("\r\n", out);
    bool ok = !fclose(out) && send_all(call, head + call->probes, size - call->probes);
    free(head);
    for (uint64_t position = 0; ok && !call->head_only;) {
        ssize_t count = reader(call, position, block, sizeof block);
        if (count == MHD_CONTENT_READER_END_OF_STREAM) break;
        ok = count > 0 && send_all(call, block, (size_t)count);
        position += (uint64_t)count;
    }
    return ok;
}

static void add_cors_headers(const struct http_call *call, struct MHD_Response *response) {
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

static enum MHD_Result queue(struct http_call *call, int status, const char *type, MHD_ContentReaderCallback reader) {
    const struct admission *admission = &call->exchange.admission;
    const char *code = reader == read_whole ? call->exchange.fault.code : NULL; /* a stream's thread still runs */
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
        /* The openai and anthropic packages would otherwise send it again by themselves. */
        {"X-Should-Retry", code && !strcmp(code, CRASHED_CODE) ? "false" : NULL},
        {"X-Accel-Buffering", reader == read_stream ? "no" : NULL}, /* or nginx holds the events back */
        /* Without it, Codex adds its own guess at earlier reasoning to the usage, and compacts too soon. */
        {"X-Reasoning-Included", reader == read_stream && admission->route->api == API_RESPONSES ? "true" : NULL},
        {"Connection", call->direct || acceptor_is_full(call->server->acceptor) ? "close" : NULL},
    };
    uint64_t size = reader == read_whole ? call->body.length : MHD_SIZE_UNKNOWN;
    struct MHD_Response *response =
        begin_sending(call) ? MHD_create_response_from_callback(size, STREAM_BLOCK, reader, call, NULL) : NULL;
    if (!response) return MHD_NO;
    call->committed = true;
    for (size_t i = 0; i < sizeof headers / sizeof *headers; i++)
        if (headers[i][1]) MHD_add_response_header(response, headers[i][0], headers[i][1]);
    if (admission->foreign) add_cors_headers(call, response);
    call->delivered = call->direct && send_directly(call, status, response, reader);
    enum MHD_Result result = call->direct ? MHD_NO : MHD_queue_response(call->connection, (unsigned)status, response);
    MHD_destroy_response(response);
    return result;
}

/* `bytes` last as long as the call. */
static enum MHD_Result queue_whole(struct http_call *call, int status, const char *type, const char *bytes,
                                   size_t size) {
    call->exchange.status = status;
    call->body = (struct span){bytes, size};
    return queue(call, status, type, read_whole);
}

enum MHD_Result call_respond(struct http_call *call) {
    struct daemon_exchange *exchange = &call->exchange;
    const struct page_file *file = exchange->admission.file;
    if (!exchange->fault.status) {
        if (exchange->admission.action == ACTION_PREFLIGHT) return queue_whole(call, 204, NULL, "", 0);
        if (file) return queue_whole(call, 200, file->type, file->bytes, (size_t)(file->end - file->bytes));
        enum news news = call_start_exchange(call);
        if (!news) news = call_await_exchange(call);
        if (news == NEWS_CLIENT_LEFT) return MHD_NO;
        if (news == NEWS_BYTES) return queue(call, 200, "text/event-stream; charset=utf-8", read_stream);
        exchange_join(exchange);
    }
    if (exchange->fault.status)
        exchange_answer(exchange, exchange->fault.status, fault_json(&exchange->fault, exchange->admission.form));
    exchange_keep_only_answer(exchange);
    if (!exchange->answer) return MHD_NO;
    return queue_whole(call, exchange->status, exchange->type, exchange->answer, exchange->answer_size);
}
