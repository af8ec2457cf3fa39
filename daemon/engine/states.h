/* The slots for the states of a model that cannot be rolled back: which jobs hold them, and which pages have one. */
#pragma once

#include "daemon/engine/job.h"
#include "daemon/engine/page_pool.h"

struct states {
    struct page_pool pool; /* empty if the model has no state */
    int32_t *of_page;      /* [pages]: one more than the slot with the state at a listed page's end; 0 for none */
    int32_t *owners;       /* [pool.count]: likewise, that page */
    int spare;             /* slots that the batch being filled can do without */
};

/* False for lack of memory. Either way, call states_free. */
bool states_init(struct states *states, const struct capacity *capacity);
void states_free(struct states *states);

static inline bool states_allow_resuming(const struct states *states, int32_t page) {
    return !states->pool.count || states->of_page[page];
}

/* The job goes on from the end of such a page. */
void states_resume(struct states *states, struct job *job, int32_t page);
/* For a page that is listed no longer. */
void states_forget(struct states *states, int32_t page);

/* Before a batch is filled. */
void states_reserve(struct states *states, struct job_list *jobs);
int states_most_drafts(const struct states *states);
/* Gives the job's part of the batch its slots. With `listing`, its pages will be listed. */
void states_plan(struct states *states, struct job *job, struct batch_sequence *sequence, bool listing);

/* After a pass, once its pages are listed: keeps the saves that have turned out to be of use. */
void states_settle(struct states *states, struct job *job);
void states_release(struct states *states, struct job *job);
