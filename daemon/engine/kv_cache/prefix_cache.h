/* The paged KV cache's bookkeeping: each job's block table, and prefix caching of full pages. The keys and values
 * themselves are the model's. */
#pragma once

#include "daemon/engine/kv_cache/drafter_windows.h"
#include "daemon/engine/kv_cache/states.h"

struct kv_cache {
    struct model *model;
    int window, drafter_window;
    bool prefix_caching;
    struct page_pool pool, window_pool;
    struct prefix_entry *entries; /* [prefix_entry_count] */
    int32_t *page_windows;        /* [pool.count]: a cached page's window page, plus one; 0 for none */
    int32_t *window_owners;       /* [window_pool.count]: likewise, that page */
    int32_t *buckets;             /* [pool.count]: likewise, the first entry with that hash */
    int32_t *drafter_ends;        /* [pool.count]: the drafter's position after its rows in a page; 0 if it has none */
    struct drafter_windows drafter_windows;
    uint64_t seed;
    struct kv_identity identity; /* of the model, from which those of pages follow */
    struct tiers *tiers;         /* or NULL */
    struct branch_points branch_points;
    struct states states;
};

/* False for lack of memory. Either way, call kv_cache_free. */
bool kv_cache_init(struct kv_cache *cache, struct model *model, const struct capacity *capacity, bool prefix_caching);
void kv_cache_free(struct kv_cache *cache);
/* Before the first job. The prefix cache starts with what an earlier daemon has left in the pool. False for lack of
 * memory. */
bool kv_cache_use_tiers(struct kv_cache *cache, struct tiers *tiers, const struct kv_identity *identity);

/* How many available pages it takes for a job to have room for `tokens`, after kv_cache_match_prefix. */
int kv_cache_pages_needed(const struct kv_cache *cache, const struct job *job, int tokens);

/* How many tokens of a job that holds no pages need not be computed, in whole pages of the pool and the tiers. */
int kv_cache_matched_tokens(const struct kv_cache *cache, const struct job *job);

/* For a job that holds nothing: matches its prefix, and gives it room for the rest. It may then be restoring. */
void kv_cache_admit(struct kv_cache *cache, struct job *job);

/* Such a job holds its pages, but cannot run while they move to or from the tiers. The engine is woken when they have,
 * and the next kv_cache_match_prefix ends it. */
static inline bool kv_cache_is_restoring(const struct job *job) {
    return job->kv.restore;
}

/* Looks up the prefix cache: advances job->computed over cached pages that have the job's tokens, up to the first
 * position whose logits are wanted. */
void kv_cache_match_prefix(struct kv_cache *cache, struct job *job);

/* Gives a job room for `tokens`, or for as many as there are pages for. Returns that number. */
int kv_cache_extend(struct kv_cache *cache, struct job *job, int tokens);
/* Likewise in the sliding-window layers, for the pass that is about to run. There is always room. */
void kv_cache_extend_window(struct kv_cache *cache, struct job *job, int tokens);

/* Whether the job's pages enter the prefix cache as they fill. A job for MTP logits keeps its own, as the last MTP row
 * of a shared page may come from another next token. */
static inline bool kv_cache_is_shared(const struct kv_cache *cache, const struct job *job) {
    return cache->prefix_caching && job->kind != JOB_MTP_LOGITS;
}

/* Whether the prefix cache already has the page that the job is filling. job->tokens must reach that page's end. */
bool kv_cache_has_duplicate(const struct kv_cache *cache, const struct job *job);

/* After a pass: adds the job's new full pages to the prefix cache, and releases those behind its sliding window. */
void kv_cache_commit(struct kv_cache *cache, struct job *job);

/* Commits, and releases all the job's pages. It has then computed nothing. */
void kv_cache_release(struct kv_cache *cache, struct job *job);

/* In each step, once the batch is filled: starts to copy new pages to the tiers, and waits for any copy of a state that
 * the passes will overwrite. */
void kv_cache_write_through(struct kv_cache *cache, const struct job_list *jobs);
/* Forgets all that no job holds, and starts to empty the RAM tier. */
void kv_cache_clear(struct kv_cache *cache);
/* After the last step: waits until the tiers have all that they should of these jobs and of earlier ones. */
void kv_cache_flush(struct kv_cache *cache, const struct job_list *jobs);
