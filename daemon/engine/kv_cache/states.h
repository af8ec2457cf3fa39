/* Slots for the recurrent states of linear attention: which jobs hold them, and which prefix-cache entries have a state
 * checkpoint. */
#pragma once

#include "daemon/engine/kv_cache/branch_points.h"
#include "daemon/engine/kv_cache/page_pool.h"

/* The prefix cache has an entry for each full page, under the page's number, and after those one for each page's tail.
 */
static inline int prefix_entry_count(const struct capacity *capacity) {
    return 2 * capacity->pages;
}

struct state_checkpoint {
    int position;
    int32_t parent; /* the slot of the previous checkpoint in its conversation, or NO_STATE */
    uint64_t maker; /* the serial of the last job that left it as a tip */
    uint64_t used;  /* the newest serial when a job last had its tokens */
    bool tip;       /* it is at the end of a conversation that no request has continued */
};

struct states {
    struct page_pool pool; /* empty if the model has no state */
    int32_t *of_entry;     /* [prefix_entry_count]: one more than the slot with the state at its end; 0 for none */
    int32_t *owners;       /* [pool.count]: likewise, that entry */
    struct state_checkpoint *checkpoints; /* [pool.count], for those with an owner */
    const struct branch_points *branch_points;
    uint64_t serials; /* of jobs */
    int pages;        /* the capacity's */
    int chunk;        /* likewise */
    int spare;        /* slots that the batch being filled may spend on drafts and checkpoints */
    int kept;         /* checkpoints that its drafts may not evict */
};

/* False for lack of memory. Either way, call states_free. */
bool states_init(struct states *states, const struct capacity *capacity, const struct branch_points *branch_points);
void states_free(struct states *states);

static inline bool states_allow_resuming(const struct states *states, int32_t entry) {
    return !states->pool.count || states->of_entry[entry];
}

/* A slot that the caller then holds; a checkpoint may be evicted for it. One must be available. */
int32_t states_take(struct states *states);
/* A slot that the caller holds becomes the checkpoint of an entry that has none. */
void states_link(struct states *states, int32_t slot, int32_t entry);
void states_release_slot(struct states *states, int32_t slot);

/* The job resumes from the entry's checkpoint. */
void states_resume(struct states *states, struct job *job, int32_t entry);
/* The job's current state becomes the checkpoint of a new entry. */
void states_keep_current(struct states *states, const struct job *job, int32_t entry);
/* For an entry that has been removed. */
void states_forget(struct states *states, int32_t entry);

/* Before a batch is filled. */
void states_reserve(struct states *states, struct job_list *jobs);
int states_max_drafts(const struct states *states);
/* Gives the job's part of the batch its slots. With `caching`, its pages will enter the prefix cache. */
void states_plan(struct states *states, struct job *job, struct batch_sequence *sequence, bool caching);
/* Likewise for a long pass, which holds its slots through other passes. It leaves two for each of `others` jobs, and
 * returns how many jobs it has left two for. */
int states_plan_long(struct states *states, struct job *job, struct batch_sequence *sequence, bool caching, int others);

/* After a pass, once its pages are cached: keeps the job's current state and the checkpoints, and frees the other
 * saves. */
void states_commit(struct states *states, struct job *job);
void states_release(struct states *states, struct job *job);
