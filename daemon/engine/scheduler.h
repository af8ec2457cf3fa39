/* The scheduler: which jobs hold pages of the KV cache, and which of their tokens go into the next pass. */
#pragma once

#include "daemon/engine/kv_cache/prefix_cache.h"
#include "daemon/engine/long_pass.h"
#include "daemon/engine/time_share.h"

/* A job that has been paused for this long is preempted if another needs its pages. */
#define STALL_SECONDS 1.0

struct scheduler {
    struct capacity capacity;
    int max_logit_rows;   /* that one pass may hand to clients, which bounds the replies in memory */
    struct job_list jobs; /* in order of arrival */
    int running;
    bool blocked; /* a job waits for KV pages or for a sequence slot */
    uint64_t preemptions;
    struct kv_cache cache;
    struct scheduled_long_pass long_pass;
    uint64_t long_turns; /* places given out in the line for long passes */
    struct time_share time_share;

    /* The next pass. */
    int batch_count;
    struct batch_sequence *batch; /* [capacity.sequences] */
    struct job **batch_jobs;      /* likewise; NULL for one that has ended since */
    struct job **chosen;          /* likewise, as scratch */
};

/* False for lack of memory. Either way, call scheduler_free. */
bool scheduler_init(struct scheduler *scheduler, struct model *model, const struct capacity *capacity,
                    int max_logit_rows, bool prefix_caching);
void scheduler_free(struct scheduler *scheduler);

/* Puts a new job at the end of the list. */
void scheduler_add(struct scheduler *scheduler, struct job *job);
/* Takes a job off the list and out of the batch, and releases its pages. */
void scheduler_remove(struct scheduler *scheduler, struct job *job);

/* Gives running jobs the pages that they have grown into, and admits waiting ones. */
void scheduler_assign_pages(struct scheduler *scheduler, double now);

/* batch.c. Fills the batch, which is empty if every running job is paused, waits for the long pass or is in it. */
void scheduler_fill_batch(struct scheduler *scheduler, double now);
/* Whether any reply is under way, even if it awaits a mask. */
bool scheduler_has_replies(const struct scheduler *scheduler);
/* Whether one can go on now, and is owed time. */
bool scheduler_owes_replies(const struct scheduler *scheduler);
/* The job's next tokens, without their states. */
struct batch_sequence batch_sequence_of(const struct job *job, int count);
