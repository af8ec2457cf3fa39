/* A pool of reference-counted pages with LRU eviction. */
#include "daemon/engine/kv_cache/page_pool.h"

#include <stdlib.h>

bool page_pool_init(struct page_pool *pool, int count) {
    *pool = (struct page_pool){count, calloc(count + 1, sizeof *pool->pages),
                               .free = calloc(count + 1, sizeof *pool->free)};
    TAILQ_INIT(&pool->idle);
    if (!pool->pages || !pool->free) return false;
    while (count) pool->free[pool->free_count++] = --count;
    return true;
}

void page_pool_free(struct page_pool *pool) {
    free(pool->pages);
    free(pool->free);
}

int32_t page_pool_take(struct page_pool *pool) {
    if (pool->free_count) {
        pool->pages[pool->free[--pool->free_count]].references = 1;
        return pool->free[pool->free_count];
    }
    int32_t page = (int32_t)(TAILQ_FIRST(&pool->idle) - pool->pages);
    page_pool_hold(pool, page);
    return page;
}

void page_pool_hold(struct page_pool *pool, int32_t page) {
    if (pool->pages[page].references++) return;
    TAILQ_REMOVE(&pool->idle, &pool->pages[page], link);
    pool->idle_count--;
}

void page_pool_release(struct page_pool *pool, int32_t page, enum page_fate fate) {
    if (--pool->pages[page].references) return;
    if (fate == PAGE_FREE)
        pool->free[pool->free_count++] = page;
    else if (fate == PAGE_EVICT_FIRST)
        TAILQ_INSERT_HEAD(&pool->idle, &pool->pages[page], link);
    else
        TAILQ_INSERT_TAIL(&pool->idle, &pool->pages[page], link);
    pool->idle_count += fate != PAGE_FREE;
}
