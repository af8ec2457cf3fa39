/* Prefix caching. A full page gets an entry; see entries.c. A job holds every page of its prefix and releases them from
 * the end, so a page is never evicted before those that follow it. With sliding-window attention, a cached page may
 * also keep its page of the window layers.
 *
 * Kernels round by the size of their batch, so a token that is computed again in a shorter pass gets other bits. A
 * repeatable job therefore also caches its tail: the partial page before its first output. The job goes on writing
 * after the tail, and a later job with the same prompt copies the page. */
#include "daemon/engine/kv_cache/prefix_cache.h"

#include <limits.h>
#include <stdlib.h>

#include "daemon/engine/kv_cache/restore.h"
#include "daemon/engine/kv_cache/write_through.h"

bool kv_cache_init(struct kv_cache *cache, struct model *model, const struct capacity *capacity, bool prefix_caching) {
    int window_pages = capacity_window_pages(capacity);
    *cache = (struct kv_cache){.model = model,
                               .window = capacity->window,
                               .drafter_window = capacity->drafter_window,
                               .prefix_caching = prefix_caching,
                               .entries = calloc(prefix_entry_count(capacity), sizeof *cache->entries),
                               .page_windows = calloc(capacity->pages, sizeof *cache->page_windows),
                               .window_owners = calloc(window_pages + 1, sizeof *cache->window_owners),
                               .drafter_ends = calloc(capacity->pages, sizeof *cache->drafter_ends),
                               .branch_points = {calloc(capacity->pages, sizeof(struct page_mark))},
                               .buckets = calloc(capacity->pages, sizeof *cache->buckets)};
    arc4random_buf(&cache->seed, sizeof cache->seed); /* so that no client can aim at one bucket */
    return page_pool_init(&cache->pool, capacity->pages) && page_pool_init(&cache->window_pool, window_pages) &&
           states_init(&cache->states, capacity, &cache->branch_points) && cache->branch_points.of_page &&
           cache->entries && cache->page_windows && cache->window_owners && cache->drafter_ends && cache->buckets &&
           drafter_windows_init(&cache->drafter_windows, capacity);
}

void kv_cache_free(struct kv_cache *cache) {
    page_pool_free(&cache->pool);
    page_pool_free(&cache->window_pool);
    states_free(&cache->states);
    drafter_windows_free(&cache->drafter_windows);
    free(cache->entries);
    free(cache->page_windows);
    free(cache->window_owners);
    free(cache->drafter_ends);
    free(cache->buckets);
    free(cache->branch_points.of_page);
}

bool kv_cache_use_tiers(struct kv_cache *cache, struct tiers *tiers, const struct kv_identity *identity) {
    cache->tiers = cache->drafter_windows.tiers = tiers;
    cache->identity = *identity;
    return restore_adopt_pool(cache);
}

static int32_t last_cached_page(const struct job *job) {
    return job->kv.pages[job->kv.cached_pages - 1];
}

static struct prefix_match find_match(const struct kv_cache *cache, const struct job *job) {
    return match_find(cache, job, NULL, true);
}

int kv_cache_pages_needed(const struct kv_cache *cache, const struct job *job, int tokens) {
    return (int)ceil_div(tokens, PAGE_TOKENS) - (job->kv.page_count ? job->kv.page_count : find_match(cache, job).held);
}

int kv_cache_matched_tokens(const struct kv_cache *cache, const struct job *job) {
    return match_find(cache, job, cache->tiers, true).end * PAGE_TOKENS;
}

/* Whether a request that resumes at a likely branch point in the job's tokens sees this page through its window. */
static bool is_in_branch_window(const struct kv_cache *cache, const struct job *job, int index) {
    for (int end = (index + 1) * PAGE_TOKENS; window_start(cache, end) <= index; end += PAGE_TOKENS) {
        int last = end / PAGE_TOKENS - 1;
        if (branch_points_kind_at(job, end) != BRANCH_NONE) return true;
        if (last < job->kv.cached_pages && cache->branch_points.of_page[job->kv.pages[last]].kind >= BRANCH_TURN)
            return true;
    }
    int turn = job->prompt_count / PAGE_TOKENS;
    return index <= turn && index >= window_start(cache, (turn - 1) * PAGE_TOKENS);
}

/* The windows at the end of the system prompt and of the last user's turn stay as young as their conversation. */
static void refresh_branch_windows(struct kv_cache *cache, const struct job *job) {
    for (int index = job->kv.cached_pages - 1, first = INT_MAX; index >= 0; index--) {
        int32_t page = job->kv.pages[index];
        if (cache->branch_points.of_page[page].kind >= BRANCH_TURN)
            first = window_start(cache, (index + 1) * PAGE_TOKENS);
        if (index >= first && window_of(cache, page) != NO_PAGE)
            page_pool_refresh(&cache->window_pool, window_of(cache, page), PAGE_EVICT_LAST);
    }
}

