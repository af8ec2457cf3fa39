/* One request and its answer. A thread of its own talks to the daemon and writes the answer, while the connection's
 * thread watches for a client that leaves. */
#pragma once

#include <pthread.h>

#include "client/gateway/quota.h"
#include "client/gateway/route.h"

/* What all requests share. */
struct gateway {
    struct guard guard;
    struct chat *chat;
    struct kmoe *client; /* makes no request: each exchange has a clone */
    struct counters *counters;
    /* Members of a chat request, as JSON text, since threads cannot share json-c's objects. */
    struct span defaults;
    int max_requests;    /* at once */
    uint32_t max_tokens; /* the one among them, or 0 */
};

struct token_usage {
    uint64_t prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens;
    double prefill_seconds, decode_seconds;
};

/* From exchange_start until exchange_join, the members below `stream` belong to the exchange's thread. */
struct daemon_exchange {
    const struct gateway *gateway;
    struct admission admission;
    bool expert_counts;
    struct kmoe *client;
    pthread_t thread;
    bool running;
    /* A pipe. Bytes on it are an event stream, and its capacity bounds what a slow client costs. If it closes with
     * none, the answer is whole, or a fault. */
    int stream[2];

    struct array body; /* bytes */
    size_t copy_bytes; /* the most that copies of its JSON take, beside the tree that json_read counts */
    struct claim claim;
    struct memory_account memory; /* the thread's, which draws on the claim */
    struct fault fault;
    int status;       /* of a whole answer */
    const char *type; /* likewise */
    char *answer;     /* likewise; owned */
    size_t answer_size;
    bool streamed;
    double last_sent; /* when the stream last got something */
    bool reader_left;
    struct token_usage tally;
    double first_token; /* when it came, or 0 */
};

/* The RESOURCE_WORK_BYTES to reserve before a start. */
struct memory_estimate {
    int64_t certain, likely;
};

/* These three set the fault if they fail. */
bool exchange_add_body(struct daemon_exchange *exchange, struct span bytes);
/* For a whole body. */
bool exchange_estimate(struct daemon_exchange *exchange, struct memory_estimate *estimate);
bool exchange_start(struct daemon_exchange *exchange);
/* Cancels what the daemon is doing for it. The answer then says that the gateway is stopping. */
void exchange_interrupt(struct daemon_exchange *exchange);
/* Ends the stream, if it has not ended, and waits for the thread. */
void exchange_join(struct daemon_exchange *exchange);
/* Once no thread runs: gives back all but the answer's memory and the connection. */
void exchange_keep_only_answer(struct daemon_exchange *exchange);

/* For the exchange's thread: frees the body, and gives back the memory that was reserved but is not in use. */
void exchange_drop_body(struct daemon_exchange *exchange);
void exchange_settle(struct daemon_exchange *exchange);

/* These are for the exchange's thread, and take over `value`. */
void exchange_answer(struct daemon_exchange *exchange, int status, struct json_object *value);
/* `name` may be NULL. */
void exchange_send_event(struct daemon_exchange *exchange, const char *name, struct json_object *value);
void exchange_send(struct daemon_exchange *exchange, struct span bytes);
