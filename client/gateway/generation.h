/* Runs an order's prompts and choices, and hands what comes to the writer of its API. */
#pragma once

#include <time.h>

#include "client/gateway/exchange.h"

/* What generation_keep counts for the objects around a choice, a block or a call. */
enum { ITEM_BYTES = 2048 };

enum block_kind { BLOCK_REASONING, BLOCK_TEXT, BLOCK_CALL };

/* A stretch of a reply that is of one kind, as Anthropic's content blocks and the Responses API's items are. */
struct reply_block {
    enum block_kind kind;
    struct array text;                             /* bytes; a call's arguments */
    struct json_object *call_id, *name, *logprobs; /* owned, or NULL */
};

/* What is kept for each reply of a batch. */
struct reply_state {
    struct generation *generation;
    struct chat_turn *turn;
    int index;                    /* over all prompts and choices */
    bool opened;                  /* the writer has opened it */
    bool in_custom_call;          /* the last call is a custom tool's */
    bool counted;                 /* in the tally */
    struct json_object *logprobs; /* those that have not been written; owned */
    size_t characters;            /* of the prompt and the reply so far */
    size_t unsent_bytes;          /* that generation_keep has counted, since a stream last gave them back */
};

struct generation {
    struct daemon_exchange *exchange;
    const struct reply_writer *writer;
    struct order order;
    char id[25]; /* random hexadecimal digits */
    time_t created;
    double began;              /* clock_seconds */
    bool opened;               /* the writer has opened a reply */
    struct reply_state *reply; /* the one that the writer is being called for */
    struct token_usage before_batch;
    int unfinished;         /* replies that the writer has yet to close */
    size_t overflow_tokens; /* of a prompt that the context cannot hold, or 0 */

    /* The writer's. The JSON is owned. */
    struct json_object *model;
    struct json_object *choices; /* those that are done */
    struct array blocks;
    int sequence; /* events so far */
    double last_event;
};

/* The order of calls is (open, take..., close) for each reply, and then finish. Those of several replies interleave. */
struct reply_writer {
    void (*open)(struct generation *generation);
    void (*take)(struct generation *generation, const struct chat_event *event);
    void (*close)(struct generation *generation, const struct chat_reply *reply);
    void (*finish)(struct generation *generation); /* may be NULL */
    /* These two are for a stream that has begun. */
    void (*keep_alive)(struct generation *generation);
    void (*break_off)(struct generation *generation);
};

extern const struct reply_writer chat_writer, completions_writer, responses_writer, messages_writer, infill_writer;

/* write_chat.c, for /infill too. */
struct json_object *timings_json(const struct generation *generation);
void generation_send_error(struct generation *generation);

/* Codex ends its turn at a context overflow that comes as an error. It compacts and goes on after a response that does
 * not end the turn, and whose usage is over its limit. If the fault is such an overflow, this sends one in its place.
 */
bool responses_ask_to_compact(struct generation *generation);

/* For ACTION_GENERATE, ACTION_COUNT and ACTION_TEMPLATE. */
void generation_answer(struct daemon_exchange *exchange);

/* generation_batch.c */
bool generation_run(struct generation *generation);
/* The turn for one of the order's prompts, which the caller frees. NULL sets the fault. */
struct chat_turn *generation_prepare(struct generation *generation, size_t prompt);

/* The generation's id after `prefix`, and before `number` unless that is negative. */
struct json_object *generation_id(const struct generation *generation, const char *prefix, int number);

/* A line that readers of event streams pass over. */
void generation_send_comment(struct generation *generation);
/* A restart_listener for a generation. It keeps a stream alive that may have no reply open. */
bool generation_keep_waiting(void *context);

/* Counts so many bytes of JSON that the answer will hold. If they are refused, the fault is set. */
void generation_keep(struct generation *generation, size_t bytes);
void generation_keep_text(struct generation *generation, struct span text);
/* json_frozen, counted likewise. */
struct json_object *generation_freeze(struct generation *generation, struct json_object *value);
/* For a stream whose writer now holds none of that. */
void generation_sent(struct generation *generation);

/* A token and its alternatives, as the chat and Responses APIs list them; frozen. */
struct json_object *token_logprobs_json(struct generation *generation, const struct chat_event *event);
struct json_object *logprob_json(float logprob);

/* Calls that a writer of blocks gets from blocks_take. */
struct block_hooks {
    void (*start)(struct generation *generation, size_t index);
    void (*grow)(struct generation *generation, size_t index, struct span text);
    void (*stop)(struct generation *generation, size_t index);
};

void blocks_take(struct generation *generation, const struct chat_event *event, const struct block_hooks *hooks);
/* Stops the last block. A reply with none gets an empty text, since clients read the first without looking. */
void blocks_end(struct generation *generation, const struct block_hooks *hooks);
void blocks_free(struct generation *generation);

static inline struct reply_block *block_at(const struct generation *generation, size_t index) {
    return (struct reply_block *)generation->blocks.items + index;
}
