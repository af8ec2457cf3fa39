/* libkmoe: kmoed's protocol as a C API. Build with `pkg-config --cflags --libs kmoe`.
 *
 * Calls block. One thread at a time may use a `struct kmoe`; open several for requests that run side by side.
 * Later versions add members at the end of a struct and values at the end of an enum. So the library owns the structs
 * that it hands out, which last until the callback returns or the next call on that client; and the one struct that
 * the caller owns says its size. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* After anything but KMOE_OK, kmoe_message says what happened. The client stays usable, and connects again. */
enum kmoe_result {
    KMOE_OK,
    KMOE_FAILED,    /* any cause not listed here */
    KMOE_NO_DAEMON, /* nothing listens at the endpoint */
    KMOE_LOST,      /* the daemon stopped, died or fell silent during the request */
    KMOE_NOT_READY, /* the model is still loading */
    KMOE_BUSY,      /* the daemon has too many requests: try again later */
    KMOE_INVALID_ARGUMENT,
    KMOE_CONTEXT_EXCEEDED,  /* more tokens than one sequence may have */
    KMOE_UNSUPPORTED,       /* this daemon or this model cannot do that */
    KMOE_CANCELLED,         /* by kmoe_interrupt, or by a callback */
    KMOE_DEADLINE_EXCEEDED, /* see kmoe_set_timeout */
    KMOE_CRASHED,           /* see kmoe_set_restart_wait */
};

struct kmoe;

/* `endpoint` is a ZeroMQ endpoint, or NULL to find the daemon of this user or of the system. The first request
 * connects. NULL, with errno set, if memory or descriptors are short. */
struct kmoe *kmoe_open(const char *endpoint);
void kmoe_close(struct kmoe *client);

/* The last failure, as a sentence. */
const char *kmoe_message(const struct kmoe *client);

/* A daemon at work sends something every second. One that is silent this long counts as lost. The default is 60. */
void kmoe_set_silence_limit(struct kmoe *client, double seconds);

/* For a daemon that listens with keys: the files that "kmoe keygen" wrote, of this client's secret key and of the
 * daemon's public one. They are used on TCP alone. */
enum kmoe_result kmoe_set_keys(struct kmoe *client, const char *secret_key_file, const char *daemon_key_file);

/* The daemon ends each later request that takes longer, its time in the queue included. 0 is no limit. */
void kmoe_set_timeout(struct kmoe *client, double seconds);

/* If the daemon crashes or restarts, later requests wait this long for one with the same model, and go on from their
 * last token or row. Callbacks get each of those once, and on_progress is told `queued` meanwhile. Nothing waits after
 * "kmoe stop", and a request's second crash ends it with KMOE_CRASHED. With 0, the default, a request fails at once. */
void kmoe_set_restart_wait(struct kmoe *client, double seconds);

/* Later requests share cached prefixes only with others that have this salt, of at most 64 bytes. */
enum kmoe_result kmoe_set_salt(struct kmoe *client, const void *salt, size_t size);

/* Cancels the call in progress, or else the next one. Any thread or signal handler may call this. */
void kmoe_interrupt(struct kmoe *client);

/* Status */

enum kmoe_state { KMOE_STARTING, KMOE_LOADING, KMOE_READY };

/* What the daemon does not know yet is 0 or "". */
struct kmoe_status {
    enum kmoe_state state;
    const char *model;
    uint32_t vocabulary; /* logits in a row */
    uint32_t context;    /* most tokens in one sequence */
    bool has_tokenizer;
    uint64_t loaded_bytes, total_bytes;
    const char *json; /* the protocol's whole Status, under its field names */
};

enum kmoe_result kmoe_status(struct kmoe *client, const struct kmoe_status **status);

/* Returns once the model is ready; the daemon need not have started yet. A negative `seconds` waits for ever.
 * KMOE_FAILED if the daemon has a fault that keeps it from computing. */
enum kmoe_result kmoe_wait(struct kmoe *client, double seconds);

/* Requests. Each streams to a callback, which gets `context` and returns false to cancel. No token is added to
 * `tokens`, not even a BOS. */

/* Log-probabilities are natural, and the model's own: before bias, penalties and temperature. */
struct kmoe_token {
    int32_t id;
    float logprob;
    size_t top_count; /* the likeliest tokens at this position, in falling order */
    const int32_t *top_ids;
    const float *top_logprobs;
};

typedef bool kmoe_token_callback(void *context, const struct kmoe_token *token);

/* While no token comes, about every second: whether the request is still queued, and how much of its prompt is done. */
typedef bool kmoe_progress_callback(void *context, bool queued, size_t computed_tokens);

/* Before each token: sets bit id % 8 of mask[id / 8] for each token that may come next, the EOS ids among them. The
 * mask starts out as the last call left it, and at first as zeros. */
typedef bool kmoe_mask_callback(void *context, uint8_t *mask, size_t size);

/* Speculative decoding of structured output. Each token is still sampled under its own mask, so drafts change only the
 * speed. */
struct kmoe_drafts {
    /* What the daemon would draft, knowing no grammar, and the chance of each if those before it are accepted. */
    size_t proposed_count;
    const int32_t *proposed_ids;
    const float *proposed_chances;
    size_t max_count;
    float min_chance; /* a draft saves time if it and all before it are accepted with this chance */
    size_t mask_size;
    const uint8_t *next_mask; /* as the mask callback has just left it */