/* Releases the window pages before `end`. */
static void trim_window(struct kv_cache *cache, struct job *job, int end) {
    for (; job->kv.window_first < min64(end, job->kv.window_end); job->kv.window_first++) {
        entries_release_window(cache, job->kv.window_pages[job->kv.window_first],
                               is_in_branch_window(cache, job, job->kv.window_first) ? PAGE_EVICT_LAST
                                                                                     : PAGE_EVICT_FIRST);
        job->kv.window_pages[job->kv.window_first] = 0; /* a pass's table holds only pages that exist */
    }
}

static int32_t find_tail(const struct kv_cache *cache, const struct job *job) {
    struct kv_identity identity = entries_tail_identity(cache, job);
    return entries_find(cache, &identity);
}

/* The job's own page takes the place of any other with the same tail. */
static void insert_tail(struct kv_cache *cache, struct job *job) {
    struct kv_identity identity = entries_tail_identity(cache, job);
    int32_t page = job->kv.pages[job->kv.cached_pages], earlier = entries_find(cache, &identity);
    if (earlier != NO_PAGE) entries_remove(cache, earlier);
    entries_add(cache, tail_entry(cache, page), &identity);
    if (cache->window) keep_window(cache, page, job->kv.window_pages[job->kv.cached_pages]);
    states_keep_current(&cache->states, job, tail_entry(cache, page));
}

/* Taking pages for the job may evict the source, whose rows stay as they are until the next pass. */
static void copy_tail(struct kv_cache *cache, struct job *job, int32_t page) {
    int32_t drafter_end = whole_drafter_end(cache, page);
    struct kv_page from = {page, window_of(cache, page),
                           drafter_end ? drafter_windows_use(&cache->drafter_windows, page) : 0};
    page_pool_refresh(&cache->pool, from.page, PAGE_EVICT_LAST);
    if (cache->window) page_pool_refresh(&cache->window_pool, from.window_page, PAGE_EVICT_LAST);
    kv_cache_extend(cache, job, job->kv.split);
    kv_cache_extend_window(cache, job, job->kv.split);
    int32_t own = job->kv.pages[job->kv.cached_pages];
    cache->drafter_ends[own] = drafter_end;
    model_copy_page(cache->model, from,
                    (struct kv_page){own, job->kv.window_pages[job->kv.cached_pages],
                                     drafter_end ? drafter_windows_use(&cache->drafter_windows, own) : 0});
    if (!match_has_tail(cache, job)) insert_tail(cache, job);
}

static void share_pages(struct kv_cache *cache, struct job *job, int end) {
    if (cache->window) {
        int start = window_start(cache, end * PAGE_TOKENS);
        while (job->kv.window_end > job->kv.cached_pages)
            entries_release_window(cache, job->kv.window_pages[--job->kv.window_end], PAGE_FREE);
        trim_window(cache, job, start);
        job->kv.window_first = start;
        job->kv.window_end = end;
    }
    for (; job->kv.cached_pages < end; job->kv.cached_pages++) {
        int32_t page = entries_find_page(cache, job, job->kv.cached_pages);
        page_pool_hold(&cache->pool, page);
        if (job->kv.cached_pages < job->kv.page_count)
            entries_release(cache, RECORD_PAGE, job->kv.pages[job->kv.cached_pages]);
        job->kv.pages[job->kv.cached_pages] = page;
        if (cache->window && job->kv.cached_pages >= job->kv.window_first)
            page_pool_hold(&cache->window_pool, job->kv.window_pages[job->kv.cached_pages] = window_of(cache, page));
    }
    job->kv.page_count = (int)max64(job->kv.page_count, end);
}

void kv_cache_match_prefix(struct kv_cache *cache, struct job *job) {
    if (job->kv.restore && !restore_is_done(cache, job)) return;
    if (job->kv.restore) restore_end(cache, job);
    /* Past pages that it does not share, no cached page can continue its prefix. */
    if (job->kv.cached_pages < job->computed / PAGE_TOKENS) return;
    struct prefix_match match = find_match(cache, job);
    int position = match_position(job, match);
    if (match.same > match.end)
        job->states.branch_point = (int)max64(job->states.branch_point, (int64_t)match.same * PAGE_TOKENS);
    if (match.end == job->kv.cached_pages && !match.has_tail) return;
    if (match.end > job->kv.cached_pages) share_pages(cache, job, match.end);
    job->accounting.cached_tokens +=
        (int)max64(min64(position, job->prompt_count) - max64(job->computed, job->kv.max_computed), 0);
    job->computed = job->kv.resumed = position;
    int32_t entry = match.has_tail ? find_tail(cache, job) : last_cached_page(job);
    states_resume(&cache->states, job, entry);
    if (match.has_tail) copy_tail(cache, job, page_of_entry(cache, entry));
}

void kv_cache_admit(struct kv_cache *cache, struct job *job) {
    if (restore_begin(cache, job)) return;
    kv_cache_match_prefix(cache, job);
    restore_take_pages(cache, job);
}

int kv_cache_extend(struct kv_cache *cache, struct job *job, int tokens) {
    while (job->kv.page_count < ceil_div(tokens, PAGE_TOKENS) && page_pool_available(&cache->pool))
        job->kv.pages[job->kv.page_count++] = entries_take(cache, RECORD_PAGE);
    return (int)min64(tokens, (int64_t)job->kv.page_count * PAGE_TOKENS);
}

