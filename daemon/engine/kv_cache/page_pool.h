/* A pool of reference-counted pages with LRU eviction. A page is free, held by jobs, or idle: held by none, but kept
 * for prefix caching until it is evicted. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

struct page_pool {
    int count;
    struct pooled_page {
        int references;
        TAILQ_ENTRY(pooled_page) link; /* while it is idle */
    } * pages;
    int free_count, idle_count;
    int32_t *free;                  /* a stack, so that a light load keeps to the same memory */
    TAILQ_HEAD(, pooled_page) idle; /* the head is evicted first */
};

/* What becomes of a page when its last reference is released. */
enum page_fate { PAGE_FREE, PAGE_EVICT_FIRST, PAGE_EVICT_LAST };

/* False for lack of memory. Either way, call page_pool_free. */
bool page_pool_init(struct page_pool *pool, int count);
void page_pool_free(struct page_pool *pool);

static inline int page_pool_available(const struct page_pool *pool) {
    return pool->free_count + pool->idle_count;
}

/* A free page if there is one, and otherwise an idle one. One must be available. */
int32_t page_pool_take(struct page_pool *pool);
/* Adds a reference to a page that is held or idle. */
void page_pool_hold(struct page_pool *pool, int32_t page);
void page_pool_release(struct page_pool *pool, int32_t page, enum page_fate fate);

/* Treats an idle page as if it had just been released. A held one stays as it is. */
static inline void page_pool_refresh(struct page_pool *pool, int32_t page, enum page_fate fate) {
    page_pool_hold(pool, page);
    page_pool_release(pool, page, fate);
}
