/* An LRU map from pages of the KV pool to the drafter's window pages. */
#include "daemon/engine/kv_cache/drafter_windows.h"

#include <stdlib.h>

#include "daemon/engine/kv_cache/tiers/tiers.h"

bool drafter_windows_init(struct drafter_windows *windows, const struct capacity *capacity) {
    int count = capacity_drafter_window_pages(capacity);
    windows->of_page = calloc(capacity->pages, sizeof *windows->of_page);
    windows->owners = calloc(count + 1, sizeof *windows->owners);
    return page_pool_init(&windows->pool, count) && windows->of_page && windows->owners;
}

void drafter_windows_free(struct drafter_windows *windows) {
    page_pool_free(&windows->pool);
    free(windows->of_page);
    free(windows->owners);
}

static bool is_assigned(const struct drafter_windows *windows, int32_t window_page) {
    return windows->of_page[windows->owners[window_page]] == window_page + 1;
}

static void unassign(struct drafter_windows *windows, int32_t window_page) {
    if (is_assigned(windows, window_page)) windows->of_page[windows->owners[window_page]] = 0;
}

int32_t drafter_windows_take(struct drafter_windows *windows) {
    int32_t window_page = page_pool_take(&windows->pool);
    tiers_evict(windows->tiers, RECORD_DRAFTER_WINDOW, window_page);
    unassign(windows, window_page);
    return window_page;
}

void drafter_windows_assign(struct drafter_windows *windows, int32_t window_page, int32_t page) {
    unassign(windows, window_page);
    windows->of_page[page] = window_page + 1;
    windows->owners[window_page] = page;
}

void drafter_windows_release(struct drafter_windows *windows, int32_t window_page) {
    page_pool_release(&windows->pool, window_page, is_assigned(windows, window_page) ? PAGE_EVICT_LAST : PAGE_FREE);
}

int32_t drafter_windows_use(struct drafter_windows *windows, int32_t page) {
    if (!windows->pool.count) return page;
    if (windows->of_page[page])
        page_pool_hold(&windows->pool, windows->of_page[page] - 1);
    else
        drafter_windows_assign(windows, drafter_windows_take(windows), page);
    drafter_windows_release(windows, windows->of_page[page] - 1);
    return windows->of_page[page] - 1;
}

void drafter_windows_set_fate(struct drafter_windows *windows, int32_t page, enum page_fate fate) {
    if (!windows->of_page[page]) return;
    page_pool_refresh(&windows->pool, windows->of_page[page] - 1, fate);
    if (fate == PAGE_FREE) windows->of_page[page] = 0;
}

void drafter_windows_hand_over(struct drafter_windows *windows, int32_t from, int32_t to) {
    if (windows->of_page[from] && !windows->of_page[to])
        drafter_windows_assign(windows, windows->of_page[from] - 1, to);
}