void kv_cache_extend_window(struct kv_cache *cache, struct job *job, int tokens) {
    while (cache->window && job->kv.window_end < ceil_div(tokens, PAGE_TOKENS))
        job->kv.window_pages[job->kv.window_end++] = entries_take(cache, RECORD_WINDOW);
}

/* Adds the job's next full page to the prefix cache. If another job has cached the same tokens meanwhile, the job drops
 * its own page and shares that one. */
static void insert_next_page(struct kv_cache *cache, struct job *job) {
    struct kv_identity identity = entries_page_identity(cache, job, job->kv.cached_pages);
    int32_t *own = &job->kv.pages[job->kv.cached_pages], *own_window = &job->kv.window_pages[job->kv.cached_pages],
            duplicate = entries_find(cache, &identity);
    bool has_window = cache->window && *own_window != NO_WINDOW_PAGE;
    job->kv.cached_pages++;
    if (duplicate == NO_PAGE) {
        entries_add(cache, *own, &identity);
        if (has_window) keep_window(cache, *own, *own_window);
        return;
    }
    page_pool_hold(&cache->pool, duplicate);
    bool lends_window = has_window && window_of(cache, duplicate) == NO_PAGE;
    if (lends_window) cache->page_windows[*own] = 0;
    if (cache->drafter_ends[*own] == cache->drafter_ends[duplicate])
        drafter_windows_hand_over(&cache->drafter_windows, *own, duplicate);
    entries_release(cache, RECORD_PAGE, *own);
    *own = duplicate;
    if (lends_window) {
        keep_window(cache, duplicate, *own_window);
    } else if (has_window) {
        entries_release_window(cache, *own_window, PAGE_EVICT_LAST);
        page_pool_hold(&cache->window_pool, *own_window = window_of(cache, duplicate));
    }
}

bool kv_cache_has_duplicate(const struct kv_cache *cache, const struct job *job) {
    return kv_cache_is_shared(cache, job) && entries_find_page(cache, job, job->kv.cached_pages) != NO_PAGE;
}

/* A job that began at its tail's page needs no copy: the next one will run the very same pass. */
void kv_cache_commit(struct kv_cache *cache, struct job *job) {
    int first = job->kv.cached_pages;
    int shareable = job->kv.defers_experts ? (int)min64(job->computed, job->prompt_count) : job->computed;
    while (kv_cache_is_shared(cache, job) && job->kv.cached_pages < shareable / PAGE_TOKENS)
        insert_next_page(cache, job);
    branch_points_mark(&cache->branch_points, job);
    states_commit(&cache->states, job);
    write_through_new_pages(cache, job, first);
    if (cache->prefix_caching && job->computed == job->kv.split && job->kv.split % PAGE_TOKENS &&
        job->kv.resumed < job->kv.cached_pages * PAGE_TOKENS) {
        insert_tail(cache, job);
        job->kv.resumed = job->kv.split;
    }
    if (cache->window) trim_window(cache, job, window_start(cache, job->computed / PAGE_TOKENS * PAGE_TOKENS));
}

void kv_cache_release(struct kv_cache *cache, struct job *job) {
    if (job->kv.restore) restore_end(cache, job);
    kv_cache_commit(cache, job);
    states_release(&cache->states, job);
    if (cache->window) refresh_branch_windows(cache, job);
    while (job->kv.window_end > job->kv.window_first)
        entries_release_window(cache, job->kv.window_pages[--job->kv.window_end], PAGE_EVICT_LAST);
    while (job->kv.page_count) entries_release(cache, RECORD_PAGE, job->kv.pages[--job->kv.page_count]);
    write_through_conversation(cache, job);
    job->kv.max_computed = (int)max64(job->kv.max_computed, job->computed);
    job->kv.window_first = job->kv.window_end = job->kv.cached_pages = job->branches.marked_pages = 0;
    job->computed = job->kv.resumed = job->kv.kept_until = 0;
}

void kv_cache_write_through(struct kv_cache *cache, const struct job_list *jobs) {
    if (!cache->tiers) return;
    tiers_write_notes(cache->tiers);
    const struct job *job;
    TAILQ_FOREACH(job, jobs, link) {
        for (int i = 0; i < job->states.save_count; i++)
            tiers_evict(cache->tiers, RECORD_STATE, job->states.saves[i].slot);
    }
}

void kv_cache_clear(struct kv_cache *cache) {
    if (cache->tiers) cache->tiers->discards = true;
    entries_forget_idle(cache);
    if (!cache->tiers) return;
    tiers_write_notes(cache->tiers);
    cache->tiers->discards = false;
    mover_clear(cache->tiers->mover);
}

void kv_cache_flush(struct kv_cache *cache, const struct job_list *jobs) {
    if (!cache->tiers) return;
    const struct job *job;
    TAILQ_FOREACH(job, jobs, link) write_through_conversation(cache, job);
    tiers_write_notes(cache->tiers);
    mover_flush(cache->tiers->mover);
}
