/* Continuous batching: runs jobs on a model, several in each forward pass. One thread, the model's, calls engine_wait
 * and engine_step; any thread may call the rest. */
#pragma once

#include "daemon/engine/job.h"
#include "daemon/model/model.h"

struct engine;

struct engine_statistics {
    int running, waiting;
    uint64_t finished, preemptions;
    int used_pages, kept_pages; /* held by running jobs; kept only for prefix caching */
    uint64_t passes, prefill_tokens, decode_tokens, cached_tokens, drafted_tokens, accepted_tokens;
    double prefill_seconds, decode_seconds;
    bool clearing; /* engine_clear_cache has yet to reach the pool */
};

/* All that these point to outlives the engine. */
struct engine_setup {
    struct model *model;
    const struct capacity *capacity;
    int vocabulary;
    const int32_t *eos_ids; /* [eos_count]: the tokens that end a turn */
    int eos_count;
    int64_t expert_slots; /* layers times experts */
    const struct cpu_kernels *kernels;
    bool prefix_caching;
    struct tiers *tiers;         /* optional, with prefix caching */
    struct kv_identity identity; /* with those: of all in the model that decides a page's bytes */
    bool defers_experts;         /* see model_defers_experts */
    bool ngram;                  /* a source of drafts. The other is the model's drafter */
    bool on_gpus;                /* whose rounding depends on the number of rows anyway */
    /* Repeatable jobs take no drafts: a GPU's rounding depends on the number of rows in a pass, and the number of
     * drafts depends on measured times. */
    bool repeats_without_drafts;
    int draft_tokens; /* for each reply in each pass; 0 lets the measured gain decide */
};

struct engine *engine_create(const struct engine_setup *setup, struct error *error);

/* Ends each job that is left as cancelled. No other thread may still use the engine. */
void engine_destroy(struct engine *engine);

/* After the last step: waits until the tiers have every conversation. */
void engine_flush(struct engine *engine);

/* The job's tokens are within the vocabulary, and those that it will compute fit the context. */
void engine_submit(struct engine *engine, struct job *job);

/* Call it after changing a job's `cancelled`, `paused` or `awaits_mask`. */
void engine_wake(struct engine *engine);

/* Forgets what the pool and the RAM tier have of jobs that are not running, before it takes in another. */
void engine_clear_cache(struct engine *engine);

/* Cuts short the pass in progress, and makes engine_wait return false. */
void engine_stop(struct engine *engine);

/* The most drafts that a pass verifies for one reply; 0 without speculative decoding. */
int engine_max_drafts(const struct engine *engine);

struct engine_statistics engine_statistics(struct engine *engine);

/* Adds how often each expert has been chosen since the start to counts [expert_slots]. They lag by up to a second, but
 * not after engine_refresh_counts, which is for the model's thread. */
void engine_expert_counts(struct engine *engine, uint64_t *counts);
bool engine_refresh_counts(struct engine *engine, struct error *error);

/* Sleeps until there may be something to do. False once the engine has been stopped. */
bool engine_wait(struct engine *engine);

/* At most one forward pass and some layers of a long pass, and their reports. After a failure the model is of no more
 * use. */
bool engine_step(struct engine *engine, struct error *error);
