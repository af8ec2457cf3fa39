/* What the parts of the engine share. */
#pragma once

#include <pthread.h>

#include "daemon/engine/engine.h"
#include "daemon/engine/scheduler.h"
#include "daemon/engine/speculation/draft_cost.h"

enum { REPORT_SCORES = 256 };

/* A pass of the MTP layer over the main pass's rows. It holds copies, as a job may end between the two passes. */
struct mtp_batch {
    struct batch_sequence *sequences; /* [capacity.sequences] */
    int32_t *tokens;                  /* [chunk]: the one that follows each row */
    int32_t *pages;
    struct job **jobs; /* [capacity.sequences]: those that take drafts from it */
};

struct engine {
    struct engine_setup setup;
    struct scheduler scheduler;
    struct sampler *sampler;
    int report_rows;
    float *rows;                  /* [report_rows][vocabulary] */
    struct sampled_token *scores; /* [REPORT_SCORES] */
    bool busy;                    /* the last step ran a pass, so the next may have work too */
    double counts_taken;          /* clock_seconds of the last copy from the model */
    bool counts_stale;
    uint64_t *new_counts; /* [expert_slots]: scratch, filled without the lock and then copied to `counts` */

    struct draft_cost draft_cost;
    struct ngram_acceptance ngram_acceptance;
    float mtp_acceptance[2]; /* of all jobs, as in job.speculation */
    struct mtp_batch mtp;

    /* Guards what follows. It is never held during a report, so an owner may hold a lock of its own around any call. */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    bool woken, stopped;
    struct job_list inbox;
    uint64_t submitted;
    struct engine_statistics statistics;
    uint64_t *counts; /* [expert_slots], since the start */
};

/* engine.c. After a report with an ending, the job is gone, from the batch too. */
void engine_deliver(struct engine *engine, struct job *job, struct report *report);
/* `decoded` counts the tokens that are known only after the pass: accepted drafts, and structured output's. */
void engine_count_tokens(struct engine *engine, int drafted, int accepted, int decoded);

void engine_count_prefill(struct engine *engine, int tokens, int passes, double seconds);
/* Whether a job has come or changed since engine_wait. */
bool engine_is_woken(struct engine *engine);

/* long_pass.c. Runs its next layers: only a few if other jobs have work, as they have now if `shared`. After the last,
 * it makes the reports. */
bool long_pass_advance(struct engine *engine, bool shared, struct error *error);

/* outputs.c. Turns the main pass's logits into reports. */
bool outputs_report(struct engine *engine, struct error *error);
/* The `count` outputs from `output` on, of the last pass of either kind, for a job that wants rows or scores. */
bool outputs_report_rows(struct engine *engine, struct job *job, int output, int count, struct error *error);

/* speculation.c */
bool speculation_init(struct engine *engine);
void speculation_free(struct engine *engine);
void speculation_start_job(const struct engine *engine, struct job *job);
/* Between filling the batch and its pass. */
void speculation_prepare(struct engine *engine);
/* Sequence `index` of the batch has had a new token from row `row` of its own, after `accepted` drafts. */
void speculation_observe(struct engine *engine, int index, int row, int accepted, int32_t token);
/* After the reports: updates the MTP layer's KV cache, and chooses the drafts for the next pass. */
bool speculation_propose(struct engine *engine, struct error *error);
