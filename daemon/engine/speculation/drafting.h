/* The drafter's passes after one of the model: the upkeep of its KV cache, and drafts. */
#pragma once

#include "daemon/engine/job.h"
#include "daemon/model/drafter.h"

struct engine;

/* One sequence of the model's pass. It holds copies, as its job may end before the drafter's turn. */
struct drafted_sequence {
    struct batch_sequence main; /* with `saves` in the array below */
    struct state_save saves[MAX_STATE_SAVES + 1];
    int32_t *tokens; /* [main.count + 1]: the last follows the rows */
    int source;      /* its first row in that pass */
    int kept;        /* of its rows, those that are no rejected drafts */
    int known_until; /* as in model_drafts */

    /* The drafter's block table leaves out the pages that it has skipped, so its positions are `shift` lower. */
    int32_t *pages, *window_pages;
    int shift, page_count;
    int first; /* the model's position from which on the drafter can add rows; past the context for none */

    int wanted; /* drafts */
    int output; /* its last among those of the drafter's last pass, or -1 */
};

struct drafting {
    struct drafter drafter;
    bool active; /* for the batch */
    /* [capacity.sequences] */
    struct drafted_sequence *of_batch;
    struct batch_sequence *sequences; /* of a pass of the drafter */
    int *members;                     /* the index in the batch of each of those */

    int32_t *tokens, *pages; /* which `of_batch` point into */
    float *logits;           /* [vocabulary], if the drafter has fewer */
    int32_t previous;        /* the likeliest token of the last row that was reported */
};

/* drafting_batch.c. False for lack of memory. Either way, call drafting_free. */
bool drafting_init(struct engine *engine);
void drafting_free(struct drafting *drafting);
/* Before the model's pass. */
void drafting_prepare(struct engine *engine);
/* Brings a sequence's block table up to these positions of the model. False if there are no pages for them. */
bool drafting_reserve(struct engine *engine, int index, int positions);
/* Notes that the drafter has the sequence's rows before this position of the model. */
void drafting_mark_rows(struct engine *engine, const struct drafted_sequence *own, int from, int end);

/* drafting.c. Leaves up to `wanted` drafts in each job's speculation.model. */
bool drafting_run(struct engine *engine, struct error *error);
/* A row [vocabulary] for a job that wants the drafter's logits. NULL on failure. */
const float *drafting_reported_logits(struct engine *engine, const struct job *job, int output, struct error *error);
