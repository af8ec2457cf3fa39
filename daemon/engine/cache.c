/* A full page is listed under its own tokens and the listing of the page before it, and all of that is compared, so no
 * hash can make two prefixes share a page. A job holds every page of its prefix and lets go from the end, so a page is
 * never evicted before those that follow it.
 *
 * A listed page may also keep its page of the layers with a window. A prefix is of use only up to a place where the
 * window's last pages are all still there, and the state too if the model has one. */
#include "daemon/engine/cache.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { NO_PAGE = -1 };

struct prefix_key {
    uint64_t parent; /* the serial number of the page before it; 0 for a first page */
    int32_t tokens[PAGE_TOKENS];
    struct salt salt;
};

struct listing {
    uint64_t serial; /* 0 if the page is not listed */
    struct prefix_key key;
    int32_t next;   /* in its bucket; as there, one more than the page */
    int32_t window; /* or NO_PAGE */
};

bool cache_init(struct cache *cache, const struct capacity *capacity, bool reuses) {
    int window_pages = capacity_window_pages(capacity);
    *cache = (struct cache){.window = capacity->window,
                            .reuses = reuses,
                            .listings = calloc(capacity->pages, sizeof *cache->listings),
                            .window_owners = calloc(window_pages + 1, sizeof *cache->window_owners),
                            .buckets = calloc(capacity->pages, sizeof *cache->buckets)};
    arc4random_buf(&cache->seed, sizeof cache->seed); /* so that no client can aim at one bucket */
    return page_pool_init(&cache->pool, capacity->pages) && page_pool_init(&cache->window_pool, window_pages) &&
           states_init(&cache->states, capacity) && cache->listings && cache->window_owners && cache->buckets;
}

void cache_free(struct cache *cache) {
    page_pool_free(&cache->pool);
    page_pool_free(&cache->window_pool);
    states_free(&cache->states);
    free(cache->listings);
    free(cache->window_owners);
    free(cache->buckets);
}

static struct prefix_key key_of(const struct cache *cache, const struct job *job, int index, int32_t parent) {
    struct prefix_key key = {parent == NO_PAGE ? 0 : cache->listings[parent].serial, .salt = job->salt};
    memcpy(key.tokens, job->tokens + (int64_t)index * PAGE_TOKENS, sizeof key.tokens);
    return key;
}

static int32_t *bucket_of(const struct cache *cache, const struct prefix_key *key) {
    return &cache->buckets[XXH3_64bits_withSeed(key, sizeof *key, cache->seed) % (uint64_t)cache->pool.count];
}

static int32_t find(const struct cache *cache, const struct prefix_key *key) {
    int32_t page = *bucket_of(cache, key) - 1;
    while (page != NO_PAGE && memcmp(&cache->listings[page].key, key, sizeof *key) != 0)
        page = cache->listings[page].next - 1;
    return page;
}

static int32_t find_page(const struct cache *cache, const struct job *job, int index, int32_t parent) {
    struct prefix_key key = key_of(cache, job, index, parent);
    return find(cache, &key);
}

/* Whoever holds a listed page's window page holds that page too, so here it is idle. */
static void unlist(struct cache *cache, int32_t page) {
    struct listing *listing = &cache->listings[page];
    if (!listing->serial) return;
    int32_t *link = bucket_of(cache, &listing->key);
    while (*link != page + 1) link = &cache->listings[*link - 1].next;
    *link = listing->next;
    listing->serial = 0;
    states_forget(&cache->states, page);
    if (listing->window == NO_PAGE) return;
    cache->window_owners[listing->window] = 0;
    page_pool_hold(&cache->window_pool, listing->window);
    page_pool_release(&cache->window_pool, listing->window, PAGE_WORTHLESS);
}

static void release_page(struct cache *cache, int32_t page) {
    page_pool_release(&cache->pool, page, cache->listings[page].serial ? PAGE_VALUED : PAGE_WORTHLESS);
}

static void release_window_page(struct cache *cache, int32_t page, enum page_worth worth) {
    page_pool_release(&cache->window_pool, page, cache->window_owners[page] ? worth : PAGE_WORTHLESS);
}

/* The first page that a token at this position sees through the window. */
static int window_start(const struct cache *cache, int position) {
    return (int)max64(position + 1 - cache->window, 0) / PAGE_TOKENS;
}

static int32_t last_listed(const struct job *job) {
    return job->listed ? job->pages[job->listed - 1] : NO_PAGE;
}