    /* The callback sets these. */
    size_t count;
    int32_t *ids;   /* [max_count]: the tokens that are likely to come next */
    uint8_t *masks; /* [max_count][mask_size], zeros at first: the tokens that may follow each */
};

typedef bool kmoe_draft_callback(void *context, struct kmoe_drafts *drafts);

/* Zero means off. Applied in this order: mask, bias, penalties, temperature, top-k, top-p, min-p. */
struct kmoe_generate_options {
    size_t size;         /* sizeof(struct kmoe_generate_options) */
    uint32_t max_tokens; /* 0: until the context is full */
    float temperature;   /* 0: greedy */
    uint32_t top_k;
    float top_p, min_p;
    float repetition_penalty, presence_penalty, frequency_penalty;
    bool seeded; /* `seed` holds; otherwise each request gets a fresh one */
    bool ignore_eos;
    bool logprobs;
    uint32_t top_logprobs;
    uint64_t seed;
    size_t bias_count;
    const int32_t *bias_ids;
    const float *biases; /* added to the logits; -INFINITY bans a token */
    size_t stop_count;
    const int32_t *stop_ids; /* end the reply, as the model's EOS ids do */
    kmoe_progress_callback *on_progress;
    kmoe_mask_callback *guide; /* for structured output: makes the request guided by token masks */
    /* With `guide`: may be called after it. `guide` is then skipped for the tokens whose masks this has given. */
    kmoe_draft_callback *draft;
};

enum kmoe_finish { KMOE_FINISH_STOP = 1, KMOE_FINISH_LENGTH };

/* After a restart, the times are the client's own, with queue_seconds in prefill_seconds, and only the last daemon's
 * drafts count. */
struct kmoe_outcome {
    enum kmoe_finish finish;
    int32_t stop_id; /* the token that stopped the reply, which the callback does not get; otherwise -1 */
    uint32_t prompt_tokens, cached_tokens, generated_tokens;
    double queue_seconds, prefill_seconds, decode_seconds;
    uint32_t drafted_tokens, accepted_tokens;
};

/* `options` may be NULL for all zero, and `outcome` may be NULL. */
enum kmoe_result kmoe_generate(struct kmoe *client, const int32_t *tokens, size_t count,
                               const struct kmoe_generate_options *options, kmoe_token_callback *on_token,
                               void *context, const struct kmoe_outcome **outcome);

/* `logits` are those of the token that follows tokens[position]. */
typedef bool kmoe_row_callback(void *context, size_t position, const float *logits, size_t vocabulary);

/* A row for each position in order, or for the last only. */
enum kmoe_result kmoe_logits(struct kmoe *client, const int32_t *tokens, size_t count, bool last_only,
                             kmoe_row_callback *on_row, void *context);

/* Each of tokens[first] to the last, with its log-probability after those before it. `first` is at least 1. */
enum kmoe_result kmoe_score(struct kmoe *client, const int32_t *tokens, size_t count, size_t first,
                            kmoe_token_callback *on_token, void *context);

/* Text. It is tokenized in this process, with the model's own tokenizer. */

enum kmoe_text_flags {
    /* This is the start of a text. Tokenizing adds the model's BOS, if it expects one and the text does not start with
     * it. Decoding drops the space that some tokenizers put first. */
    KMOE_TEXT_PREFIX = 1,
    /* Tokenizing adds the EOS that a few models expect after a text. */
    KMOE_TEXT_SUFFIX = 2,
    /* Control tokens, such as <|im_end|>, are read and written by name. Leave it out for text that you do not trust:
     * a name then stays plain text, and a control token decodes to nothing. */
    KMOE_TEXT_CONTROL = 4,
};

/* It does not depend on the client once open. One thread at a time may tokenize with it. */
struct kmoe_tokenizer;

/* From the daemon, or from the cache in $XDG_CACHE_HOME/kmoe. KMOE_UNSUPPORTED if the model has none. */
enum kmoe_result kmoe_tokenizer_open(struct kmoe *client, struct kmoe_tokenizer **tokenizer);
void kmoe_tokenizer_close(struct kmoe_tokenizer *tokenizer);

/* `text` is UTF-8, of at most 256 MiB. The ids last until the next call with this tokenizer. */
enum kmoe_result kmoe_tokenize(struct kmoe_tokenizer *tokenizer, const char *text, size_t length, unsigned flags,
                               const int32_t **ids, size_t *count);

/* Why kmoe_tokenize last failed, as a sentence. */
const char *kmoe_tokenizer_message(const struct kmoe_tokenizer *tokenizer);

/* Turns a stream of tokens into text. Any number may share a tokenizer, which must outlast them. */
struct kmoe_decoder;

/* NULL if memory is short. */
struct kmoe_decoder *kmoe_decoder_open(const struct kmoe_tokenizer *tokenizer, unsigned flags);
void kmoe_decoder_close(struct kmoe_decoder *decoder);

/* The characters that this token completes: valid UTF-8, with U+FFFD for bytes that cannot be. An id that the tokenizer
 * lacks gives none. The text lasts until the next call, and a NUL follows it. `length` may be NULL. */
const char *kmoe_decode(struct kmoe_decoder *decoder, int32_t id, size_t *length);

/* Ends the text: U+FFFD if it stopped inside a character, and otherwise "". The decoder may then start another. */
const char *kmoe_decode_end(struct kmoe_decoder *decoder, size_t *length);

#ifdef __cplusplus
}
#endif
