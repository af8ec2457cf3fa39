/* The first pages are not reused while the pool has free ones, as later requests often share a prompt's start. */
#include "daemon/engine/kv_cache/window_ring.h"

#include <limits.h>

int window_ring_take(struct kv_cache *cache, const struct capacity *capacity, struct job *job, int tokens, int others) {
    if (!cache->window) return INT_MAX;
    const struct page_pool *pool = &cache->window_pool;
    struct job_kv *kv = &job->kv;
    int end = (int)ceil_div(tokens, PAGE_TOKENS), needed = end - kv->window_end;
    int ring = (int)min64(ceil_div(cache->window + capacity->chunk - 1, PAGE_TOKENS) + 1, needed);
    int each = capacity_sequence_window_pages(capacity), in_pass = capacity->chunk / PAGE_TOKENS;
    int room = pool->count - (kv->window_end - kv->window_first);
    /* A pool as large as the other never runs dry first. */
    bool ample = pool->count == cache->pool.count;
    int64_t spare = ample ? INT_MAX : room - (others ? others * each + in_pass : 0);
    if (spare < ring) return -1;
    int taken = (int)max64(min64(min64(needed, pool->free_count), spare / 2), ring);
    kv_cache_extend_window(cache, job, (kv->window_end + taken) * PAGE_TOKENS);
    kv->ring_pages = ring;
    kv->ring_repeats = needed - taken;
    for (; kv->window_end < end; kv->window_end++)
        kv->window_pages[kv->window_end] = kv->window_pages[kv->window_end - ring];
    return ample ? INT_MAX : (int)max64((room - taken - in_pass) / each, 0);
}

void window_ring_close(const struct kv_cache *cache, struct job *job) {
    struct job_kv *kv = &job->kv;
    for (; cache->window && kv->ring_repeats; kv->ring_repeats--)
        kv->window_pages[kv->window_end - kv->ring_pages - kv->ring_repeats] = NO_WINDOW_PAGE;
}
