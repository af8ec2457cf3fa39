/* One request as the engine sees it, and the reports that the engine makes about it. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "daemon/engine/kv_cache/identity.h"
#include "daemon/engine/sampler.h"
#include "daemon/engine/speculation/acceptance.h"
#include "daemon/engine/speculation/ngram.h"
#include "daemon/model/model.h"

enum job_kind { JOB_GENERATE, JOB_LOGITS, JOB_SCORE, JOB_MTP_LOGITS };

/* Per sequence and pass. With the sequence's own token, MAX_EXACT_DRAFTS are still few enough rows for the CPU's
 * kernels that decode one token, so they do not change the rounding. */
enum { MAX_DRAFTS = 12, MAX_EXACT_DRAFTS = 6 };
_Static_assert((int)MAX_DRAFTS < (int)MAX_STATE_SAVES, "a state is saved after each draft");

enum { MAX_SALT_BYTES = 64 };

/* Prefix caching shares pages only between jobs with equal salts. */
struct salt {
    uint64_t size;
    uint8_t bytes[MAX_SALT_BYTES]; /* zeros after those */
};

struct draft_list {
    int count;
    int32_t ids[MAX_DRAFTS];
    float chances[MAX_DRAFTS]; /* that each is accepted, if those before it are */
};

/* The drafter's last drafts for a job. New tokens score them, whether or not a pass verifies them. */
struct model_drafts {
    struct draft_list list;
    float confidences[MAX_DRAFTS];
    int hits;        /* of the list, those that have come true */
    int known_until; /* a plain model has the right rows before this position */
};

/* A job's drafts. The files of speculation/ maintain them. */
struct speculation {
    struct draft_list proposal; /* from the better source, as deep as it goes */
    int32_t drafts[MAX_DRAFTS];
    int count; /* of `drafts`, that the next pass verifies */
    struct model_drafts model;
    struct draft_acceptance acceptance;
    uint64_t trial; /* the drafter's, in which that was measured */
    int unprobed;   /* passes since the last draft that was made only to be scored */
    struct ngram ngram;
};

/* Of a job for structured output whose owner sends drafts, each with the mask that follows it. */
struct job_guide {
    bool sends_drafts; /* set before engine_submit; sampling.mask then has room for 1 + MAX_DRAFTS masks */
    int max_drafts;    /* in the last question */
    /* The owner writes these, and the masks, while the job awaits its mask. */
    int count;
    int32_t drafts[MAX_DRAFTS];
    double answered; /* clock_seconds */

    /* The engine's own. */
    bool due;      /* a pass has given a token, and the owner is yet to be asked */
    bool pending;  /* it has been asked, and its drafts are yet to be taken */
    double delay;  /* of its last answer, in seconds */
    int undrafted; /* answers in a row that had no drafts */
};

/* Asks such an owner for the next mask, and for drafts. */
struct guide_question {
    const struct draft_list *proposal;
    int max_drafts;
    float min_chance; /* a draft pays if it and all before it are this likely to be accepted */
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

/* A report with no tokens, rows, question or ending only signals progress. Its pointers are valid during the call. */
struct report {
    int position; /* of the first token or row, or of the logits that were at fault */
    int token_count;
    const struct sampled_token *tokens;
    int rows, vocabulary;
    const float *logits; /* [rows][vocabulary] */
    const struct guide_question *question;

    enum ending ending;
    const struct sampled_token *stop_token; /* with ENDING_STOP */
    const char *cause;                      /* with ENDING_PASS_FAILED */
    struct usage usage;                     /* with any ending */
};

/* In the place of a window page that a long pass has used again for later tokens. */
enum { NO_WINDOW_PAGE = -1 };

/* The job's pages of the KV cache. kv_cache/prefix_cache.c maintains them. */
struct job_kv {
    int32_t *pages; /* the block table, with room for `limit` tokens and a block drafter's rows after them */
    int page_count;
    int cached_pages;      /* so many at the start are full, in the prefix cache, and may be shared */
    int32_t *window_pages; /* of the sliding-window layers; the job holds those from window_first up to window_end */
    int window_first, window_end;
    int ring_pages, ring_repeats; /* in a long pass: the last `ring_repeats` of those repeat, `ring_pages` apart */
    /* If not 0, a pass begins at this position, which is that of a repeatable job's first output. So its outputs do not
     * depend on how much of the prompt was cached, nor on whether the MTP layer needs the other rows. */
    int split;
    int resumed;         /* the position at which it resumed after cached tokens */
    int max_computed;    /* before it was preempted */
    bool defers_experts; /* for its generated tokens, whose pages and states are therefore never shared */

