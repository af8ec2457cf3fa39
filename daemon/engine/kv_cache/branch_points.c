/* A client that has the chat template says where the system prompt and the last user's turn end. For any other, both
 * are guessed: a step of a tool loop has all of the previous prompt, and a user's turn has none, or leaves it in the
 * middle, where the template has dropped reasoning. */
#include "daemon/engine/kv_cache/branch_points.h"

enum { TEMPLATE_TAIL = 16 }; /* a next turn may rewrite so many of a prompt's last tokens, such as a <think> tag */

static int whole_pages(int tokens) {
    return tokens / PAGE_TOKENS * PAGE_TOKENS;
}

static int first_eos(const struct job *job, const int32_t *eos_ids, int eos_count) {
    for (int position = PAGE_TOKENS; position < job->prompt_count; position++)
        for (int i = 0; i < eos_count; i++)
            if (job->tokens[position] == eos_ids[i]) return position;
    return 0;
}

void branch_points_find_system_end(struct job *job, const int32_t *eos_ids, int eos_count) {
    int end = whole_pages(job->system_tokens ? job->system_tokens : first_eos(job, eos_ids, eos_count));
    if (end) branch_points_add_shared(job, end);
}

static bool is_shared(const struct job *job, int end) {
    for (int i = 0; i < job->branches.shared_count; i++)
        if (job->branches.shared[i] == end) return true;
    return false;
}

void branch_points_add_shared(struct job *job, int end) {
    if (job->branches.shared_count < MAX_SHARED_POINTS && !is_shared(job, end))
        job->branches.shared[job->branches.shared_count++] = end;
}

static bool is_inner(const struct job *job, int end) {
    return end <= job->prompt_count - TEMPLATE_TAIL - PAGE_TOKENS;
}

bool branch_points_near_prompt_end(const struct job *job, int end) {
    return end <= job->prompt_count && !is_inner(job, end);
}

static bool ends_turn(const struct job *job, int end) {
    return job->lasting_tokens ? end == whole_pages(job->lasting_tokens)
                               : !job->branches.continues && branch_points_near_prompt_end(job, end);
}

enum branch_kind branch_points_kind_at(const struct job *job, int end) {
    if (is_shared(job, end)) return BRANCH_SHARED;
    if (ends_turn(job, end)) return BRANCH_TURN;
    if (branch_points_near_prompt_end(job, end)) return BRANCH_STEP;
    return end == job->states.branch_point ? BRANCH_FORK : BRANCH_NONE;
}

int branch_points_first_within(const struct job *job, int start, int stop) {
    for (int end = (int)round_up(start, PAGE_TOKENS); end < stop && is_inner(job, end); end += PAGE_TOKENS)
        if (branch_points_kind_at(job, end) >= BRANCH_FORK) return end;
    return 0;
}

/* The job's own turn ends in one of its cached pages. */
static void demote_earlier_turns(struct branch_points *points, const struct job *job) {
    for (int index = 0; !ends_turn(job, (index + 1) * PAGE_TOKENS); index++) {
        struct page_mark *mark = &points->of_page[job->kv.pages[index]];
        if (mark->kind == BRANCH_TURN) mark->kind = BRANCH_FORK;
    }
}

void branch_points_mark(struct branch_points *points, struct job *job) {
    struct job_branches *own = &job->branches;
    while (own->marked_pages < job->kv.cached_pages) {
        struct page_mark *mark = &points->of_page[job->kv.pages[own->marked_pages++]];
        int end = own->marked_pages * PAGE_TOKENS;
        /* A job that was preempted finds its own marks. */
        if (mark->seen && end > job->kv.max_computed) own->continues = !mark->inner;
        enum branch_kind kind = branch_points_kind_at(job, end);
        if (ends_turn(job, end)) demote_earlier_turns(points, job);
        if (kind < BRANCH_FORK && mark->inner && end == job->kv.resumed && end > job->kv.max_computed)
            kind = BRANCH_FORK;
        *mark = (struct page_mark){kind > mark->kind ? kind : mark->kind, true, mark->inner || is_inner(job, end)};
    }
}
