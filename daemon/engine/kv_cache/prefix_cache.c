/* A full page is listed under its own tokens and the listing of the page before it, and all of that is compared, so no
 * hash can make two prefixes share a page. A job holds every page of its prefix and lets go from the end, so a page is
 * never evicted before those that follow it.
 *
 * A listed page may also keep its page of the layers with a window. A prefix is of use only up to a place where the
 * window's last pages are all still there, and the state too if the model has one.
 *
 * Kernels round by the size of their batch, so a token that is computed again in a shorter pass gets other bits. A
 * repeatable job therefore also lists its tail: the part of a page that comes before its first output. The job goes on
 * writing behind the tail, and a later job with the same prompt copies the page. */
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
    uint64_t serial; /* 0 if the page is not listed */
    struct prefix_key key;
    int32_t next; /* in its bucket; as there, one more than the entry */
};

bool cache_init(struct cache *cache, struct model *model, const struct capacity *capacity, bool reuses) {
    int window_pages = capacity_window_pages(capacity);
    *cache = (struct cache){.model = model,
                            .window = capacity->window,
                            .reuses = reuses,
                            .listings = calloc(cache_entry_count(capacity), sizeof *cache->listings),
                            .page_windows = calloc(capacity->pages, sizeof *cache->page_windows),
                            .window_owners = calloc(window_pages + 1, sizeof *cache->window_owners),
                            .buckets = calloc(capacity->pages, sizeof *cache->buckets)};
    arc4random_buf(&cache->seed, sizeof cache->seed); /* so that no client can aim at one bucket */
    return page_pool_init(&cache->pool, capacity->pages) && page_pool_init(&cache->window_pool, window_pages) &&
           states_init(&cache->states, capacity) && cache->listings && cache->page_windows && cache->window_owners &&
           cache->buckets;
}

void cache_free(struct cache *cache) {
    page_pool_free(&cache->pool);
    page_pool_free(&cache->window_pool);
    states_free(&cache->states);
    free(cache->listings);
    free(cache->page_windows);
    free(cache->window_owners);
    free(cache->buckets);
}

/* For the tokens from the start of page `index`, up to `end` or the page's end. */
static struct prefix_key key_of(const struct cache *cache, const struct job *job, int index, int end, int32_t parent) {
    struct prefix_key key = {parent == NO_PAGE ? 0 : cache->listings[parent].serial, .salt = job->salt};
    for (int i = 0, at = index * PAGE_TOKENS; i < PAGE_TOKENS; i++, at++)
        key.tokens[i] = at < end ? job->tokens[at] : NO_TOKEN;
    return key;
}

static int32_t last_listed(const struct job *job) {
    return job->listed ? job->pages[job->listed - 1] : NO_PAGE;
}

static int32_t tail_entry(const struct cache *cache, int32_t page) {
    return cache->pool.count + page;
}

static int32_t window_of(const struct cache *cache, int32_t page) {
    return cache->page_windows[page] - 1;
}

static void keep_window(struct cache *cache, int32_t page, int32_t window_page) {
    cache->page_windows[page] = window_page + 1;
    cache->window_owners[window_page] = page + 1;
}

static int32_t *bucket_of(const struct cache *cache, const struct prefix_key *key) {
    return &cache->buckets[XXH3_64bits_withSeed(key, sizeof *key, cache->seed) % (uint64_t)cache->pool.count];
}

/* The entry with this key, or NO_PAGE. */
static int32_t find(const struct cache *cache, const struct prefix_key *key) {
    int32_t entry = *bucket_of(cache, key) - 1;
    while (entry != NO_PAGE && memcmp(&cache->listings[entry].key, key, sizeof *key) != 0)
        entry = cache->listings[entry].next - 1;
    return entry;
}

static int32_t find_page(const struct cache *cache, const struct job *job, int index, int32_t parent) {
    struct prefix_key key = key_of(cache, job, index, INT_MAX, parent);
    return find(cache, &key);
}

static void add_entry(struct cache *cache, int32_t entry, const struct prefix_key *key) {
    int32_t *bucket = bucket_of(cache, key);
    cache->listings[entry] = (struct prefix_entry){++cache->serials, *key, *bucket};
    *bucket = entry + 1;
}

static void remove_entry(struct cache *cache, int32_t entry) {
    struct prefix_entry *listing = &cache->listings[entry];
    if (!listing->serial) return;
    int32_t *link = bucket_of(cache, &listing->key);
    while (*link != entry + 1) link = &cache->listings[*link - 1].next;
    *link = listing->next;
    listing->serial = 0;
    states_forget(&cache->states, entry);
}

/* Whoever holds a listed page's window page holds that page too, so here it is idle. */
static void unlist(struct cache *cache, int32_t page) {
    int32_t window_page = window_of(cache, page);
    remove_entry(cache, page);
    remove_entry(cache, tail_entry(cache, page));
    if (window_page == NO_PAGE) return;
    cache->page_windows[page] = cache->window_owners[window_page] = 0;
    page_pool_refresh(&cache->window_pool, window_page, PAGE_WORTHLESS);
}

