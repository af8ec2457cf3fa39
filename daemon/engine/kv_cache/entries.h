/* The prefix cache's entries, and taking and releasing the places that they refer to. For the files of kv_cache/. */
#pragma once

#include "daemon/engine/kv_cache/prefix_cache.h"
#include "daemon/engine/kv_cache/tiers/tiers.h"

enum { NO_PAGE = -1 };

struct prefix_entry {
    struct kv_identity identity;
    int32_t next; /* the next entry in its bucket, plus one; 0 for none */
    bool used;
};

/* Of the job's tokens up to the end of its page `index`, and of those up to its split. */
struct kv_identity entries_page_identity(const struct kv_cache *cache, const struct job *job, int index);
struct kv_identity entries_tail_identity(const struct kv_cache *cache, const struct job *job);

/* The entry with this identity, or NO_PAGE. */
int32_t entries_find(const struct kv_cache *cache, const struct kv_identity *identity);
void entries_add(struct kv_cache *cache, int32_t entry, const struct kv_identity *identity);
void entries_remove(struct kv_cache *cache, int32_t entry);

static inline int32_t entries_find_page(const struct kv_cache *cache, const struct job *job, int index) {
    struct kv_identity identity = entries_page_identity(cache, job, index);
    return entries_find(cache, &identity);
}

static inline int32_t tail_entry(const struct kv_cache *cache, int32_t page) {
    return cache->pool.count + page;
}

static inline int32_t page_of_entry(const struct kv_cache *cache, int32_t entry) {
    return entry % cache->pool.count;
}

static inline int32_t window_of(const struct kv_cache *cache, int32_t page) {
    return cache->page_windows[page] - 1;
}

static inline void keep_window(struct kv_cache *cache, int32_t page, int32_t window_page) {
    cache->page_windows[page] = window_page + 1;
    cache->window_owners[window_page] = page + 1;
}

/* The first page that a token at this position sees through a window of this size. */
static inline int first_page_in_window(int window, int position) {
    return (int)max64(position + 1 - window, 0) / PAGE_TOKENS;
}

static inline int window_start(const struct kv_cache *cache, int position) {
    return first_page_in_window(cache->window, position);
}

/* Where the pool has an entry's record of this kind; NO_PAGE if it has none, or there is no entry. */
int32_t entries_place(const struct kv_cache *cache, int32_t entry, enum record_kind kind);

/* A place that the caller then holds, and that no entry refers to. One must be available. */
int32_t entries_take(struct kv_cache *cache, enum record_kind kind);
/* A place stays cached if an entry refers to it. */
void entries_release(struct kv_cache *cache, enum record_kind kind, int32_t place);
void entries_release_window(struct kv_cache *cache, int32_t window_page, enum page_fate fate);

/* Frees every page that no job holds, with its window pages and states. */
void entries_forget_idle(struct kv_cache *cache);

struct page_pool *entries_pool(struct kv_cache *cache, enum record_kind kind);

/* Tells the tiers to keep an entry's record of this kind, if the pool has it. */
void entries_keep(struct kv_cache *cache, int32_t entry, enum record_kind kind);

/* Enters a record whose place the caller holds, unless the cache has it already or lacks its page. */
void entries_install(struct kv_cache *cache, const struct kv_record *record);
