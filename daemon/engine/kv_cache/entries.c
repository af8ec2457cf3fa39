/* An entry's key is its identity: a digest of the model, the salt and all tokens up to its end. */
#include "daemon/engine/kv_cache/entries.h"

/* Of the tokens from the start of page `index` up to `end`, which follow those of `before`. */
static struct kv_identity extend(const struct kv_identity *before, const struct job *job, int index, int end) {
    int first = index * PAGE_TOKENS;
    return identity_extend(before, job->tokens + first, (end - first) * sizeof *job->tokens);
}

/* Of the job's first `pages`. Those that hold no draft are remembered in the job. */
static struct kv_identity prefix_identity(const struct kv_cache *cache, const struct job *job, int pages) {
    struct page_identity *known = job->kv.identities;
    int index = pages;
    while (index && !known[index - 1].known) index--;
    struct kv_identity identity =
        index ? known[index - 1].identity : identity_extend(&cache->identity, &job->salt, sizeof job->salt);
    for (; index < pages; index++) {
        identity = extend(&identity, job, index, (index + 1) * PAGE_TOKENS);
        known[index] = (struct page_identity){identity, (index + 1) * PAGE_TOKENS <= job->count};
    }
    return identity;
}

struct kv_identity entries_page_identity(const struct kv_cache *cache, const struct job *job, int index) {
    return prefix_identity(cache, job, index + 1);
}

struct kv_identity entries_tail_identity(const struct kv_cache *cache, const struct job *job) {
    struct kv_identity before = prefix_identity(cache, job, job->kv.split / PAGE_TOKENS);
    return extend(&before, job, job->kv.split / PAGE_TOKENS, job->kv.split);
}

static int32_t *bucket_of(const struct kv_cache *cache, const struct kv_identity *identity) {
    return &cache->buckets[identity_hash(identity, cache->seed) % (uint64_t)cache->pool.count];
}

int32_t entries_find(const struct kv_cache *cache, const struct kv_identity *identity) {
    int32_t entry = *bucket_of(cache, identity) - 1;
    while (entry != NO_PAGE && !identity_equals(&cache->entries[entry].identity, identity))
        entry = cache->entries[entry].next - 1;
    return entry;
}

void entries_add(struct kv_cache *cache, int32_t entry, const struct kv_identity *identity) {
    int32_t *bucket = bucket_of(cache, identity);
    cache->entries[entry] = (struct prefix_entry){*identity, *bucket, true};
    *bucket = entry + 1;
}

static bool evict_record(struct kv_cache *cache, int32_t entry, enum record_kind kind) {
    int32_t place = entries_place(cache, entry, kind);
    return place != NO_PAGE && tiers_evict(cache->tiers, kind, place);
}

void entries_remove(struct kv_cache *cache, int32_t entry) {
    struct prefix_entry *removed = &cache->entries[entry];
    if (!removed->used) return;
    int32_t *link = bucket_of(cache, &removed->identity);
    while (*link != entry + 1) link = &cache->entries[*link - 1].next;
    *link = removed->next;
    removed->used = false;
    evict_record(cache, entry, RECORD_STATE);
    states_forget(&cache->states, entry);
}

int32_t entries_place(const struct kv_cache *cache, int32_t entry, enum record_kind kind) {
    if (entry == NO_PAGE) return NO_PAGE;
    int32_t page = page_of_entry(cache, entry);
    return kind == RECORD_PAGE     ? page
           : kind == RECORD_WINDOW ? window_of(cache, page)
           : kind == RECORD_STATE  ? cache->states.of_entry[entry] - 1
                                   : cache->drafter_windows.of_page[page] - 1;
}

/* Drops the entries of a page that is taken for other tokens. A job that holds a cached page's window page holds that
 * page too, so here the window page is idle. */
static int32_t empty_page(struct kv_cache *cache, int32_t page) {
    int32_t window_page = window_of(cache, page);
    bool unread = evict_record(cache, page, RECORD_PAGE);
    evict_record(cache, page, RECORD_WINDOW);
    evict_record(cache, page, RECORD_DRAFTER_WINDOW);
    model_release_page(cache->model, page, unread);
    cache->drafter_ends[page] = 0;
    cache->branch_points.of_page[page] = (struct page_mark){0};
    drafter_windows_set_fate(&cache->drafter_windows, page, PAGE_FREE);
    entries_remove(cache, page);
    entries_remove(cache, tail_entry(cache, page));
    if (window_page == NO_PAGE) return page;
    cache->page_windows[page] = cache->window_owners[window_page] = 0;
    page_pool_refresh(&cache->window_pool, window_page, PAGE_FREE);
    return page;
}

