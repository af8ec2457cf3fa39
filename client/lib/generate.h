/* Inside libkmoe: generate requests that do not block, so that several can be in flight on one connection. */
#pragma once

#include "client/lib/connection.h"

/* As in GenerateRequest. */
struct prompt_branch_points {
    uint32_t system_tokens, lasting_tokens;
};

/* The caller sets the first three, perhaps the fourth, and zeroes the rest. */
struct generate_stream {
    const struct kmoe_generate_options *options;
    kmoe_token_callback *on_token;
    void *context;
    struct prompt_branch_points branch_points;

    uint64_t id; /* of the request while it is in flight, and otherwise 0 */
    struct kmoe_outcome outcome;
    ProtobufCBinaryData mask; /* owned. The masks of drafts lie after it */
    size_t max_drafts;        /* 0 if the daemon takes a mask for each token */

    /* For generate_resume. */
    const int32_t *prompt;
    size_t prompt_count;
    int32_t *reply; /* owned: the tokens so far, if the client waits for restarts */
    size_t reply_count, reply_room;
    size_t masked_count;       /* reply_count when `guide` last filled the mask */
    uint32_t max_cached;       /* a token is cached only if no daemon has computed it for this request */
    double began, first_token; /* clock_seconds */
    bool resumed;
};

/* Sends the request, on a client that has passed connection_ensure. A guided one needs the model's `vocabulary`, and
 * the status's `guided_drafts`. `tokens` must last until generate_close. */
enum kmoe_result generate_start(struct kmoe *client, struct generate_stream *stream, const int32_t *tokens,
                                size_t count, uint32_t vocabulary, uint32_t guided_drafts);

/* After restart_await, asks the new daemon for the rest of the reply. */
enum kmoe_result generate_resume(struct kmoe *client, struct generate_stream *stream);

/* Hands the callbacks a reply that has the stream's id. After a failure, call generate_close unless restart_is_due. */
enum kmoe_result generate_take(struct kmoe *client, struct generate_stream *stream, const Kmoe__Reply *reply);

/* Frees what it owns, and cancels the request if it is in flight. It does not wait, and keeps the client's message. */
void generate_close(struct kmoe *client, struct generate_stream *stream);
