/* A restoring job holds the pages of its whole prompt, the window pages and the state that it will resume from, and
 * nothing else. So it takes no more than a running one. Records that the pool lacks are loaded into those places. One
 * that fails to load only makes the match shorter. */
#include "daemon/engine/kv_cache/restore.h"

#include <stdlib.h>

struct restore {
    struct move_group group;
    struct prefix_match match;
    int count, drafter_count;
    /* The pages come first, in the order of the job's. One that is not `claimed` was in the pool. The drafter's window
     * pages follow those `count`. */
    struct record_load loads[];
};

static struct restore *restore_create(int max_loads) {
    return calloc(1, sizeof(struct restore) + max_loads * sizeof(struct record_load));
}

/* Page `match.end` is the tail. */
static struct kv_record record_of(const struct kv_cache *cache, const struct job *job, const struct restore *restore,
                                  enum record_kind kind, int index) {
    bool is_tail = index == restore->match.end;
    struct kv_identity identity =
        is_tail ? entries_tail_identity(cache, job) : entries_page_identity(cache, job, index);
    return (struct kv_record){kind, entries_place(cache, entries_find(cache, &identity), kind), identity, 0, is_tail};
}

/* Each is held in the pool or in RAM before any place is taken, since that evicts from both. */
static void hold_records(struct kv_cache *cache, const struct job *job, struct restore *restore, enum record_kind kind,
                         int first) {
    for (int index = first; index < restore->match.end + restore->match.has_tail; index++) {
        struct record_load *load = &restore->loads[restore->count++];
        load->record = record_of(cache, job, restore, kind, index);
        if (load->record.place == NO_PAGE)
            mover_claim(cache->tiers->mover, load);
        else
            page_pool_hold(entries_pool(cache, kind), load->record.place);
    }
}

/* The drafter's passes count on having all its window pages, so none can be held for a load meanwhile. Those that the
 * pool lacks wait in memory until the end. */
static void fetch_drafter_windows(struct kv_cache *cache, const struct job *job, struct restore *restore, int count) {
    int end = restore->match.end + restore->match.has_tail;
    for (int index = end - 1; index >= end - count; index--) {
        struct kv_record record = record_of(cache, job, restore, RECORD_DRAFTER_WINDOW, index);
        struct record_load *load = &restore->loads[restore->count + restore->drafter_count++];
        load->record = record;
        if (record.place != NO_PAGE) page_pool_refresh(&cache->drafter_windows.pool, record.place, PAGE_EVICT_LAST);
        if (!mover_has(cache->tiers->mover, record.kind, &record.identity)) continue;
        mover_claim(cache->tiers->mover, load);
        if (record.place == NO_PAGE) mover_fetch(cache->tiers->mover, load, &restore->group);
    }
}

static void start_load(struct kv_cache *cache, struct record_load *load, struct move_group *group) {
    load->record.place = entries_take(cache, load->record.kind);
    if (load->record.kind == RECORD_PAGE) model_expect_page(cache->model, load->record.place);
    mover_load(cache->tiers->mover, load, group);
}

/* A tail in the pool is held beside the job's own page for those tokens, which admission has not counted on. */
static bool has_room_for_tail(const struct kv_cache *cache, const struct job *job, struct prefix_match match) {
    struct kv_identity identity = entries_tail_identity(cache, job);
    return entries_find(cache, &identity) == NO_PAGE ||
           page_pool_available(&cache->pool) > ceil_div(job_goal(job), PAGE_TOKENS) - match.held;
}

static bool is_in_block_table(const struct record_load *load) {
    return load->record.kind == RECORD_PAGE && (load->claimed || !load->record.is_tail);
}

bool restore_begin(struct kv_cache *cache, struct job *job) {
    if (!cache->tiers || !kv_cache_is_shared(cache, job)) return false;
    struct prefix_match match = match_find(cache, job, cache->tiers, true);
    if (match.has_tail && !has_room_for_tail(cache, job, match)) match = match_find(cache, job, cache->tiers, false);
    int position = match_position(job, match), pages = match.end + match.has_tail;
    if (match.same > match.end) job->states.branch_point = match.same * PAGE_TOKENS;
    if (position <= match_position(job, match_find(cache, job, NULL, true))) return false;
    int first_window = cache->window ? window_start(cache, match.end * PAGE_TOKENS) : pages;
    int drafter_windows = (int)min64(pages - first_page_in_window(cache->drafter_window, match.end * PAGE_TOKENS),
                                     cache->drafter_windows.pool.count);
    struct restore *restore = job->kv.restore = restore_create(2 * pages - first_window + 1 + drafter_windows);
    if (!restore) return false;
    restore->match = match;
    hold_records(cache, job, restore, RECORD_PAGE, 0);
    hold_records(cache, job, restore, RECORD_WINDOW, first_window);
    if (cache->states.pool.count) hold_records(cache, job, restore, RECORD_STATE, pages - 1);
    fetch_drafter_windows(cache, job, restore, drafter_windows);
    cache->tiers->evictions = &restore->group;
    for (struct record_load *load = restore->loads; load < restore->loads + restore->count; load++) {
        if (load->claimed) start_load(cache, load, &restore->group);
        if (is_in_block_table(load)) job->kv.pages[job->kv.page_count++] = load->record.place;
    }
    kv_cache_extend(cache, job, job_goal(job));
    cache->tiers->evictions = NULL;
    return true;
}

