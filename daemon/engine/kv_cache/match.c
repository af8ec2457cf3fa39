/* A job can resume after a prefix only where all its pages are cached, and the pages of its sliding window, and a state
 * checkpoint if the model is recurrent. */
#include "daemon/engine/kv_cache/match.h"

/* One page or tail of a job. */
struct lookup {
    const struct kv_cache *cache;
    struct tiers *tiers;
    struct kv_identity identity;
    int32_t entry;
};

static struct lookup look_up(const struct kv_cache *cache, struct tiers *tiers, struct kv_identity identity) {
    return (struct lookup){cache, tiers, identity, entries_find(cache, &identity)};
}

/* True for a kind that the model lacks. */
static bool has(const struct lookup *lookup, enum record_kind kind) {
    const struct kv_cache *cache = lookup->cache;
    if ((kind == RECORD_WINDOW && !cache->window) || (kind == RECORD_STATE && !cache->states.pool.count)) return true;
    return entries_place(cache, lookup->entry, kind) != NO_PAGE ||
           (lookup->tiers && mover_has(lookup->tiers->mover, kind, &lookup->identity));
}

/* Only a job for MTP logits needs the drafter's rows up to `end`, and it looks in the pool alone. */
static bool has_page(const struct lookup *lookup, const struct job *job, int end) {
    if (job->kind != JOB_MTP_LOGITS) return has(lookup, RECORD_PAGE);
    if (lookup->entry == NO_PAGE) return false;
    return whole_drafter_end(lookup->cache, page_of_entry(lookup->cache, lookup->entry)) >= end;
}

static bool has_tail(const struct kv_cache *cache, const struct job *job, struct tiers *tiers) {
    struct lookup tail = look_up(cache, tiers, entries_tail_identity(cache, job));
    return has_page(&tail, job, job->kv.split) && has(&tail, RECORD_WINDOW) && has(&tail, RECORD_STATE);
}

bool match_has_tail(const struct kv_cache *cache, const struct job *job) {
    return has_tail(cache, job, NULL);
}

static bool lacks_tail(const struct kv_cache *cache, const struct job *job) {
    return cache->prefix_caching && job->kv.split % PAGE_TOKENS && job->computed < job->kv.split &&
           job->next_output == job->kv.split;
}

struct prefix_match match_find(const struct kv_cache *cache, const struct job *job, struct tiers *tiers,
                               bool with_tail) {
    struct prefix_match best = {job->kv.cached_pages, 0, job->kv.cached_pages, false};
    int held = 0;
    bool has_window = true;
    for (int index = job->kv.cached_pages, unbroken_from = 0;
         cache->prefix_caching && index < job->next_output / PAGE_TOKENS; index++) {
        struct lookup page = look_up(cache, tiers, entries_page_identity(cache, job, index));
        if (!has_page(&page, job, (index + 1) * PAGE_TOKENS)) return best;
        held += page.entry != NO_PAGE && cache->pool.pages[page.entry].references > 0;
        if (!has(&page, RECORD_WINDOW)) unbroken_from = index + 1;
        best.same = index + 1;
        has_window = !cache->window || unbroken_from <= window_start(cache, (index + 1) * PAGE_TOKENS);
        if (has_window && has(&page, RECORD_STATE)) best.end = index + 1, best.held = held;
    }
    best.has_tail = with_tail && has_window && lacks_tail(cache, job) && has_tail(cache, job, tiers);
    if (best.has_tail) best.end = best.same, best.held = held;
    return best;
}
