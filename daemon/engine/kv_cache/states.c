/* A recurrent state cannot be rolled back, so a pass saves it wherever the job may have to resume: after each draft
 * token, and at the ends of some pages. The latter are state checkpoints, which stay with the page's prefix-cache entry
 * until their slot is needed. The one that goes is worth the least: the tokens back to the previous checkpoint, which
 * would be computed again, times the chance that a request resumes there, which halves as its conversation ages.
 *
 * Between passes a job holds one slot, and there are two for each sequence. So a pass never waits for one. */
#include "daemon/engine/kv_cache/states.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

enum {
    /* Of a prompt, beside its shared points: a fork, its user's turn, two near its end, and its last page and token. */
    MAX_PASS_SAVES = 6,
    /* Drafts leave the checkpoints of one conversation: its tips, its system prompt and its last user's turn. */
    KEPT_BRANCHES = 2,
    MIN_KEPT = 4,
    MAX_KEPT = 6,
};

/* That a request resumes at a checkpoint, where a tip's is 1. */
static const double CHANCES[] = {[BRANCH_NONE] = 1.0 / 64,
                                 [BRANCH_STEP] = 1.0 / 32,
                                 [BRANCH_FORK] = 1.0 / 4,
                                 [BRANCH_TURN] = 1,
                                 [BRANCH_SHARED] = 1};

bool states_init(struct states *states, const struct capacity *capacity, const struct branch_points *branch_points) {
    *states = (struct states){.pages = capacity->pages,
                              .chunk = capacity->chunk,
                              .branch_points = branch_points,
                              .of_entry = calloc(prefix_entry_count(capacity), sizeof *states->of_entry),
                              .owners = calloc(capacity->states + 1, sizeof *states->owners),
                              .checkpoints = calloc(capacity->states + 1, sizeof *states->checkpoints)};
    return page_pool_init(&states->pool, capacity->states) && states->of_entry && states->owners && states->checkpoints;
}

void states_free(struct states *states) {
    page_pool_free(&states->pool);
    free(states->of_entry);
    free(states->owners);
    free(states->checkpoints);
}

void states_release_slot(struct states *states, int32_t slot) {
    if (slot != NO_STATE) page_pool_release(&states->pool, slot, states->owners[slot] ? PAGE_EVICT_LAST : PAGE_FREE);
}

static void unlink_slot(struct states *states, int32_t slot) {
    if (!states->owners[slot]) return;
    states->of_entry[states->owners[slot] - 1] = 0;
    states->owners[slot] = 0;
    for (struct state_checkpoint *c = states->checkpoints; c < states->checkpoints + states->pool.count; c++)
        if (c->parent == slot) c->parent = states->checkpoints[slot].parent;
}

static bool is_tail(const struct states *states, int32_t entry) {
    return entry >= states->pages;
}

static enum branch_kind kind_of(const struct states *states, int32_t slot) {
    int32_t entry = states->owners[slot] - 1;
    return is_tail(states, entry) ? BRANCH_STEP : states->branch_points->of_page[entry].kind;
}

/* The latest request's tips go last however few tokens they save, since a repeatable reply depends on them. */
static bool is_fresh(const struct states *states, int32_t slot) {
    return states->owners[slot] && states->checkpoints[slot].tip && states->checkpoints[slot].used == states->serials;
}

/* As a logarithm. A likely branch point does not count on the checkpoints along a prompt, which go before it. The slots
 * serve about half as many conversations, so that many requests halve a chance. */
static double worth_of(const struct states *states, int32_t slot) {
    const struct state_checkpoint *own = &states->checkpoints[slot];
    enum branch_kind kind = kind_of(states, slot);
    int32_t parent = own->parent;
    while (parent != NO_STATE && (own->tip || kind >= BRANCH_FORK) && kind_of(states, parent) == BRANCH_NONE)
        parent = states->checkpoints[parent].parent;
    int tokens = own->position - (parent == NO_STATE ? 0 : states->checkpoints[parent].position);
    return log2(fmax(tokens, 1) * (own->tip ? 1 : CHANCES[kind])) + (is_fresh(states, slot) ? log2(INT_MAX) : 0) -
           2.0 * (double)(states->serials - own->used) / states->pool.count;
}

static int32_t least_worth(const struct states *states) {
    int32_t victim = NO_STATE;
    double least = INFINITY;
    for (int32_t slot = 0; slot < states->pool.count; slot++) {
        if (states->pool.pages[slot].references || !states->owners[slot]) continue;
        double worth = worth_of(states, slot);
        if (worth < least) least = worth, victim = slot;
    }
    return victim;
}

int32_t states_take(struct states *states) {
    if (!states->pool.free_count) page_pool_refresh(&states->pool, least_worth(states), PAGE_EVICT_FIRST);
    int32_t slot = page_pool_take(&states->pool);
    unlink_slot(states, slot);
    return slot;
}

void states_link(struct states *states, int32_t slot, int32_t entry) {
    states->of_entry[entry] = slot + 1;
    states->owners[slot] = entry + 1;
    states->checkpoints[slot] = (struct state_checkpoint){.parent = NO_STATE, .used = states->serials};
}

static void number_job(struct states *states, struct job *job) {
    if (!job->states.serial) job->states.serial = ++states->serials;
}

/* Chains the checkpoints in the job's cached pages, and counts them as used now. Returns the last. */
static int32_t touch_prefix(struct states *states, const struct job *job) {
    int32_t last = NO_STATE;
    for (int index = 0; index < job->kv.cached_pages; index++) {
        int32_t slot = states->of_entry[job->kv.pages[index]] - 1;
        if (slot == NO_STATE) continue;
        struct state_checkpoint *checkpoint = &states->checkpoints[slot];
        checkpoint->position = (index + 1) * PAGE_TOKENS;
        checkpoint->parent = last;
        checkpoint->used = states->serials;
        last = slot;
    }
    return last;
}