static void release_page(struct cache *cache, int32_t page) {
    bool listed = cache->listings[page].serial || cache->listings[tail_entry(cache, page)].serial;
    page_pool_release(&cache->pool, page, listed ? PAGE_VALUED : PAGE_WORTHLESS);
}

static void release_window_page(struct cache *cache, int32_t page, enum page_worth worth) {
    page_pool_release(&cache->window_pool, page, cache->window_owners[page] ? worth : PAGE_WORTHLESS);
}

/* The first page that a token at this position sees through the window. */
static int window_start(const struct cache *cache, int position) {
    return (int)max64(position + 1 - cache->window, 0) / PAGE_TOKENS;
}

struct prefix_match {
    int end;      /* of the job's pages that are listed, or could be */
    int held;     /* of the further ones, those that other jobs hold */
    int same;     /* the end of the listed pages that have its tokens, whether or not it can go on from there */
    int32_t tail; /* the page with the job's tail, which follows `end`; or NO_PAGE */
};

static bool lacks_tail(const struct cache *cache, const struct job *job) {
    return cache->reuses && job->split % PAGE_TOKENS && job->computed < job->split && job->next_output == job->split;
}

static int32_t find_tail(const struct cache *cache, const struct job *job, int32_t parent) {
    struct prefix_key key = key_of(cache, job, job->split / PAGE_TOKENS, job->split, parent);
    int32_t entry = find(cache, &key);
    if (entry == NO_PAGE || !states_allow_resuming(&cache->states, entry)) return NO_PAGE;
    int32_t page = entry - cache->pool.count;
    return cache->window && window_of(cache, page) == NO_PAGE ? NO_PAGE : page;
}

static struct prefix_match find_match(const struct cache *cache, const struct job *job) {
    struct prefix_match best = {job->listed, 0, job->listed, NO_PAGE};
    int32_t page = last_listed(job);
    int held = 0;
    bool has_window = true;
    for (int index = job->listed, unbroken_from = 0; cache->reuses && index < job->next_output / PAGE_TOKENS; index++) {
        if ((page = find_page(cache, job, index, page)) == NO_PAGE) return best;
        held += cache->pool.pages[page].holders > 0;
        if (cache->window && window_of(cache, page) == NO_PAGE) unbroken_from = index + 1;
        best.same = index + 1;
        has_window = !cache->window || unbroken_from <= window_start(cache, (index + 1) * PAGE_TOKENS);
        if (has_window && states_allow_resuming(&cache->states, page)) best.end = index + 1, best.held = held;
    }
    if (has_window && lacks_tail(cache, job) && (best.tail = find_tail(cache, job, page)) != NO_PAGE)
        best.end = best.same, best.held = held;
    return best;
}

int cache_pages_needed(const struct cache *cache, const struct job *job, int tokens) {
    return (int)ceil_div(tokens, PAGE_TOKENS) - (job->page_count ? job->page_count : find_match(cache, job).held);
}

/* A later turn of a conversation often parts from this one where its prompt ended. */
static void trim_window(struct cache *cache, struct job *job, int end) {
    int turn = job->prompt_count / PAGE_TOKENS;
    for (; job->window_first < min64(end, job->window_end); job->window_first++) {
        bool valued = job->window_first <= turn && job->window_first >= window_start(cache, (turn - 1) * PAGE_TOKENS);
        release_window_page(cache, job->window_pages[job->window_first], valued ? PAGE_VALUED : PAGE_SPARE);
    }
}

/* The job's own page takes the place of any other with the same tail. */
static void list_tail(struct cache *cache, struct job *job) {
    struct prefix_key key = key_of(cache, job, job->listed, job->split, last_listed(job));
    int32_t page = job->pages[job->listed], earlier = find(cache, &key);
    if (earlier != NO_PAGE) remove_entry(cache, earlier);
    add_entry(cache, tail_entry(cache, page), &key);
    if (cache->window) keep_window(cache, page, job->window_pages[job->listed]);
    states_keep_current(&cache->states, job, tail_entry(cache, page));
}

/* Taking pages for the job may evict the source, whose rows stay as they are until the next pass. */
static void copy_tail(struct cache *cache, struct job *job, int32_t page) {
    struct kv_page from = {page, window_of(cache, page)};
    page_pool_refresh(&cache->pool, from.page, PAGE_VALUED);
    if (cache->window) page_pool_refresh(&cache->window_pool, from.window_page, PAGE_VALUED);
    cache_extend(cache, job, job->split);
    cache_extend_window(cache, job, job->split);
    model_copy_page(cache->model, from, (struct kv_page){job->pages[job->listed], job->window_pages[job->listed]});
    if (find_tail(cache, job, last_listed(job)) == NO_PAGE) list_tail(cache, job);
}

