/* The slots for the states of a model that cannot be rolled back: which jobs hold them, and which pages have one. */
#pragma once

#include "daemon/engine/job.h"
#include "daemon/engine/kv_cache/page_pool.h"

/* The prefix cache has an entry for each full page, under the page's number, and after those one for each page's tail.
 */
static inline int cache_entry_count(const struct capacity *capacity) {
    return 2 * capacity->pages;
}

struct states {
    struct page_pool pool; /* empty if the model has no state */
    int32_t *of_entry;     /* [cache_entry_count]: one more than the slot with the state at its end; 0 for none */
    int32_t *owners;       /* [pool.count]: likewise, that entry */
    int spare;             /* slots that the batch being filled can do without */
};

/* False for lack of memory. Either way, call states_free. */
bool states_init(struct states *states, const struct capacity *capacity);
void states_free(struct states *states);

static inline bool states_allow_resuming(const struct states *states, int32_t entry) {
    return !states->pool.count || states->of_entry[entry];
}

/* The job goes on from the end of such an entry. */
void states_resume(struct states *states, struct job *job, int32_t entry);
/* The job's present state becomes the snapshot of a new entry. */
void states_keep_current(struct states *states, const struct job *job, int32_t entry);
/* For an entry that has been removed. */
void states_forget(struct states *states, int32_t entry);

/* Before a batch is filled. */
void states_reserve(struct states *states, struct job_list *jobs);
int states_most_drafts(const struct states *states);
/* Gives the job's part of the batch its slots. With `listing`, its pages will be listed. */
void states_plan(struct states *states, struct job *job, struct batch_sequence *sequence, bool listing);

/* After a pass, once its pages are listed: keeps the saves that have turned out to be of use. */
void states_settle(struct states *states, struct job *job);
void states_release(struct states *states, struct job *job);