/* The job's state is that of its tail. */
static void touch_tail(struct states *states, const struct job *job) {
    states->checkpoints[job->states.slot] =
        (struct state_checkpoint){job->kv.split, touch_prefix(states, job), job->states.serial, states->serials, true};
}

/* The tips of the request that the job continues are tips no more, unless they are near its own prompt's end too. */
static void take_over_tips(struct states *states, const struct job *job) {
    const struct state_checkpoint resumed = states->checkpoints[job->states.slot];
    for (struct state_checkpoint *c = states->checkpoints; c < states->checkpoints + states->pool.count; c++)
        if (resumed.tip && c->maker == resumed.maker) c->tip = false;
    for (int32_t slot = touch_prefix(states, job); slot != NO_STATE; slot = states->checkpoints[slot].parent) {
        struct state_checkpoint *checkpoint = &states->checkpoints[slot];
        checkpoint->tip = branch_points_near_prompt_end(job, checkpoint->position);
        if (checkpoint->tip) checkpoint->maker = job->states.serial;
    }
}

void states_resume(struct states *states, struct job *job, int32_t entry) {
    if (!states->pool.count) return;
    states_release_slot(states, job->states.slot);
    page_pool_hold(&states->pool, job->states.slot = states->of_entry[entry] - 1);
    number_job(states, job);
    take_over_tips(states, job);
    if (is_tail(states, entry)) touch_tail(states, job);
}

void states_keep_current(struct states *states, const struct job *job, int32_t entry) {
    if (!states->pool.count) return;
    states_link(states, job->states.slot, entry);
    touch_tail(states, job);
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
    int kept = KEPT_BRANCHES;
    for (int32_t slot = 0; slot < states->pool.count; slot++) kept += is_fresh(states, slot);
    states->kept = (int)min64(max64(kept, MIN_KEPT), MAX_KEPT);
}

int states_max_drafts(const struct states *states) {
    return states->pool.count ? (int)max64(states->spare - min64(states->pool.idle_count, states->kept), 0)
                              : MAX_DRAFTS;
}

static bool is_likely_branch(const struct job *job, int end) {
    return branch_points_kind_at(job, end) != BRANCH_NONE;
}

/* Also makes a checkpoint after every `spacing` of the new tokens, which is a multiple of a page's. */
static void plan_saves(struct states *states, struct job *job, struct batch_sequence *sequence, bool caching,
                       int spacing) {
    int last = sequence->position + sequence->count;
    number_job(states, job);
    for (int end = sequence->position + 1; end < last; end++) {
        bool spaced = (end - sequence->position / PAGE_TOKENS * PAGE_TOKENS) % spacing == 0;
        bool checkpoint =
            caching && end % PAGE_TOKENS == 0 && (is_likely_branch(job, end) || end + PAGE_TOKENS > last || spaced);
        if (end < job->count && (!checkpoint || states->spare <= 0)) continue;
        states->spare--;
        job->states.saves[job->states.save_count++] = (struct state_save){end, states_take(states)};
    }
    sequence->state = job->states.slot;
    bool in_place = may_overwrite(states, job);
    job->states.saves[job->states.save_count++] =
        (struct state_save){last, in_place ? job->states.slot : states_take(states)};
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
    int64_t more = min64(min64(states->pool.free_count, states->spare / 2), MAX_STATE_SAVES) - MAX_PASS_SAVES -
                   job->branches.shared_count;
    int64_t spacing = ceil_div(sequence->count + sequence->position % PAGE_TOKENS, max64(more, 0) + 1);
    plan_saves(states, job, sequence, caching, (int)round_up(max64(spacing, states->chunk), PAGE_TOKENS));
    states->spare += withheld;
    return (states->pool.count - job->states.save_count - (job->states.slot != NO_STATE)) / 2;
}

/* A checkpoint that is at no likely branch point is a tip until the job has a later one. */
static void keep_checkpoint(struct states *states, struct job *job, struct state_save save) {
    int32_t page = job->kv.pages[save.end / PAGE_TOKENS - 1];
    if (states->of_entry[page]) return;
    states_link(states, save.slot, page);
    touch_prefix(states, job);
    int32_t earlier = job->states.last_checkpoint
                          ? states->of_entry[job->kv.pages[job->states.last_checkpoint / PAGE_TOKENS - 1]] - 1
                          : NO_STATE;
    if (earlier != NO_STATE) states->checkpoints[earlier].tip = false;
    job->states.last_checkpoint = is_likely_branch(job, save.end) ? 0 : save.end;
    states->checkpoints[save.slot].tip = job->states.last_checkpoint || branch_points_near_prompt_end(job, save.end);
    states->checkpoints[save.slot].maker = job->states.serial;
}

void states_commit(struct states *states, struct job *job) {
    if (job->states.save_count && job->states.saves[0].end <= job->computed) {
        states_release_slot(states, job->states.slot);
        job->states.slot = NO_STATE;
    }
    for (const struct state_save *save = job->states.saves; save < job->states.saves + job->states.save_count; save++) {
        if (save->end % PAGE_TOKENS == 0 && save->end <= job->kv.cached_pages * PAGE_TOKENS)
            keep_checkpoint(states, job, *save);
        if (save->end == job->computed)
            job->states.slot = save->slot;
        else
            states_release_slot(states, save->slot);
    }
    job->states.save_count = 0;
}

void states_release(struct states *states, struct job *job) {
    if (states->pool.count) touch_prefix(states, job);
    states_release_slot(states, job->states.slot);
    job->states.slot = NO_STATE;
    job->states.last_checkpoint = job->states.branch_point = 0;
}
