/* Drafts in structured output. The grammar is the owner's, so after each pass the engine tells it what it would draft.
 * The owner answers with drafts that the grammar allows or forces, and with a mask for each position. */
#include <math.h>

#include "daemon/engine/state.h"
#include "proto/support/clock.h"

/* A pass that other jobs are ready for waits this share of its own time for drafts. */
#define PATIENCE 0.1
/* But not for an owner that has had none so many times in a row. */
enum { MAX_UNDRAFTED = 16 };

/* A draft must gain a little more than its row costs. The surest are always tried, so that the cost stays measured. */
#define MARGIN 1.1
#define MAX_MIN_CHANCE 0.9

void guide_ask(struct engine *engine, struct job *job, int max_drafts) {
    if (!job->guide.due) return;
    double cost = draft_cost_of_token(&engine->draft_cost, engine->scheduler.batch_count);
    struct guide_question question = {&job->speculation.proposal, max_drafts,
                                      engine->setup.draft_tokens ? 0 : (float)fmin(MARGIN * cost, MAX_MIN_CHANCE)};
    job->guide.due = false;
    job->guide.pending = true;
    job->guide.max_drafts = max_drafts;
    job->scheduling.mask_asked = clock_seconds();
    job->awaits_mask = true;
    engine_deliver(engine, job, &(struct report){.question = &question});
}

/* Until when an answer is worth waiting for; 0 if none is. Replies that are owed time wait for any mask, for up to a
 * pass, or they would get only one token for each turn of a prompt. */
static double deadline_of(const struct engine *engine) {
    double patience = PATIENCE * engine->draft_cost.plain_seconds, deadline = 0;
    const struct time_share *share = &engine->scheduler.time_share;
    const struct job *job;
    TAILQ_FOREACH(job, &engine->scheduler.jobs, link) {
        const struct job_guide *guide = &job->guide;
        if (guide->pending && job->awaits_mask && guide->max_drafts && guide->delay < patience &&
            guide->undrafted < MAX_UNDRAFTED)
            deadline = fmax(deadline, job->scheduling.mask_asked + patience);
        if (job->awaits_mask && share->owed > 0)
            deadline = fmax(deadline, job->scheduling.mask_asked + fmin(share->owed, share->reply_pass));
    }
    return deadline;
}

void guide_await(struct engine *engine) {
    struct time_share *share = &engine->scheduler.time_share;
    double began = clock_seconds();
    pthread_mutex_lock(&engine->lock);
    for (double deadline; (deadline = deadline_of(engine)) > clock_seconds() && !engine->stopped;) {
        struct timespec until = {(time_t)deadline, (long)((deadline - floor(deadline)) * 1e9)};
        if (pthread_cond_clockwait(&engine->wake, &engine->lock, CLOCK_MONOTONIC, &until)) break;
    }
    pthread_mutex_unlock(&engine->lock);
    double waited = clock_seconds() - began;
    if (share->owed > 0) time_share_count(share, waited, waited);
}

static void note_answer(struct job *job) {
    struct job_guide *guide = &job->guide;
    guide->pending = false;
    guide->delay = guide->answered - job->scheduling.mask_asked;
    guide->undrafted = guide->count ? 0 : guide->undrafted + 1;
}

void guide_take_drafts(struct engine *engine) {
    struct job *job;
    TAILQ_FOREACH(job, &engine->scheduler.jobs, link) {
        if (!job->guide.pending || job->awaits_mask) continue;
        note_answer(job);
        bool replies = job->running && job->computed + 1 == job->count;
        speculation_set_drafts(engine, job, job->guide.drafts, replies ? job->guide.count : 0);
    }
}

/* An answer that came during the pass holds as far as it agrees with the engine's own drafts. */
int guide_masked_drafts(struct job *job, int drafts) {
    if (job->guide.pending) note_answer(job);
    int count = 0;
    while (count < min64(drafts, job->guide.count) && job->guide.drafts[count] == job->speculation.drafts[count])
        count++;
    return count;
}