    struct page_identity *identities; /* as many as `pages` */
    struct restore *restore;          /* see kv_cache_is_restoring */
    int kept_until;                   /* the last position from which the tiers have been given all to resume */
};

/* Its recurrent state, in a model with linear attention. kv_cache/states.c maintains it. */
struct job_states {
    int32_t slot;                             /* or NO_STATE */
    struct state_save saves[MAX_STATE_SAVES]; /* of its last pass, until that is committed */
    int save_count;
    int branch_point;    /* where its tokens leave the cached pages, if there was no checkpoint to resume from */
    int last_checkpoint; /* the position of its latest one; 0 if that is at a likely branch point, and so stays */
    uint64_t serial;     /* 0 until it first has a state */
};

enum { MAX_SHARED_POINTS = 4 };

/* kv_cache/branch_points.c maintains these. */
struct job_branches {
    int shared[MAX_SHARED_POINTS], shared_count; /* ends of pages, up to which other requests have its tokens */
    int marked_pages;
    bool continues; /* it has all of an earlier prompt, as far as it has marked pages */
};

/* For scheduler.c and batch.c. Times are clock_seconds. */
struct job_scheduling {
    int peers;        /* scratch: its client's running jobs */
    int share;        /* scratch: its tokens in the next pass */
    bool waited;      /* it has been passed over in the queue */
    bool missed_mask; /* a pass has ended without the mask that it awaits */
    double mask_asked;
    double paused_since; /* 0 while it is not paused */

    struct job *leader; /* an earlier job with its first `common` tokens, or NULL */
    int common;
    bool follows;    /* it waits for the leader to compute those */
    bool backfilled; /* it was admitted before an older job that did not fit */
    int passed_by;   /* the tokens to compute of the jobs that were admitted before it in that way */
    bool gathers;    /* its last prompt token waits, so that its reply starts with others */
    double gathers_since;
    uint64_t long_turn; /* its place in the line for long passes */
};

/* What job_usage reports. */
struct job_accounting {
    int cached_tokens, drafted_tokens, accepted_tokens;
    double submitted, admitted, first_token; /* clock_seconds, or 0 for not yet */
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
    int system_tokens, lasting_tokens; /* as in GenerateRequest */
    struct sampling sampling;
    int stop_count;
    int32_t *stop_ids;
    /* Called on the engine's thread. After a report with an ending, the job is the owner's again. */
    void (*report)(struct job *job, const struct report *report);
    void *owner;

    /* Set by the owner at any time, followed by engine_wake. */
    atomic_bool cancelled;
    atomic_bool paused; /* its reports are piling up */

    /* For structured output, that is, with a sampling.mask. The engine sets this before it reports a token, or with
     * guide.sends_drafts a question. The owner then writes the next mask, clears this and calls engine_wake. */
    atomic_bool awaits_mask;
    struct job_guide guide;

    /* Written by the engine, for anyone to read. */
    atomic_bool running; /* it holds pages */
    atomic_int computed; /* tokens that are in the KV cache */
    atomic_int reached;  /* if more: those, and a long pass's by the share of its layers that are done */

    /* The engine's own. */
    TAILQ_ENTRY(job) link;
    int count; /* of `tokens`, so far */
    struct job_kv kv;
    struct job_states states;
    struct job_branches branches;
    struct job_scheduling scheduling;
    struct speculation speculation;
    struct job_accounting accounting;
};

TAILQ_HEAD(job_list, job);

/* Copies the prompt, and makes room for biases and stop ids. NULL for lack of memory. */
struct job *job_create(enum job_kind kind, const int32_t *prompt, int prompt_count, int limit, int bias_count,
                       int stop_count);
void job_destroy(struct job *job);

/* How many tokens must be in the KV cache to finish the job's next step. Scoring and MTP logits never compute the last
 * token, as nothing follows it. */
static inline int job_goal(const struct job *job) {
    return job->count - (job->kind == JOB_SCORE || job->kind == JOB_MTP_LOGITS);
}

uint64_t job_salt_hash(const struct job *job);

/* Whether the same request must give the same outputs. */
static inline bool job_is_repeatable(const struct job *job) {
    const struct sampling *sampling = &job->sampling;
    return job->kind != JOB_GENERATE || sampling->seeded || sampling->temperature == 0 || sampling->top_k == 1;
}

struct usage job_usage(const struct job *job);
