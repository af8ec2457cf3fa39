/* From a request in OpenAI's form to a reply's reasoning, content and tool calls: all that the chat command and the
 * gateway's APIs share. */
#pragma once

#include "client/lib/kmoe.h"
#include "client/text/span.h"

struct json_object;

/* KMOE_INVALID_ARGUMENT, KMOE_CONTEXT_EXCEEDED and KMOE_UNSUPPORTED are the request's fault. */
struct chat_failure {
    enum kmoe_result result;
    char parameter[96]; /* the member at fault, as in "messages[2].content", or "" */
    struct error error;
};

/* Reads a request's bytes: strict JSON in UTF-8, after a byte order mark if there is one, that is one object and nests
 * at most 128 deep. NULL sets the failure. */
struct json_object *chat_parse(struct span text, struct chat_failure *failure);

/* Keeps the daemon's tokenizer and template between requests, and replaces them when the daemon has another model.
 * Any number of threads may share it, each with a client of its own. */
struct chat;

/* `template_path` is NULL, or a file that takes the place of the model's template. NULL sets the error. */
struct chat *chat_open(const char *template_path, struct error *error);
void chat_close(struct chat *chat);
/* Lets it keep so many bytes of the texts that it has tokenized, apart for each salt. Call it before any request. */
void chat_cache_tokens(struct chat *chat, size_t bytes);

/* A request that has been checked, with its prompt as tokens. */
struct chat_turn;

enum chat_input {
    /* messages, tools, tool_choice, parallel_tool_calls, chat_template_kwargs, reasoning_effort, add_generation_prompt
     * and continue_final_message. A message may have reasoning_content. */
    CHAT_MESSAGES,
    /* The same, for a turn that is checked, counted or shown, and not run. */
    CHAT_DRY_RUN,
    /* prompt: one text, whose control tokens count, or one list of ids. The whole reply is content. */
    CHAT_PROMPT,
    /* Messages, for a turn that is not run: its text is just what the template makes of them, and it has no tokens. */
    CHAT_TEMPLATE,
};

/* Both inputs also take max_tokens or max_completion_tokens, temperature, top_p, top_k, min_p, repetition_penalty,
 * presence_penalty, frequency_penalty, logit_bias, seed, stop, ignore_eos, logprobs (true or false), top_logprobs,
 * response_format, thinking_budget_tokens, n_indent and t_max_predict_ms. Sampling that is absent or null comes from
 * the model's files. Other members are the caller's.
 *
 * A prompt that is too long is no failure yet, so that it can be counted, unless it is megabytes too long. NULL sets
 * the failure. */
struct chat_turn *chat_prepare(struct chat *chat, struct kmoe *client, struct json_object *request,
                               enum chat_input input, struct chat_failure *failure);
void chat_turn_free(struct chat_turn *turn);

const char *chat_model_name(const struct chat_turn *turn);
size_t chat_prompt_tokens(const struct chat_turn *turn);
/* The prompt as text, which is valid UTF-8. */
struct span chat_prompt_text(const struct chat_turn *turn);

struct chat_token {
    struct span bytes; /* which may be part of a character */
    const char *text;  /* the same, with U+FFFD for what is not UTF-8 */
    float logprob;
};

enum chat_event_kind {
    CHAT_WAITING,   /* nothing new, but the daemon has the request. Some event comes about every second */
    CHAT_REASONING, /* more `text` */
    CHAT_CONTENT,   /* likewise */
    CHAT_TOOL_CALL, /* a tool call begins, with `call_id` and `call_name`. The one before it is complete */
    CHAT_ARGUMENTS, /* more `text` of that call's arguments */
    CHAT_LOGPROB,   /* `token` and its `top`, if the request wants them; it comes before the text that it adds */
};

/* Its pointers last for the call. The kinds may follow one another in any order. */
struct chat_event {
    enum chat_event_kind kind;
    bool restarting;  /* with CHAT_WAITING: no daemon has the request, and the next one is awaited */
    struct span text; /* whole characters, at least one */
    size_t call;      /* counts from 0 */
    const char *call_id, *call_name;
    struct chat_token token;
    const struct chat_token *top;
    size_t top_count;
};

/* Returns false to cancel the request. */
typedef bool chat_listener(void *context, const struct chat_event *event);

enum chat_finish {
    CHAT_FINISH_STOP,
    CHAT_FINISH_STOP_STRING,
    CHAT_FINISH_LENGTH, /* the last call's arguments may then be cut short */
    CHAT_FINISH_TOOL_CALLS,
};

struct chat_call {
    const char *id, *name;
    struct span arguments; /* a JSON object, unless the token limit has cut it */
};

/* The events' texts, joined. A NUL follows each span. */
struct chat_reply {
    struct span reasoning, content;
    const struct chat_call *calls;
    size_t call_count;
    enum chat_finish finish;
    struct span stop_string; /* with CHAT_FINISH_STOP_STRING */
    uint32_t prompt_tokens, cached_tokens, completion_tokens;
    uint32_t reasoning_tokens; /* among the completion's */
    double prefill_seconds, decode_seconds;
};

/* Generates one reply. `choice` counts the replies to one request from 0, so that each gets a seed of its own.
 * `listener` may be NULL. A request that the daemon refuses fails before any event but those that are `restarting`.
 * `*reply` lasts until the turn is run again or freed, and after a failure it holds what had come. */
bool chat_run(struct chat_turn *turn, struct kmoe *client, int choice, chat_listener *listener, void *context,
              const struct chat_reply **reply, struct chat_failure *failure);

/* One reply of a batch. The caller sets the first three, and zeroes the rest. */
struct chat_job {
    struct chat_turn *turn; /* several jobs may have the same */
    int choice;
    void *context; /* for the listeners */
    struct chat_reply reply;
    struct array reasoning, content, calls, call_texts; /* what `reply` points into */
};

/* Returns false to cancel the rest of the batch. */
typedef bool chat_end_listener(void *context, const struct chat_reply *reply);

/* The daemon takes 256 requests on a connection. */
enum { MAX_BATCH_JOBS = 128 };

/* chat_run for up to MAX_BATCH_JOBS replies at once, whose events interleave. The first failure ends them all. */
bool chat_run_batch(struct chat_job *jobs, size_t count, struct kmoe *client, chat_listener *listener,
                    chat_end_listener *on_end, struct chat_failure *failure);
void chat_job_free(struct chat_job *job);

/* Gives a CHAT_LOGPROB for each of the prompt's tokens. That of the first is NaN, since nothing predicts it. */
bool chat_score_prompt(struct chat_turn *turn, struct kmoe *client, chat_listener *listener, void *context,
                       struct chat_failure *failure);

enum chat_query_kind {
    CHAT_TOKENIZE,   /* content, add_special, parse_special and with_pieces */
    CHAT_DETOKENIZE, /* tokens */
    CHAT_PROPERTIES, /* the sampling that is to be shown in place of the model's */
};

/* The answer of llama-server's /tokenize, /detokenize or /props, which the caller frees. NULL sets the failure. */
struct json_object *chat_query(struct chat *chat, struct kmoe *client, enum chat_query_kind kind,
                               struct json_object *request, struct chat_failure *failure);
