/* Prefix caching. A full page gets an entry whose key is its tokens and the entry of the page before it. Whole keys are
 * compared, so a hash collision cannot make two prefixes share a page. A job holds every page of its prefix and
 * releases them from the end, so a page is never evicted before those that follow it.
 *
 * With sliding-window attention, a cached page may also keep its page of the window layers. A job can resume from a
 * prefix only where all the window's pages are still there, and a state checkpoint too if the model is recurrent.
 *
 * Kernels round by the size of their batch, so a token that is computed again in a shorter pass gets other bits. A
 * repeatable job therefore also caches its tail: the partial page before its first output. The job goes on writing
 * after the tail, and a later job with the same prompt copies the page. */
#include "daemon/engine/kv_cache/prefix_cache.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { NO_PAGE = -1, NO_TOKEN = -1 };

struct prefix_key {
    uint64_t parent;             /* the serial number of the page before it; 0 for a first page */
    int32_t tokens[PAGE_TOKENS]; /* a tail's are followed by NO_TOKEN */
    struct salt salt;
};

struct prefix_entry {
    uint64_t serial; /* 0 if the entry is unused */
    struct prefix_key key;
    int32_t next; /* the next entry in its bucket, plus one; 0 for none */
};

bool kv_cache_init(struct kv_cache *cache, struct model *model, const struct capacity *capacity, bool prefix_caching) {
    int window_pages = capacity_window_pages(capacity);
    *cache = (struct kv_cache){.model = model,
                               .window = capacity->window,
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
           cache->entries && cache->page_windows && cache->window_owners &&
           cache->drafter_ends && cache->buckets && drafter_windows_init(&cache->drafter_windows, capacity);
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

/* For the tokens from the start of page `index`, up to `end` or the page's end. */
static struct prefix_key key_of(const struct kv_cache *cache, const struct job *job, int index, int end,
                                int32_t parent) {
    struct prefix_key key = {parent == NO_PAGE ? 0 : cache->entries[parent].serial, .salt = job->salt};
    for (int i = 0, at = index * PAGE_TOKENS; i < PAGE_TOKENS; i++, at++)
        key.tokens[i] = at < end ? job->tokens[at] : NO_TOKEN;
    return key;
}

static int32_t last_cached_page(const struct job *job) {
    return job->kv.cached_pages ? job->kv.pages[job->kv.cached_pages - 1] : NO_PAGE;
}

static int32_t tail_entry(const struct kv_cache *cache, int32_t page) {
    return cache->pool.count + page;
}

static int32_t window_of(const struct kv_cache *cache, int32_t page) {
    return cache->page_windows[page] - 1;
}

static void keep_window(struct kv_cache *cache, int32_t page, int32_t window_page) {
    cache->page_windows[page] = window_page + 1;
    cache->window_owners[window_page] = page + 1;
}

static int32_t *bucket_of(const struct kv_cache *cache, const struct prefix_key *key) {
    return &cache->buckets[XXH3_64bits_withSeed(key, sizeof *key, cache->seed) % (uint64_t)cache->pool.count];
}

/* The entry with this key, or NO_PAGE. */
static int32_t find(const struct kv_cache *cache, const struct prefix_key *key) {
    int32_t entry = *bucket_of(cache, key) - 1;
    while (entry != NO_PAGE && memcmp(&cache->entries[entry].key, key, sizeof *key) != 0)
        entry = cache->entries[entry].next - 1;
    return entry;
}

static int32_t find_page(const struct kv_cache *cache, const struct job *job, int index, int32_t parent) {
    struct prefix_key key = key_of(cache, job, index, INT_MAX, parent);
    return find(cache, &key);
}

static void add_entry(struct kv_cache *cache, int32_t entry, const struct prefix_key *key) {
    int32_t *bucket = bucket_of(cache, key);
    cache->entries[entry] = (struct prefix_entry){++cache->serials, *key, *bucket};
    *bucket = entry + 1;
}

static void remove_entry(struct kv_cache *cache, int32_t entry) {
    struct prefix_entry *removed = &cache->entries[entry];
    if (!removed->serial) return;
    int32_t *link = bucket_of(cache, &removed->key);
    while (*link != entry + 1) link = &cache->entries[*link - 1].next;
    *link = removed->next;
    removed->serial = 0;
    states_forget(&cache->states, entry);
}

/* Drops the entries of a page that is taken for other tokens. A job that holds a cached page's window page holds that
 * page too, so here the window page is idle. */
static void evict(struct kv_cache *cache, int32_t page) {
    int32_t window_page = window_of(cache, page);
    model_release_page(cache->model, page, false);
    cache->drafter_ends[page] = 0;
    cache->branch_points.of_page[page] = (struct page_mark){0};
    drafter_windows_set_fate(&cache->drafter_windows, page, PAGE_FREE);
    remove_entry(cache, page);
    remove_entry(cache, tail_entry(cache, page));
    if (window_page == NO_PAGE) return;
    cache->page_windows[page] = cache->window_owners[window_page] = 0;
    page_pool_refresh(&cache->window_pool, window_page, PAGE_FREE);
}

static void release_page(struct kv_cache *cache, int32_t page) {
    bool cached = cache->entries[page].serial || cache->entries[tail_entry(cache, page)].serial;
    page_pool_release(&cache->pool, page, cached ? PAGE_EVICT_LAST : PAGE_FREE);
    if (cache->pool.pages[page].references) return;
    model_release_page(cache->model, page, cached);
    if (!cached) drafter_windows_set_fate(&cache->drafter_windows, page, PAGE_FREE);
}

static void release_window_page(struct kv_cache *cache, int32_t page, enum page_fate fate) {
    if (page == NO_WINDOW_PAGE) return;
    page_pool_release(&cache->window_pool, page, cache->window_owners[page] ? fate : PAGE_FREE);
}

/* The first page that a token at this position sees through the window. */
static int window_start(const struct kv_cache *cache, int position) {
    return (int)max64(position + 1 - cache->window, 0) / PAGE_TOKENS;
}

struct prefix_match {
    int end;      /* the job can resume after so many pages */
    int held;     /* of the pages that it would gain, those that other jobs hold */
    int same;     /* the cached pages that have its tokens, whether or not it can resume after them */
    int32_t tail; /* the page with the job's tail, which follows `end`; or NO_PAGE */
};

static bool lacks_tail(const struct kv_cache *cache, const struct job *job) {
    return cache->prefix_caching && job->kv.split % PAGE_TOKENS && job->computed < job->kv.split &&
           job->next_output == job->kv.split;
}

/* The drafter's position after the rows that all its layers have in a page. */
static int32_t whole_drafter_end(const struct kv_cache *cache, int32_t page) {
    return drafter_windows_has(&cache->drafter_windows, page) ? cache->drafter_ends[page] : 0;
}

static int32_t find_tail(const struct kv_cache *cache, const struct job *job, int32_t parent) {
    struct prefix_key key = key_of(cache, job, job->kv.split / PAGE_TOKENS, job->kv.split, parent);
    int32_t entry = find(cache, &key);
    if (entry == NO_PAGE || !states_allow_resuming(&cache->states, entry)) return NO_PAGE;
    int32_t page = entry - cache->pool.count;
    if (job->kind == JOB_MTP_LOGITS && whole_drafter_end(cache, page) < job->kv.split) return NO_PAGE;
    return cache->window && window_of(cache, page) == NO_PAGE ? NO_PAGE : page;
}

static struct prefix_match find_match(const struct kv_cache *cache, const struct job *job) {
    struct prefix_match best = {job->kv.cached_pages, 0, job->kv.cached_pages, NO_PAGE};
    int32_t page = last_cached_page(job);
    int held = 0;
    bool has_window = true;
    for (int index = job->kv.cached_pages, unbroken_from = 0;
         cache->prefix_caching && index < job->next_output / PAGE_TOKENS; index++) {
        if ((page = find_page(cache, job, index, page)) == NO_PAGE) return best;
        if (job->kind == JOB_MTP_LOGITS && whole_drafter_end(cache, page) != (index + 1) * PAGE_TOKENS) return best;
        held += cache->pool.pages[page].references > 0;
        if (cache->window && window_of(cache, page) == NO_PAGE) unbroken_from = index + 1;
        best.same = index + 1;
        has_window = !cache->window || unbroken_from <= window_start(cache, (index + 1) * PAGE_TOKENS);
        if (has_window && states_allow_resuming(&cache->states, page)) best.end = index + 1, best.held = held;
    }
    if (has_window && lacks_tail(cache, job) && (best.tail = find_tail(cache, job, page)) != NO_PAGE)
        best.end = best.same, best.held = held;
    return best;
}

int kv_cache_pages_needed(const struct kv_cache *cache, const struct job *job, int tokens) {
    return (int)ceil_div(tokens, PAGE_TOKENS) - (job->kv.page_count ? job->kv.page_count : find_match(cache, job).held);
}

int kv_cache_matched_tokens(const struct kv_cache *cache, const struct job *job) {
    return find_match(cache, job).end * PAGE_TOKENS;
}

/* Whether a request that resumes at one of the job's likely branch points sees this page through its window. */
static bool is_in_branch_window(const struct kv_cache *cache, const struct job *job, int index) {
    for (int end = (index + 1) * PAGE_TOKENS; window_start(cache, end) <= index; end += PAGE_TOKENS)
        if (branch_points_kind_at(job, end) != BRANCH_NONE) return true;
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
        release_window_page(cache, job->kv.window_pages[job->kv.window_first],
                            is_in_branch_window(cache, job, job->kv.window_first) ? PAGE_EVICT_LAST : PAGE_EVICT_FIRST);
        job->kv.window_pages[job->kv.window_first] = 0; /* a pass's table holds only pages that exist */
    }
}

/* The job's own page takes the place of any other with the same tail. */
static void insert_tail(struct kv_cache *cache, struct job *job) {
    struct prefix_key key = key_of(cache, job, job->kv.cached_pages, job->kv.split, last_cached_page(job));
    int32_t page = job->kv.pages[job->kv.cached_pages], earlier = find(cache, &key);
    if (earlier != NO_PAGE) remove_entry(cache, earlier);
    add_entry(cache, tail_entry(cache, page), &key);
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
    if (find_tail(cache, job, last_cached_page(job)) == NO_PAGE) insert_tail(cache, job);
}

static void share_pages(struct kv_cache *cache, struct job *job, int end) {
    if (cache->window) {
        int start = window_start(cache, end * PAGE_TOKENS);
        while (job->kv.window_end > job->kv.cached_pages)
            release_window_page(cache, job->kv.window_pages[--job->kv.window_end], PAGE_FREE);
        trim_window(cache, job, start);
        job->kv.window_first = start;
        job->kv.window_end = end;
    }
    for (; job->kv.cached_pages < end; job->kv.cached_pages++) {
        int32_t page = find_page(cache, job, job->kv.cached_pages, last_cached_page(job));
        page_pool_hold(&cache->pool, page);
        if (job->kv.cached_pages < job->kv.page_count) release_page(cache, job->kv.pages[job->kv.cached_pages]);
        job->kv.pages[job->kv.cached_pages] = page;
        if (cache->window && job->kv.cached_pages >= job->kv.window_first)
            page_pool_hold(&cache->window_pool, job->kv.window_pages[job->kv.cached_pages] = window_of(cache, page));
    }
    job->kv.page_count = (int)max64(job->kv.page_count, end);
}

void kv_cache_match_prefix(struct kv_cache *cache, struct job *job) {
    /* Past pages that it does not share, no cached page can continue its prefix. */
    if (job->kv.cached_pages < job->computed / PAGE_TOKENS) return;
    struct prefix_match match = find_match(cache, job);
    bool has_tail = match.tail != NO_PAGE;
    int position = has_tail ? job->kv.split : match.end * PAGE_TOKENS;
    if (match.same > match.end) job->states.branch_point = match.same * PAGE_TOKENS;
    if (match.end == job->kv.cached_pages && !has_tail) return;
    if (match.end > job->kv.cached_pages) share_pages(cache, job, match.end);
    job->accounting.cached_tokens +=
        (int)max64(min64(position, job->prompt_count) - max64(job->computed, job->kv.max_computed), 0);
    job->computed = job->kv.resumed = position;
    states_resume(&cache->states, job, has_tail ? tail_entry(cache, match.tail) : last_cached_page(job));
    if (has_tail) copy_tail(cache, job, match.tail);
}

int kv_cache_extend(struct kv_cache *cache, struct job *job, int tokens) {
    while (job->kv.page_count < ceil_div(tokens, PAGE_TOKENS) && page_pool_available(&cache->pool))
        evict(cache, job->kv.pages[job->kv.page_count++] = page_pool_take(&cache->pool));
    return (int)min64(tokens, (int64_t)job->kv.page_count * PAGE_TOKENS);
}

void kv_cache_extend_window(struct kv_cache *cache, struct job *job, int tokens) {
    while (cache->window && job->kv.window_end < ceil_div(tokens, PAGE_TOKENS)) {
        int32_t page = job->kv.window_pages[job->kv.window_end++] = page_pool_take(&cache->window_pool);
        if (cache->window_owners[page]) cache->page_windows[cache->window_owners[page] - 1] = 0;
        cache->window_owners[page] = 0;
    }
}

/* Adds the job's next full page to the prefix cache. If another job has cached the same tokens meanwhile, the job drops
 * its own page and shares that one. */
static void insert_next_page(struct kv_cache *cache, struct job *job) {
    struct prefix_key key = key_of(cache, job, job->kv.cached_pages, INT_MAX, last_cached_page(job));
    int32_t *own = &job->kv.pages[job->kv.cached_pages], *own_window = &job->kv.window_pages[job->kv.cached_pages],
            duplicate = find(cache, &key);
    bool has_window = cache->window && *own_window != NO_WINDOW_PAGE;
    job->kv.cached_pages++;
    if (duplicate == NO_PAGE) {
        add_entry(cache, *own, &key);
        if (has_window) keep_window(cache, *own, *own_window);
        return;
    }
    page_pool_hold(&cache->pool, duplicate);
    bool lends_window = has_window && window_of(cache, duplicate) == NO_PAGE;
    if (lends_window) cache->page_windows[*own] = 0;
    if (cache->drafter_ends[*own] == cache->drafter_ends[duplicate])
        drafter_windows_hand_over(&cache->drafter_windows, *own, duplicate);
    release_page(cache, *own);
    *own = duplicate;
    if (lends_window) {
        keep_window(cache, duplicate, *own_window);
    } else if (has_window) {
        release_window_page(cache, *own_window, PAGE_EVICT_LAST);
        page_pool_hold(&cache->window_pool, *own_window = window_of(cache, duplicate));
    }
}

bool kv_cache_has_duplicate(const struct kv_cache *cache, const struct job *job) {
    return kv_cache_is_shared(cache, job) &&
           find_page(cache, job, job->kv.cached_pages, last_cached_page(job)) != NO_PAGE;
}

/* A job that began at its tail's page needs no copy: the next one will run the very same pass. */
void kv_cache_commit(struct kv_cache *cache, struct job *job) {
    int shareable = job->kv.defers_experts ? (int)min64(job->computed, job->prompt_count) : job->computed;
    while (kv_cache_is_shared(cache, job) && job->kv.cached_pages < shareable / PAGE_TOKENS)
        insert_next_page(cache, job);
    branch_points_mark(&cache->branch_points, job);
    states_commit(&cache->states, job);
    if (cache->prefix_caching && job->computed == job->kv.split && job->kv.split % PAGE_TOKENS &&
        job->kv.resumed < job->kv.cached_pages * PAGE_TOKENS) {
        insert_tail(cache, job);
        job->kv.resumed = job->kv.split;
    }
    if (cache->window) trim_window(cache, job, window_start(cache, job->computed / PAGE_TOKENS * PAGE_TOKENS));
}

void kv_cache_release(struct kv_cache *cache, struct job *job) {
    kv_cache_commit(cache, job);
    states_release(&cache->states, job);
    if (cache->window) refresh_branch_windows(cache, job);
    while (job->kv.window_end > job->kv.window_first)
        release_window_page(cache, job->kv.window_pages[--job->kv.window_end], PAGE_EVICT_LAST);
    while (job->kv.page_count) release_page(cache, job->kv.pages[--job->kv.page_count]);
    job->kv.max_computed = (int)max64(job->kv.max_computed, job->computed);
    job->kv.window_first = job->kv.window_end = job->kv.cached_pages = job->branches.marked_pages = 0;
    job->computed = job->kv.resumed = 0;
}
