/* The log's line for a request. It has no prompt, reply, query or header, save what an error quotes. */
#include <inttypes.h>
#include <netdb.h>

#include "client/gateway/call.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"

/* Only printable ASCII is left, so that no text can start a line or steer a terminal. */
static void escape(const char *text, char *out, size_t size) {
    size_t used = 0;
    for (; *text && used + 5 < size; text++) {
        uint8_t byte = (uint8_t)*text;
        bool plain = byte >= ' ' && byte <= '~' && byte != '\\';
        used += (size_t)snprintf(out + used, size - used, plain ? "%c" : "\\x%02x", byte);
    }
    out[used] = 0;
}

void call_log(const struct http_call *call, int status) {
    const struct daemon_exchange *exchange = &call->exchange;
    const struct token_usage *tally = &exchange->tally;
    if (status < 400 && call->server->settings.quiet) return;
    char peer[NI_MAXHOST] = "?", line[4 * sizeof call->line + 5], tokens[128] = "", reason[1024];
    getnameinfo(MHD_get_connection_info(call->connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr,
                sizeof(struct sockaddr_in6), peer, sizeof peer, NULL, 0, NI_NUMERICHOST);
    escape(call->line, line, sizeof line);
    if (tally->prompt_tokens)
        snprintf(tokens, sizeof tokens, ", %" PRIu64 " tokens in (%" PRIu64 " cached), %" PRIu64 " out",
                 tally->prompt_tokens, tally->cached_tokens, tally->completion_tokens);
    escape(status == STATUS_CLIENT_LEFT ? "the client left, or was too slow"
           : exchange->fault.status     ? exchange->fault.error.message
                                        : "",
           reason, sizeof reason);
    log_write(status == 500 ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO, "%s %s %d, %.3f s%s%s%s", peer, line, status,
              clock_seconds() - call->start, tokens, *reason ? ": " : "", reason);
}
