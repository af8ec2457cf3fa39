/* What the parts of the engine share. */
#pragma once

#include <pthread.h>

#include "daemon/engine/engine.h"
#include "daemon/engine/scheduler.h"
#include "daemon/engine/speculation/draft_cost.h"
#include "daemon/engine/speculation/drafter_account.h"
#include "daemon/engine/speculation/drafting.h"

enum { REPORT_SCORES = 256 };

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
    struct draft_acceptance acceptance; /* of all jobs */
    struct drafter_account account;
    struct drafting drafting;

    /* Guards what follows. It is never held during a report, so an owner may hold a lock of its own around any call. */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    bool woken, stopped, clear_due;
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
/* The `count` outputs from `output` on, of the last pass of the model or its drafter, for a job that wants rows or
 * scores. */
bool outputs_report_rows(struct engine *engine, struct job *job, int output, int count, struct error *error);

/* speculation.c */
bool speculation_init(struct engine *engine);
void speculation_free(struct engine *engine);
void speculation_start_job(const struct engine *engine, struct job *job);
/* Before a pass for these jobs: reviews the drafter, and says whether it is left out. */
bool speculation_skips_drafter(struct engine *engine, struct job *const *jobs, int count);
/* Between filling the batch and its pass. */
void speculation_prepare(struct engine *engine);
/* Sequence `index` of the batch has had a new token from row `row` of its own. */
void speculation_observe(struct engine *engine, int index, int row, int32_t token);
/* After the reports: updates the drafter's KV cache, and chooses the drafts for the next pass. */
bool speculation_propose(struct engine *engine, struct error *error);
/* Makes these the drafts of the job's next pass, as far as there are pages for them. */
void speculation_set_drafts(struct engine *engine, struct job *job, const int32_t *ids, int count);

/* guide.c. After a job's drafts are chosen: asks its owner for masks, if that is due. */
void guide_ask(struct engine *engine, struct job *job, int max_drafts);
/* Before a batch is filled: gives owners a moment to answer. */
void guide_await(struct engine *engine);
/* Then, once the jobs have their pages: their owners' drafts replace the engine's. */
void guide_take_drafts(struct engine *engine);
/* Of the first `drafts` that a pass has computed for a job with a mask, how many have masks after them. */
int guide_masked_drafts(struct job *job, int drafts);