struct match {
    int end;  /* of the job's pages that are listed, or could be */
    int held; /* of the further ones, those that other jobs hold */
    int same; /* the end of the listed pages that have its tokens, whether or not it can go on from there */
};

static struct match find_match(const struct cache *cache, const struct job *job) {
    struct match best = {job->listed, 0, job->listed};
    int32_t page = last_listed(job);
    int held = 0, unbroken_from = 0;
    for (int index = job->listed; cache->reuses && index < job->next_output / PAGE_TOKENS; index++) {
        if ((page = find_page(cache, job, index, page)) == NO_PAGE) break;
        held += cache->pool.pages[page].holders > 0;
        if (cache->window && cache->listings[page].window == NO_PAGE) unbroken_from = index + 1;
        best.same = index + 1;
        if ((!cache->window || unbroken_from <= window_start(cache, (index + 1) * PAGE_TOKENS)) &&
            states_allow_resuming(&cache->states, page))
            best.end = index + 1, best.held = held;
    }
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

void cache_follow(struct cache *cache, struct job *job) {
    struct match match = find_match(cache, job);
    int end = match.end, position = end * PAGE_TOKENS;
    if (match.same > end) job->parting = match.same * PAGE_TOKENS;
    if (end == job->listed) return;
    if (cache->window) {
        while (job->window_end > job->listed)
            release_window_page(cache, job->window_pages[--job->window_end], PAGE_WORTHLESS);
        trim_window(cache, job, window_start(cache, position));
        job->window_first = window_start(cache, position);
        job->window_end = end;
    }
    for (; job->listed < end; job->listed++) {
        int32_t page = find_page(cache, job, job->listed, last_listed(job));
        page_pool_hold(&cache->pool, page);
        if (job->listed < job->page_count) release_page(cache, job->pages[job->listed]);
        job->pages[job->listed] = page;
        if (cache->window && job->listed >= job->window_first)
            page_pool_hold(&cache->window_pool, job->window_pages[job->listed] = cache->listings[page].window);
    }
    job->page_count = (int)max64(job->page_count, end);
    job->cached_tokens += (int)max64(min64(position, job->prompt_count) - max64(job->computed, job->once_computed), 0);
    job->computed = position;
    states_resume(&cache->states, job, job->pages[end - 1]);
}

int cache_extend(struct cache *cache, struct job *job, int tokens) {
    while (job->page_count < ceil_div(tokens, PAGE_TOKENS) && page_pool_available(&cache->pool))
        unlist(cache, job->pages[job->page_count++] = page_pool_take(&cache->pool));
    return (int)min64(tokens, (int64_t)job->page_count * PAGE_TOKENS);
}

void cache_extend_window(struct cache *cache, struct job *job, int tokens) {
    while (cache->window && job->window_end < ceil_div(tokens, PAGE_TOKENS)) {
        int32_t page = job->window_pages[job->window_end++] = page_pool_take(&cache->window_pool);
        if (cache->window_owners[page]) cache->listings[cache->window_owners[page] - 1].window = NO_PAGE;
        cache->window_owners[page] = 0;
    }
}

/* Where another job has listed the same tokens meanwhile, the two share its pages. */
static void list_next(struct cache *cache, struct job *job) {
    struct prefix_key key = key_of(cache, job, job->listed, last_listed(job));
    int32_t *own = &job->pages[job->listed], *own_window = &job->window_pages[job->listed], twin = find(cache, &key);
    job->listed++;
    if (twin == NO_PAGE) {
        int32_t *bucket = bucket_of(cache, &key);
        cache->listings[*own] = (struct listing){++cache->serials, key, *bucket, NO_PAGE};
        *bucket = *own + 1;
    } else {
        page_pool_hold(&cache->pool, twin);
        release_page(cache, *own);
        *own = twin;
    }
    struct listing *listing = &cache->listings[*own];
    if (!cache->window) return;
    if (listing->window == NO_PAGE) {
        cache->window_owners[listing->window = *own_window] = *own + 1;
        return;
    }
    release_window_page(cache, *own_window, PAGE_WORTHLESS);
    page_pool_hold(&cache->window_pool, *own_window = listing->window);
}

void cache_settle(struct cache *cache, struct job *job) {
    while (cache_lists(cache, job) && job->listed < job->computed / PAGE_TOKENS) list_next(cache, job);
    states_settle(&cache->states, job);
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
    job->computed = 0;
}
