/* Numbered pages, each of which is free, held by some jobs, or idle: held by none, but kept for what it contains. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

struct page_pool {
    int count;
    struct pooled_page {
        int holders;
        TAILQ_ENTRY(pooled_page) link; /* while it is idle */
    } * pages;
    int free_count, idle_count;
    int32_t *free;                  /* a stack, so that a light load keeps to the same memory */
    TAILQ_HEAD(, pooled_page) idle; /* from the next to be taken */
};

/* What becomes of a page when its last holder lets go. */
enum page_worth { PAGE_WORTHLESS, PAGE_SPARE /* idle, and the first to go */, PAGE_VALUED /* idle, and the last */ };

/* False for lack of memory. Either way, call page_pool_free. */
bool page_pool_init(struct page_pool *pool, int count);
void page_pool_free(struct page_pool *pool);

static inline int page_pool_available(const struct page_pool *pool) {
    return pool->free_count + pool->idle_count;
}

/* A free page if there is one, and otherwise an idle one. One must be available. */
int32_t page_pool_take(struct page_pool *pool);
/* One more holder for a page that is held or idle. */
void page_pool_hold(struct page_pool *pool, int32_t page);
void page_pool_release(struct page_pool *pool, int32_t page, enum page_worth worth);

/* Treats an idle page as if it had just been let go. A held one stays as it is. */
static inline void page_pool_refresh(struct page_pool *pool, int32_t page, enum page_worth worth) {
    page_pool_hold(pool, page);
    page_pool_release(pool, page, worth);
}
