/* Every full page is kept. Window pages and states are many times as large, so they are kept only where a request is
 * likely to resume: at branch points, at a reply's end, and now and then along the way, for a restart. */
#include "daemon/engine/kv_cache/write_through.h"

enum { RESUME_SPACING = 8192 }; /* tokens */

static void keep_window_before(struct kv_cache *cache, const struct job *job, enum record_kind kind, int window,
                               int pages) {
    for (int index = pages - 1; window && index >= first_page_in_window(window, pages * PAGE_TOKENS); index--)
        entries_keep(cache, job->kv.pages[index], kind);
}

static bool has_state_after(const struct kv_cache *cache, const struct job *job, int pages) {
    return states_allow_resuming(&cache->states, job->kv.pages[pages - 1]);
}

static void keep_resume_point(struct kv_cache *cache, const struct job *job, int pages) {
    keep_window_before(cache, job, RECORD_DRAFTER_WINDOW, cache->drafter_window, pages);
    keep_window_before(cache, job, RECORD_WINDOW, cache->window, pages);
    entries_keep(cache, job->kv.pages[pages - 1], RECORD_STATE);
}

static bool is_branch_point(const struct kv_cache *cache, const struct job *job, int pages) {
    return branch_points_kind_at(job, pages * PAGE_TOKENS) != BRANCH_NONE ||
           cache->branch_points.of_page[job->kv.pages[pages - 1]].kind >= BRANCH_TURN;
}

void write_through_new_pages(struct kv_cache *cache, struct job *job, int first) {
    for (int pages = first + 1; cache->tiers && pages <= job->kv.cached_pages; pages++) {
        int end = pages * PAGE_TOKENS;
        bool due = end - max64(job->kv.kept_until, job->kv.resumed) >= RESUME_SPACING;
        entries_keep(cache, job->kv.pages[pages - 1], RECORD_PAGE);
        if (!is_branch_point(cache, job, pages) && !(due && has_state_after(cache, job, pages))) continue;
        keep_resume_point(cache, job, pages);
        job->kv.kept_until = end;
    }
}

/* Another job may still be writing the rows that follow the tail in its page. */
static void keep_tail(struct kv_cache *cache, const struct job *job) {
    struct kv_identity identity = entries_tail_identity(cache, job);
    int32_t entry = entries_find(cache, &identity);
    if (entry == NO_PAGE) return;
    int32_t page = page_of_entry(cache, entry);
    if (cache->pool.pages[page].references && !cache->entries[page].used) return;
    for (enum record_kind kind = 0; kind < RECORD_KINDS; kind++) entries_keep(cache, entry, kind);
}

/* The tiers evict the least recently used, so what nothing else depends on comes first. */
void write_through_conversation(struct kv_cache *cache, const struct job *job) {
    if (!cache->tiers || !kv_cache_is_shared(cache, job)) return;
    if (job->kv.split % PAGE_TOKENS && job->computed >= job->kv.split) keep_tail(cache, job);
    int last = job->kv.cached_pages;
    while (last && !has_state_after(cache, job, last)) last--;
    for (int pages = job->kv.cached_pages; pages; pages--) {
        if (pages == last || is_branch_point(cache, job, pages)) keep_resume_point(cache, job, pages);
        entries_keep(cache, job->kv.pages[pages - 1], RECORD_PAGE);
    }
}
