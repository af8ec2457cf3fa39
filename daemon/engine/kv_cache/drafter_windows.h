/* The pages of a drafter's sliding-window layers. Each goes with a page of the KV pool until it is the least recently
 * used. No job holds one, since a loss costs only drafts. */
#pragma once

#include "daemon/engine/kv_cache/page_pool.h"
#include "daemon/placement/plan.h"

/* With no such layers the pool is empty, and every page counts as its own window page. */
struct drafter_windows {
    struct page_pool pool;
    int32_t *of_page;    /* [capacity.pages]: its window page, plus one; 0 for none */
    int32_t *owners;     /* [pool.count]: the page of each that is in use */
    struct tiers *tiers; /* or NULL */
};

/* False for lack of memory. Either way, call drafter_windows_free. */
bool drafter_windows_init(struct drafter_windows *windows, const struct capacity *capacity);
void drafter_windows_free(struct drafter_windows *windows);

static inline bool drafter_windows_has(const struct drafter_windows *windows, int32_t page) {
    return !windows->pool.count || windows->of_page[page];
}

/* A window page that no page has. The caller holds it, and releases it before the drafter's next pass. */
int32_t drafter_windows_take(struct drafter_windows *windows);
void drafter_windows_assign(struct drafter_windows *windows, int32_t window_page, int32_t page);
void drafter_windows_release(struct drafter_windows *windows, int32_t window_page);

/* The page's window page, which is a new one if it has none. That becomes the most recently used. */
int32_t drafter_windows_use(struct drafter_windows *windows, int32_t page);

/* Frees the page's window page, if it has one, or changes its turn for eviction. */
void drafter_windows_set_fate(struct drafter_windows *windows, int32_t page, enum page_fate fate);

/* For two pages with the same rows: `to` takes the other's window page, if it has none. */
void drafter_windows_hand_over(struct drafter_windows *windows, int32_t from, int32_t to);