void restore_take_pages(struct kv_cache *cache, struct job *job) {
    struct restore *restore = job->kv.restore = cache->tiers ? restore_create(0) : NULL;
    if (restore) cache->tiers->evictions = &restore->group;
    kv_cache_extend(cache, job, job_goal(job));
    if (!restore) return;
    cache->tiers->evictions = NULL;
    if (restore_is_done(cache, job)) restore_end(cache, job);
}

bool restore_is_done(const struct kv_cache *cache, const struct job *job) {
    return mover_is_done(cache->tiers->mover, &job->kv.restore->group);
}

/* They are few and small, and the engine waits for their copies. */
static void load_drafter_windows(struct kv_cache *cache, struct record_load *loads, int count) {
    struct move_group group = {.urgent = true};
    for (struct record_load *load = loads; load < loads + count; load++) {
        int32_t place = entries_place(cache, entries_find(cache, &load->record.identity), RECORD_DRAFTER_WINDOW);
        if (place != NO_PAGE) page_pool_refresh(&cache->drafter_windows.pool, place, PAGE_EVICT_LAST);
        load->record.place = place;
    }
    for (struct record_load *load = loads; load < loads + count; load++)
        if (load->record.place == NO_PAGE && record_load_is_in_memory(load))
            start_load(cache, load, &group);
        else
            load->record.place = NO_PAGE;
    mover_await(cache->tiers->mover, &group);
    for (const struct record_load *load = loads; load < loads + count; load++) {
        if (load->succeeded) entries_install(cache, &load->record);
        if (load->record.place != NO_PAGE) entries_release(cache, RECORD_DRAFTER_WINDOW, load->record.place);
    }
}

void restore_end(struct kv_cache *cache, struct job *job) {
    struct restore *restore = job->kv.restore;
    bool done = restore_is_done(cache, job);
    if (!done) mover_cancel(cache->tiers->mover, &restore->group);
    for (int i = 0; i < restore->count; i++)
        if (restore->loads[i].succeeded) entries_install(cache, &restore->loads[i].record);
    if (done) load_drafter_windows(cache, restore->loads + restore->count, restore->drafter_count);
    for (int i = 0; i < restore->count + restore->drafter_count; i++)
        mover_unclaim(cache->tiers->mover, &restore->loads[i]);
    for (const struct record_load *load = restore->loads + restore->count; load-- > restore->loads;)
        if (!is_in_block_table(load)) entries_release(cache, load->record.kind, load->record.place);
    while (restore->count && job->kv.page_count)
        entries_release(cache, RECORD_PAGE, job->kv.pages[--job->kv.page_count]);
    free(restore);
    job->kv.restore = NULL;
}

/* Every place is held meanwhile. Those with a record are released in the order of their last use. */
static void adopt_records(struct kv_cache *cache, enum record_kind kind, const struct kv_record *records,
                          size_t count) {
    struct page_pool *pool = entries_pool(cache, kind);
    while (pool->free_count) page_pool_take(pool);
    for (int tails = 0; tails < 2; tails++)
        for (const struct kv_record *record = records; record < records + count; record++) {
            if (record->kind != kind || record->is_tail != tails) continue;
            page_pool_hold(pool, record->place);
            entries_install(cache, record);
        }
    for (int32_t place = pool->count - 1; place >= 0; place--) entries_release(cache, kind, place);
    for (const struct kv_record *record = records; record < records + count; record++) {
        if (record->kind != kind) continue;
        entries_keep(cache, entries_find(cache, &record->identity), kind);
        entries_release(cache, kind, record->place);
    }
}

bool restore_adopt_pool(struct kv_cache *cache) {
    size_t count;
    struct kv_record *records = tiers_take_catalogue(cache->tiers, &count);
    for (enum record_kind kind = 0; records && count && kind < RECORD_KINDS; kind++)
        adopt_records(cache, kind, records, count);
    tiers_write_notes(cache->tiers);
    bool ok = records;
    free(records);
    return ok;
}
