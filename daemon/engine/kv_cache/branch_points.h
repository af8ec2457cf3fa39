/* Where later requests are likely to branch from a cached conversation. A job can resume only where a recurrent state
 * or a whole sliding window has been kept, so those are kept at these places. */
#pragma once

#include "daemon/engine/job.h"

/* What a page's end is, from the least likely branch point to the most. */
enum branch_kind {
    BRANCH_NONE,
    BRANCH_STEP,   /* the end of a prompt that only continued its conversation, as in a tool loop */
    BRANCH_FORK,   /* a request has branched here, or it ends a user's turn before the last */
    BRANCH_TURN,   /* the end of the last user's turn, after which templates drop old reasoning */
    BRANCH_SHARED, /* the end of the system prompt and tools, or of a start that several requests have */
};

struct page_mark {
    enum branch_kind kind;
    bool seen;  /* by any job */
    bool inner; /* some prompt has gone on well past it */
};

struct branch_points {
    struct page_mark *of_page; /* [capacity.pages]; zeros for a page that is not in the prefix cache */
};

/* For a new job. Unless it says otherwise, its system prompt and tools end at the first of these tokens that is not in
 * the first page. */
void branch_points_find_system_end(struct job *job, const int32_t *eos_ids, int eos_count);
/* `end` is a page's. A job notes only its first few. */
void branch_points_add_shared(struct job *job, int end);

/* Whether the next request of the job's conversation may resume at this end of a page. */
bool branch_points_near_prompt_end(const struct job *job, int end);
/* What the job knows of a page's end. */
enum branch_kind branch_points_kind_at(const struct job *job, int end);
/* The first end of a page from `start` and before `stop` that is at least a fork, and not near the prompt's end; 0 if
 * there is none. */
int branch_points_first_within(const struct job *job, int start, int stop);

/* Marks the job's cached pages, as far as it has not yet. */
void branch_points_mark(struct branch_points *points, struct job *job);