void entries_forget_idle(struct kv_cache *cache) {
    struct page_pool *pool = &cache->pool;
    while (pool->idle_count) {
        int32_t page = (int32_t)(TAILQ_FIRST(&pool->idle) - pool->pages);
        page_pool_hold(pool, page);
        page_pool_release(pool, empty_page(cache, page), PAGE_FREE);
    }
}

static int32_t take_page(struct kv_cache *cache) {
    int32_t page = page_pool_take(&cache->pool);
    tiers_populate_ahead(cache->tiers, page);
    return empty_page(cache, page);
}

static int32_t take_window_page(struct kv_cache *cache) {
    int32_t place = page_pool_take(&cache->window_pool);
    tiers_evict(cache->tiers, RECORD_WINDOW, place);
    if (cache->window_owners[place]) cache->page_windows[cache->window_owners[place] - 1] = 0;
    cache->window_owners[place] = 0;
    return place;
}

int32_t entries_take(struct kv_cache *cache, enum record_kind kind) {
    if (kind == RECORD_PAGE) return take_page(cache);
    if (kind == RECORD_WINDOW) return take_window_page(cache);
    if (kind == RECORD_DRAFTER_WINDOW) return drafter_windows_take(&cache->drafter_windows);
    int32_t slot = states_take(&cache->states);
    tiers_evict(cache->tiers, RECORD_STATE, slot);
    return slot;
}

static void release_page(struct kv_cache *cache, int32_t page) {
    bool cached = cache->entries[page].used || cache->entries[tail_entry(cache, page)].used;
    page_pool_release(&cache->pool, page, cached ? PAGE_EVICT_LAST : PAGE_FREE);
    if (cache->pool.pages[page].references) return;
    if (!cached) evict_record(cache, page, RECORD_PAGE);
    model_release_page(cache->model, page, cached);
    if (!cached) drafter_windows_set_fate(&cache->drafter_windows, page, PAGE_FREE);
}

void entries_release_window(struct kv_cache *cache, int32_t window_page, enum page_fate fate) {
    if (window_page == NO_WINDOW_PAGE) return;
    page_pool_release(&cache->window_pool, window_page, cache->window_owners[window_page] ? fate : PAGE_FREE);
}

void entries_release(struct kv_cache *cache, enum record_kind kind, int32_t place) {
    if (kind == RECORD_PAGE) release_page(cache, place);
    if (kind == RECORD_WINDOW) entries_release_window(cache, place, PAGE_EVICT_LAST);
    if (kind == RECORD_DRAFTER_WINDOW) drafter_windows_release(&cache->drafter_windows, place);
    if (kind == RECORD_STATE) states_release_slot(&cache->states, place);
}

struct page_pool *entries_pool(struct kv_cache *cache, enum record_kind kind) {
    return kind == RECORD_PAGE     ? &cache->pool
           : kind == RECORD_WINDOW ? &cache->window_pool
           : kind == RECORD_STATE  ? &cache->states.pool
                                   : &cache->drafter_windows.pool;
}

void entries_keep(struct kv_cache *cache, int32_t entry, enum record_kind kind) {
    int32_t place = entries_place(cache, entry, kind);
    if (place == NO_PAGE) return;
    tiers_keep(cache->tiers,
               (struct kv_record){kind, place, cache->entries[entry].identity, .is_tail = entry >= cache->pool.count},
               &cache->drafter_ends[page_of_entry(cache, entry)]);
}

/* A tail's window page lacks the rows after it, so it cannot serve a page that has since become full. A drafter's rows
 * were rotated for their positions, which may differ in a page that was computed again. */
static void attach(struct kv_cache *cache, int32_t entry, const struct kv_record *record) {
    int32_t page = page_of_entry(cache, entry);
    if (record->kind == RECORD_STATE) states_link(&cache->states, record->place, entry);
    if (record->kind == RECORD_WINDOW && !(record->is_tail && cache->entries[page].used) &&
        !cache->window_owners[record->place])
        keep_window(cache, page, record->place);
    if (record->kind == RECORD_DRAFTER_WINDOW && record->drafter_end == cache->drafter_ends[page])
        drafter_windows_assign(&cache->drafter_windows, record->place, page);
}

void entries_install(struct kv_cache *cache, const struct kv_record *record) {
    int32_t entry = entries_find(cache, &record->identity);
    if (record->kind == RECORD_PAGE && entry == NO_PAGE) {
        entry = record->is_tail ? tail_entry(cache, record->place) : record->place;
        entries_add(cache, entry, &record->identity);
        cache->drafter_ends[record->place] = (int32_t)max64(cache->drafter_ends[record->place], record->drafter_end);
    }
    if (entry != NO_PAGE && entries_place(cache, entry, record->kind) == NO_PAGE) attach(cache, entry, record);
    entries_keep(cache, entry, record->kind);
}
