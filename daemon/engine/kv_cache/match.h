/* How far a job can resume from what is cached. */
#pragma once

#include "daemon/engine/kv_cache/entries.h"

struct prefix_match {
    int end;       /* the job can resume after so many pages */
    int held;      /* of the pages that it would gain, those that other jobs hold */
    int same;      /* the cached pages that have its tokens, whether or not it can resume after them */
    bool has_tail; /* which follows `end` */
};

/* Looks on from the job's cached pages: in the pool, and in `tiers` too unless that is NULL. */
struct prefix_match match_find(const struct kv_cache *cache, const struct job *job, struct tiers *tiers,
                               bool with_tail);

static inline int match_position(const struct job *job, struct prefix_match match) {
    return match.has_tail ? job->kv.split : match.end * PAGE_TOKENS;
}

/* The drafter's position after the rows that all its layers have in a page. */
static inline int32_t whole_drafter_end(const struct kv_cache *cache, int32_t page) {
    return drafter_windows_has(&cache->drafter_windows, page) ? cache->drafter_ends[page] : 0;
}

/* Whether the pool has all that the job needs of its tail, beside what lies before that. */
bool match_has_tail(const struct kv_cache *cache, const struct job *job);
