/* A recurrent state cannot be rolled back, so a pass saves it wherever the job may have to resume: after each draft
 * token, and at the ends of some pages. The latter are state checkpoints, which stay with the page's prefix-cache entry
 * until their slot is needed.
 *
 * Between passes a job holds one slot, and there are two for each sequence. So a pass never waits for one. */
#include "daemon/engine/kv_cache/states.h"

#include <limits.h>
#include <stdlib.h>

enum {
    TEMPLATE_TAIL = 16,   /* a next turn may rewrite so many of a prompt's last tokens, such as a <think> tag */
    MAX_PASS_SAVES = 5,   /* of a prompt: its branch point, two near its end, its last page and its last token */
    KEPT_FROM_DRAFTS = 4, /* the newest checkpoints, which drafts may not evict: enough for one conversation */
};

bool states_init(struct states *states, const struct capacity *capacity) {
    *states = (struct states){.chunk = capacity->chunk,
                              .of_entry = calloc(prefix_entry_count(capacity), sizeof *states->of_entry),
                              .owners = calloc(capacity->states + 1, sizeof *states->owners)};
    return page_pool_init(&states->pool, capacity->states) && states->of_entry && states->owners;
}

void states_free(struct states *states) {
    page_pool_free(&states->pool);
    free(states->of_entry);
    free(states->owners);
}

static void release_slot(struct states *states, int32_t slot) {
    if (slot != NO_STATE) page_pool_release(&states->pool, slot, states->owners[slot] ? PAGE_EVICT_LAST : PAGE_FREE);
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
    release_slot(states, job->states.slot);
    page_pool_hold(&states->pool, job->states.slot = states->of_entry[entry] - 1);
}

static void link_slot(struct states *states, int32_t slot, int32_t entry) {
    states->of_entry[entry] = slot + 1;
    states->owners[slot] = entry + 1;
}

void states_keep_current(struct states *states, const struct job *job, int32_t entry) {
    if (states->pool.count) link_slot(states, job->states.slot, entry);
}

void states_forget(struct states *states, int32_t entry) {
    int32_t slot = states->of_entry[entry] - 1;
    if (slot == NO_STATE) return;
    unlink_slot(states, slot);
    page_pool_refresh(&states->pool, slot, PAGE_FREE);
}

/* Whether a pass may update the job's state in place. A job whose mask comes too late computes its token again, and
 * jobs may still share the checkpoint of a tail that has been evicted. */
static bool may_overwrite(const struct states *states, const struct job *job) {
    return job->states.slot != NO_STATE && !states->owners[job->states.slot] &&
           states->pool.pages[job->states.slot].references == 1 && !job->awaits_mask;
}

void states_reserve(struct states *states, struct job_list *jobs) {
    struct job *job;
    states->spare = page_pool_available(&states->pool);
    TAILQ_FOREACH(job, jobs, link) states->spare -= job->running && !may_overwrite(states, job);
}

int states_max_drafts(const struct states *states) {
    return states->pool.count ? (int)max64(states->spare - min64(states->pool.idle_count, KEPT_FROM_DRAFTS), 0)
                              : MAX_DRAFTS;
}

/* Whether a later request is likely to branch at this page boundary: where this job did, or near its prompt's end. */
static bool is_likely_branch(const struct job *job, int end) {
    return end == job->states.branch_point ||
           (end <= job->prompt_count && end > job->prompt_count - TEMPLATE_TAIL - PAGE_TOKENS);
}

/* Also makes a checkpoint after every `spacing` of the new tokens, which is a multiple of a page's. */
static void plan_saves(struct states *states, struct job *job, struct batch_sequence *sequence, bool caching,
                       int spacing) {
    int last = sequence->position + sequence->count;
    for (int end = sequence->position + 1; end < last; end++) {
        bool spaced = (end - sequence->position / PAGE_TOKENS * PAGE_TOKENS) % spacing == 0;
        bool checkpoint =
            caching && end % PAGE_TOKENS == 0 && (is_likely_branch(job, end) || end + PAGE_TOKENS > last || spaced);
        if (end < job->count && (!checkpoint || states->spare <= 0)) continue;
        states->spare--;
        job->states.saves[job->states.save_count++] = (struct state_save){end, take(states)};
    }
    sequence->state = job->states.slot;
    bool in_place = may_overwrite(states, job);
    job->states.saves[job->states.save_count++] = (struct state_save){last, in_place ? job->states.slot : take(states)};
    if (in_place) job->states.slot = NO_STATE;
    sequence->saves = job->states.saves;
    sequence->save_count = job->states.save_count;
}

void states_plan(struct states *states, struct job *job, struct batch_sequence *sequence, bool caching) {
    if (states->pool.count) plan_saves(states, job, sequence, caching, INT_MAX);
}

/* A pass for each chunk would leave a checkpoint after each, where a request that shares only the start can resume. A
 * long pass makes those too, in slots that are free. */
int states_plan_long(struct states *states, struct job *job, struct batch_sequence *sequence, bool caching,
                     int others) {
    if (!states->pool.count) return INT_MAX;
    int own = 1 + (job->states.slot != NO_STATE && !may_overwrite(states, job));
    int withheld = (int)max64(states->spare - (states->pool.count - 2 * others - own), 0);
    states->spare -= withheld;
    int64_t more = min64(min64(states->pool.free_count, states->spare / 2), MAX_STATE_SAVES) - MAX_PASS_SAVES;
    int64_t spacing = ceil_div(sequence->count + sequence->position % PAGE_TOKENS, max64(more, 0) + 1);
    plan_saves(states, job, sequence, caching, (int)round_up(max64(spacing, states->chunk), PAGE_TOKENS));
    states->spare += withheld;
    return (states->pool.count - job->states.save_count - (job->states.slot != NO_STATE)) / 2;
}

/* A checkpoint that is at no likely branch point is the first to be evicted once the job has a later one. */
static void keep_checkpoint(struct states *states, struct job *job, struct state_save save) {
    int32_t page = job->kv.pages[save.end / PAGE_TOKENS - 1];
    if (states->of_entry[page]) return;
    link_slot(states, save.slot, page);
    int32_t earlier = job->states.last_checkpoint
                          ? states->of_entry[job->kv.pages[job->states.last_checkpoint / PAGE_TOKENS - 1]] - 1
                          : NO_STATE;
    if (earlier != NO_STATE) page_pool_refresh(&states->pool, earlier, PAGE_EVICT_FIRST);
    job->states.last_checkpoint = is_likely_branch(job, save.end) ? 0 : save.end;
}

void states_commit(struct states *states, struct job *job) {
    if (job->states.save_count && job->states.saves[0].end <= job->computed) {
        release_slot(states, job->states.slot);
        job->states.slot = NO_STATE;
    }
    for (const struct state_save *save = job->states.saves; save < job->states.saves + job->states.save_count; save++) {
        if (save->end % PAGE_TOKENS == 0 && save->end <= job->kv.cached_pages * PAGE_TOKENS)
            keep_checkpoint(states, job, *save);
        if (save->end == job->computed)
            job->states.slot = save->slot;
        else
            release_slot(states, save->slot);
    }
    job->states.save_count = 0;
}

void states_release(struct states *states, struct job *job) {
    release_slot(states, job->states.slot);
    job->states.slot = NO_STATE;
    job->states.last_checkpoint = job->states.branch_point = 0;
}