static void share_pages(struct cache *cache, struct job *job, int end) {
    if (cache->window) {
        int start = window_start(cache, end * PAGE_TOKENS);
        while (job->window_end > job->listed)
            release_window_page(cache, job->window_pages[--job->window_end], PAGE_WORTHLESS);
        trim_window(cache, job, start);
        job->window_first = start;
        job->window_end = end;
    }
    for (; job->listed < end; job->listed++) {
        int32_t page = find_page(cache, job, job->listed, last_listed(job));
        page_pool_hold(&cache->pool, page);
        if (job->listed < job->page_count) release_page(cache, job->pages[job->listed]);
        job->pages[job->listed] = page;
        if (cache->window && job->listed >= job->window_first)
            page_pool_hold(&cache->window_pool, job->window_pages[job->listed] = window_of(cache, page));
    }
    job->page_count = (int)max64(job->page_count, end);
}

void cache_follow(struct cache *cache, struct job *job) {
    if (job->listed < job->computed / PAGE_TOKENS) return; /* it has gone on past pages that it does not share */
    struct prefix_match match = find_match(cache, job);
    bool has_tail = match.tail != NO_PAGE;
    int position = has_tail ? job->split : match.end * PAGE_TOKENS;
    if (match.same > match.end) job->branch_point = match.same * PAGE_TOKENS;
    if (match.end == job->listed && !has_tail) return;
    if (match.end > job->listed) share_pages(cache, job, match.end);
    job->cached_tokens += (int)max64(min64(position, job->prompt_count) - max64(job->computed, job->once_computed), 0);
    job->computed = job->resumed = position;
    states_resume(&cache->states, job, has_tail ? tail_entry(cache, match.tail) : last_listed(job));
    if (has_tail) copy_tail(cache, job, match.tail);
}

int cache_extend(struct cache *cache, struct job *job, int tokens) {
    while (job->page_count < ceil_div(tokens, PAGE_TOKENS) && page_pool_available(&cache->pool))
        unlist(cache, job->pages[job->page_count++] = page_pool_take(&cache->pool));
    return (int)min64(tokens, (int64_t)job->page_count * PAGE_TOKENS);
}

void cache_extend_window(struct cache *cache, struct job *job, int tokens) {
    while (cache->window && job->window_end < ceil_div(tokens, PAGE_TOKENS)) {
        int32_t page = job->window_pages[job->window_end++] = page_pool_take(&cache->window_pool);
        if (cache->window_owners[page]) cache->page_windows[cache->window_owners[page] - 1] = 0;
        cache->window_owners[page] = 0;
    }
}

/* Where another job has listed the same tokens meanwhile, the two share its pages. */
static void list_next(struct cache *cache, struct job *job) {
    struct prefix_key key = key_of(cache, job, job->listed, INT_MAX, last_listed(job));
    int32_t *own = &job->pages[job->listed], *own_window = &job->window_pages[job->listed], twin = find(cache, &key);
    job->listed++;
    if (twin == NO_PAGE) {
        add_entry(cache, *own, &key);
        if (cache->window) keep_window(cache, *own, *own_window);
        return;
    }
    page_pool_hold(&cache->pool, twin);
    bool lends_window = cache->window && window_of(cache, twin) == NO_PAGE;
    if (lends_window) cache->page_windows[*own] = 0;
    release_page(cache, *own);
    *own = twin;
    if (lends_window) {
        keep_window(cache, twin, *own_window);
    } else if (cache->window) {
        release_window_page(cache, *own_window, PAGE_VALUED);
        page_pool_hold(&cache->window_pool, *own_window = window_of(cache, twin));
    }
}

bool cache_has_twin(const struct cache *cache, const struct job *job) {
    return cache_lists(cache, job) && find_page(cache, job, job->listed, last_listed(job)) != NO_PAGE;
}

/* A job that began at its tail's page needs no copy: the next one will run the very same pass. */
void cache_settle(struct cache *cache, struct job *job) {
    int shareable = job->defers_experts ? (int)min64(job->computed, job->prompt_count) : job->computed;
    while (cache_lists(cache, job) && job->listed < shareable / PAGE_TOKENS) list_next(cache, job);
    states_settle(&cache->states, job);
    if (cache->reuses && job->computed == job->split && job->split % PAGE_TOKENS &&
        job->resumed < job->listed * PAGE_TOKENS) {
        list_tail(cache, job);
        job->resumed = job->split;
    }
    if (cache->window) trim_window(cache, job, window_start(cache, job->computed / PAGE_TOKENS * PAGE_TOKENS));
}

void cache_release(struct cache *cache, struct job *job) {
    cache_settle(cache, job);
    states_release(&cache->states, job);
    while (job->window_end > job->window_first)
        release_window_page(cache, job->window_pages[--job->window_end], PAGE_VALUED);
    while (job->page_count) release_page(cache, job->pages[--job->page_count]);
    job->once_computed = (int)max64(job->once_computed, job->computed);
    job->window_first = job->window_end = job->listed = 0;
    job->computed = job->resumed = 0;
}
