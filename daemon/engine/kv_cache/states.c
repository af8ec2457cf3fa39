/* A state only moves forwards, so a pass saves it wherever the job may have to go on: after each draft, and at the ends
 * of some pages. Those are snapshots, which stay with the listed page until their slot is needed.
 *
 * Between passes a job holds one slot, and there are two for each sequence. So a pass never waits for one. */
#include "daemon/engine/kv_cache/states.h"

#include <stdlib.h>

enum {
    TEMPLATE_TAIL = 16,   /* a next turn may rewrite so many of a prompt's last tokens, such as an opened thought */
    KEPT_FROM_DRAFTS = 4, /* the newest snapshots: enough for one conversation */
};

bool states_init(struct states *states, const struct capacity *capacity) {
    *states = (struct states){.of_entry = calloc(cache_entry_count(capacity), sizeof *states->of_entry),
                              .owners = calloc(capacity->states + 1, sizeof *states->owners)};
    return page_pool_init(&states->pool, capacity->states) && states->of_entry && states->owners;
}

void states_free(struct states *states) {
    page_pool_free(&states->pool);
    free(states->of_entry);
    free(states->owners);
}

static void let_go(struct states *states, int32_t slot) {
    if (slot != NO_STATE) page_pool_release(&states->pool, slot, states->owners[slot] ? PAGE_VALUED : PAGE_WORTHLESS);
}

static void unlink_slot(struct states *states, int32_t slot) {
    if (states->owners[slot]) states->of_entry[states->owners[slot] - 1] = 0;
    states->owners[slot] = 0;
}

static int32_t take(struct states *states) {
    int32_t slot = page_pool_take(&states->pool);
    unlink_slot(states, slot);
    return slot;
}

void states_resume(struct states *states, struct job *job, int32_t entry) {
    if (!states->pool.count) return;
    let_go(states, job->state);
    page_pool_hold(&states->pool, job->state = states->of_entry[entry] - 1);
}

static void link_slot(struct states *states, int32_t slot, int32_t entry) {
    states->of_entry[entry] = slot + 1;
    states->owners[slot] = entry + 1;
}

void states_keep_current(struct states *states, const struct job *job, int32_t entry) {
    if (states->pool.count) link_slot(states, job->state, entry);
}

void states_forget(struct states *states, int32_t entry) {
    int32_t slot = states->of_entry[entry] - 1;
    if (slot == NO_STATE) return;
    unlink_slot(states, slot);
    page_pool_refresh(&states->pool, slot, PAGE_WORTHLESS);
}

/* A job whose mask comes too late does its token again. Jobs may still share the snapshot of a tail that has gone. */
static bool may_overwrite(const struct states *states, const struct job *job) {
    return job->state != NO_STATE && !states->owners[job->state] && states->pool.pages[job->state].holders == 1 &&
           !job->awaits_mask;
}

void states_reserve(struct states *states, struct job_list *jobs) {
    struct job *job;
    states->spare = page_pool_available(&states->pool);
    TAILQ_FOREACH(job, jobs, link) states->spare -= job->running && !may_overwrite(states, job);
}

int states_most_drafts(const struct states *states) {
    return states->pool.count ? (int)max64(states->spare - min64(states->pool.idle_count, KEPT_FROM_DRAFTS), 0)
                              : MAX_DRAFTS;
}

/* Whether a later request is likely to go on from this end of a page, however far the job gets. */
static bool is_checkpoint(const struct job *job, int end) {
    return end == job->branch_point ||
           (end <= job->prompt_count && end > job->prompt_count - TEMPLATE_TAIL - PAGE_TOKENS);
}

void states_plan(struct states *states, struct job *job, struct batch_sequence *sequence, bool listing) {
    if (!states->pool.count) return;
    int last = sequence->position + sequence->count;
    for (int end = sequence->position + 1; end < last; end++) {
        bool snapshot = listing && end % PAGE_TOKENS == 0 && (is_checkpoint(job, end) || end + PAGE_TOKENS > last);
        if (end < job->count && (!snapshot || states->spare <= 0)) continue;
        states->spare--;
        job->saves[job->save_count++] = (struct state_save){end, take(states)};
    }
    sequence->state = job->state;
    bool in_place = may_overwrite(states, job);
    job->saves[job->save_count++] = (struct state_save){last, in_place ? job->state : take(states)};
    if (in_place) job->state = NO_STATE;
    sequence->saves = job->saves;
    sequence->save_count = job->save_count;
}

/* A job's snapshot that is no landmark gives way to its next. */
static void keep_snapshot(struct states *states, struct job *job, struct state_save save) {
    int32_t page = job->pages[save.end / PAGE_TOKENS - 1];
    if (states->of_entry[page]) return;
    link_slot(states, save.slot, page);
    int32_t earlier = job->passing ? states->of_entry[job->pages[job->passing / PAGE_TOKENS - 1]] - 1 : NO_STATE;
    if (earlier != NO_STATE) page_pool_refresh(&states->pool, earlier, PAGE_SPARE);
    job->passing = is_checkpoint(job, save.end) ? 0 : save.end;
}

void states_settle(struct states *states, struct job *job) {
    if (job->save_count && job->saves[0].end <= job->computed) {
        let_go(states, job->state);
        job->state = NO_STATE;
    }
    for (const struct state_save *save = job->saves; save < job->saves + job->save_count; save++) {
        if (save->end % PAGE_TOKENS == 0 && save->end <= job->listed * PAGE_TOKENS) keep_snapshot(states, job, *save);
        if (save->end == job->computed)
            job->state = save->slot;
        else
            let_go(states, save->slot);
    }
    job->save_count = 0;
}

void states_release(struct states *states, struct job *job) {
    let_go(states, job->state);
    job->state = NO_STATE;
    job->passing = job->branch_point = 0;
}
