/* Which pages each job holds, and which prefixes the full ones contain, for any later job to share. */
#pragma once

#include "daemon/engine/kv_cache/states.h"

struct cache {
    struct model *model;
    int window;
    bool reuses;
    struct page_pool pool, window_pool;
    struct prefix_entry *listings; /* [cache_entry_count] */
    int32_t *page_windows;  /* [pool.count]: one more than the window page that a listed page keeps; 0 for none */
    int32_t *window_owners; /* [window_pool.count]: likewise, that page */
    int32_t *buckets;       /* [pool.count]: likewise, the first entry with that hash */
    uint64_t seed, serials;
    struct states states;
};

/* False for lack of memory. Either way, call cache_free. */
bool cache_init(struct cache *cache, struct model *model, const struct capacity *capacity, bool reuses);
void cache_free(struct cache *cache);

/* How many available pages it takes for a job to have room for `tokens`, after cache_follow. */
int cache_pages_needed(const struct cache *cache, const struct job *job, int tokens);

/* Moves job->computed on, as far as listed pages have the job's tokens and no logits are wanted. */
void cache_follow(struct cache *cache, struct job *job);

/* Gives a job room for `tokens`, or for as many as there are pages for. Returns that number. */
int cache_extend(struct cache *cache, struct job *job, int tokens);
/* Likewise in the layers with a window, for the pass that is about to run. There is always room. */
void cache_extend_window(struct cache *cache, struct job *job, int tokens);

/* Whether the job's pages are listed as they fill. Those for the draft layer's logits are not, as another's last row
 * may be of another next token. */
static inline bool cache_lists(const struct cache *cache, const struct job *job) {
    return cache->reuses && job->kind != JOB_MTP_LOGITS;
}

/* Whether the job will give up the page that it is filling, for a listed one. job->tokens must reach that page's end.
 */
bool cache_has_twin(const struct cache *cache, const struct job *job);

/* Lists the pages that the job has filled, and lets go of those behind its window. */
void cache_settle(struct cache *cache, struct job *job);

/* Settles, and lets go of all. The job has then computed nothing. */
void cache_release(struct cache *cache, struct job *job);
