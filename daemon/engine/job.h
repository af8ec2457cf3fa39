/* One request as the engine sees it, and what the engine reports about it. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "daemon/engine/sampler.h"
#include "daemon/engine/speculation/ngram.h"
#include "daemon/model/model.h"

enum job_kind { JOB_GENERATE, JOB_LOGITS, JOB_SCORE, JOB_MTP_LOGITS };

/* With its own token, a reply then has too few rows for any kernel to take another path, which would round otherwise.
 */
enum { MAX_DRAFTS = 6 };

enum { MAX_SALT_BYTES = 64 };

/* Jobs share prefixes only if these are equal. */
struct salt {
    uint64_t size;
    uint8_t bytes[MAX_SALT_BYTES]; /* zeros after those */
};

struct speculation {
    int32_t drafts[MAX_DRAFTS];
    int count;      /* that go into the next pass */
    int from_layer; /* that are the draft layer's. One that goes into no pass still shows whether it would have paid */
    int unprobed;   /* passes since such a one */
    float layer_chances[2]; /* that the draft layer's first is accepted, and each later one */
    struct ngram ngram;
};

struct usage {
    int prompt_tokens, cached_tokens, generated_tokens, drafted_tokens, accepted_tokens;
    double queue_seconds, prefill_seconds, decode_seconds;
};

enum ending {
    ENDING_NONE,   /* more reports will come */
    ENDING_LENGTH, /* all that was asked for is done */
    ENDING_STOP,   /* at a stop id */
    ENDING_CANCELLED,
    ENDING_NOT_FINITE,
    ENDING_ALL_BANNED,
    ENDING_PASS_FAILED, /* and the model goes on */
};

/* One with no tokens, rows or ending tells of progress. Its pointers last for the call. */
struct report {
    int position; /* of the first token or row, or of the logits that were at fault */
    int token_count;
    const struct sampled_token *tokens;
    int rows, vocabulary;
    const float *logits; /* [rows][vocabulary] */

    enum ending ending;
    const struct sampled_token *stop_token; /* with ENDING_STOP */
    const char *cause;                      /* with ENDING_PASS_FAILED */
    struct usage usage;                     /* with any ending */
};

struct job {
    /* Set by the owner, before engine_submit. */
    enum job_kind kind;
    int prompt_count;
    int limit;       /* the most tokens, the prompt's included */
    int32_t *tokens; /* [limit] */
    int next_output; /* the first position whose logits are wanted; the engine moves it on */
    uint64_t client; /* the same for the jobs that count as one client's */
    struct salt salt;
    struct sampling sampling;
    int stop_count;
    int32_t *stop_ids;
    /* Called on the engine's thread. After a report with an ending, the job is the owner's again. */
    void (*report)(struct job *job, const struct report *report);
    void *owner;

    /* Set by the owner at any time, followed by engine_wake. */
    atomic_bool cancelled;
    atomic_bool paused; /* its reports are piling up */

    /* A job with a sampling.mask is guided. The engine sets this before it reports a token. The mask is then the
     * owner's to write, until the owner clears this and calls engine_wake. */
    atomic_bool awaits_mask;

    /* Written by the engine, for anyone to read. */
    atomic_bool running; /* it holds pages */
    atomic_int computed; /* tokens that are in the cache */

    /* The engine's own. */
    TAILQ_ENTRY(job) link;
    int count;              /* of `tokens`, so far */
    int32_t *pages;         /* room for `limit` tokens */
    int page_count, listed; /* the first `listed` are full, and may be shared */
    int32_t *window_pages;  /* likewise; it holds those from window_first up to window_end */
    int window_first, window_end;
    int32_t state;                           /* its slot, or NO_STATE */
    struct state_save saves[MAX_DRAFTS + 1]; /* of its last pass, until that is settled. A prompt has at most five */
    int save_count;
    /* If not 0, a pass begins at this position, which is that of a repeatable job's first output. So its outputs do not
     * depend on how much of the prompt was cached, nor on whether the MTP layer needs the other rows. */
    int split;
    int resumed;       /* the position from which it went on after cached tokens */
    int branch_point;  /* where its tokens leave the listed pages, if it could not go on from there */
    int passing;       /* the end of its last snapshot, unless that is to stay */
    int once_computed; /* the most, before it gave up its pages */
    int cached_tokens, drafted_tokens, accepted_tokens;
    struct speculation speculation;
    int peers, share;    /* the scheduler's scratch: its client's running jobs, and its tokens in the next pass */
    bool defers_experts; /* for its generated tokens, whose pages and states are therefore never shared */
    bool waited;         /* it has been passed over in the queue */
    bool missed;         /* a pass has ended without the mask that it awaits */
    double submitted, admitted, first_token, paused_since, mask_asked; /* clock_seconds, or 0 for not yet */
};

TAILQ_HEAD(job_list, job);

/* Copies the prompt, and makes room for biases and stop ids. NULL for lack of memory. */
struct job *job_create(enum job_kind kind, const int32_t *prompt, int prompt_count, int limit, int bias_count,
                       int stop_count);
void job_destroy(struct job *job);

/* The tokens that have to be in the cache before the job's next step is over. No logits score a last token, and no
 * token follows it for a draft. */
static inline int job_goal(const struct job *job) {
    return job->count - (job->kind == JOB_SCORE || job->kind == JOB_MTP_LOGITS);
}

/* Whether its client can expect the same outputs from the same request. */
static inline bool job_is_repeatable(const struct job *job) {
    const struct sampling *sampling = &job->sampling;
    return job->kind != JOB_GENERATE || sampling->seeded || sampling->temperature == 0 || sampling->top_k == 1;
}

struct usage job_usage(const struct job *job);
