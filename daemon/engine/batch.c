/* Chunked prefill: a pass takes one token for each reply, then their drafts, and then equal shares of each client's
 * prompts. Where experts are streamed, the oldest prompt that does not fit goes to a long pass instead. */
#include <string.h>

#include "daemon/engine/scheduler.h"

/* While replies are being decoded, prefill gets only this fraction of a chunk, as those replies wait for the pass. */
enum { PROMPT_PARTS = 4, MIN_PROMPT_TOKENS = 64 };

static bool can_run(const struct job *job) {
    return job->running && job->scheduling.paused_since == 0 && !job->cancelled;
}

static bool is_replying(const struct job *job) {
    return job->kind == JOB_GENERATE && job->count > job->prompt_count && job->computed + 1 == job->count;
}

struct batch_sequence batch_sequence_of(const struct job *job, int count) {
    int end = job->computed + count;
    return (struct batch_sequence){
        .tokens = job->tokens + job->computed,
        .count = count,
        .position = job->computed,
        .pages = job->kv.pages,
        .window_pages = job->kv.window_pages,
        .outputs = job->kind == JOB_MTP_LOGITS ? 0 : (int)max64(end - job->next_output, 0),
        .may_defer = job->kv.defers_experts && is_replying(job),
        .salt = job_salt_hash(job),
    };
}

static void add(struct scheduler *scheduler, struct job *job, int count) {
    kv_cache_extend_window(&scheduler->cache, job, job->computed + count);
    scheduler->batch_jobs[scheduler->batch_count] = job;
    struct batch_sequence *sequence = &scheduler->batch[scheduler->batch_count++];
    *sequence = batch_sequence_of(job, count);
    states_plan(&scheduler->cache.states, job, sequence, kv_cache_is_shared(&scheduler->cache, job));
}

/* Returns the tokens that are left. Drafts stand after the job's tokens, where its next ones will. */
static int add_replies(struct scheduler *scheduler) {
    int room = scheduler->capacity.chunk, spare = room - scheduler->running;
    struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (!room || !can_run(job) || !is_replying(job)) continue;
        int max_drafts = (int)min64(job->speculation.count, states_max_drafts(&scheduler->cache.states));
        int drafts = (int)max64(min64(max_drafts, spare), 0);
        memcpy(job->tokens + job->count, job->speculation.drafts, drafts * sizeof *job->tokens);
        /* Without drafts, the next page's rows would attend to the cached page, whose bits may differ from this one's.
         */
        int page_left = PAGE_TOKENS - 1 - job->computed % PAGE_TOKENS;
        if (drafts > page_left && job_is_repeatable(job) && kv_cache_has_duplicate(&scheduler->cache, job))
            drafts = page_left;
        add(scheduler, job, 1 + drafts);
        room -= 1 + drafts;
        spare -= drafts;
    }
    return room;
}

/* Whether `leader` is about to compute the job's next page, which the job can then share. */
static bool leads(const struct job *leader, const struct job *job) {
    int end = (job->computed / PAGE_TOKENS + 1) * PAGE_TOKENS;
    return end <= job->next_output && end <= job_goal(leader) && leader->computed < end &&
           leader->computed >= end - PAGE_TOKENS && memcmp(&leader->salt, &job->salt, sizeof job->salt) == 0 &&
           memcmp(leader->tokens, job->tokens, end * sizeof *job->tokens) == 0;
}

/* Fills scheduler->chosen, and returns their number. Each client's oldest gets a `share` of 1, and the others of 0. */
static int choose_prompts(struct scheduler *scheduler, int *clients) {
    int count = 0;
    struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (!can_run(job) || is_replying(job)) continue;
        bool led = false, first = true;
        for (int i = 0; i < count && !led; i++) {
            led = scheduler->cache.prefix_caching && leads(scheduler->chosen[i], job);
            first &= scheduler->chosen[i]->client != job->client;
        }
        if (led) continue;
        job->scheduling.share = first;
        *clients += first;
        scheduler->chosen[count++] = job;
    }
    return count;
}

static bool wants_rows(const struct job *job) {
    return job->kind == JOB_LOGITS || job->kind == JOB_MTP_LOGITS;
}

/* A token that awaits its mask may have to be computed again. In a recurrent model it gets a pass of its own, so that
 * the state before it is kept. */
static int tokens_wanted(const struct scheduler *scheduler, const struct job *job, int logit_rows) {
    int64_t end = wants_rows(job) ? min64(job_goal(job), (int64_t)job->next_output + logit_rows) : job_goal(job);
    if (job->computed < job->kv.split) end = min64(end, job->kv.split);
    if (scheduler->capacity.states && job->awaits_mask && end > job->computed + 1) end--;
    int wanted = (int)max64(end - job->computed, 0);
    return job != scheduler->long_pass.job && long_pass_admits_prompt(scheduler, wanted) ? wanted : 0;
}

static void add_prompts(struct scheduler *scheduler, int room) {
    int clients = 0, count = choose_prompts(scheduler, &clients), logit_rows = scheduler->max_logit_rows;
    for (int i = 0; i < count && room < scheduler->capacity.long_pass && !scheduler->long_pass.job; i++) {
        int wanted = tokens_wanted(scheduler, scheduler->chosen[i], logit_rows);
        bool in_chunks = wanted > room || (wanted && capacity_chunk_tokens(&scheduler->capacity, wanted) < wanted);
        if (in_chunks && !scheduler->chosen[i]->awaits_mask)
            long_pass_schedule(scheduler, scheduler->chosen[i], wanted);
    }
    int each = (int)ceil_div(room, max64(clients, 1));
    for (int i = 0; i < count; i++) {
        struct job *job = scheduler->chosen[i];
        job->scheduling.share =
            (int)min64(min64((int64_t)job->scheduling.share * each, room), tokens_wanted(scheduler, job, logit_rows));
        room -= job->scheduling.share;
    }
    for (int i = 0; i < count; i++) {
        struct job *job = scheduler->chosen[i];
        int tokens = (int)min64(job->scheduling.share + room, tokens_wanted(scheduler, job, logit_rows));
        room -= tokens - job->scheduling.share;
        if (wants_rows(job)) logit_rows -= (int)max64(job->computed + tokens - job->next_output, 0);
        if (tokens) add(scheduler, job, tokens);
    }
}

/* A job that awaits its mask starts no pass, but joins one that runs anyway, as the mask is needed only for sampling.
 * Otherwise structured output would get only every other pass. */
static bool has_work(struct scheduler *scheduler) {
    struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        bool awaits = job->awaits_mask || job->guide.pending;
        if (can_run(job) && !awaits && (is_replying(job) || tokens_wanted(scheduler, job, 1))) return true;
    }
    return false;
}

void scheduler_fill_batch(struct scheduler *scheduler) {
    scheduler->batch_count = 0;
    if (!has_work(scheduler)) return;
    states_reserve(&scheduler->cache.states, &scheduler->jobs);
    int room = add_replies(scheduler);
    if (scheduler->batch_count)
        room = (int)min64(room, max64(scheduler->capacity.chunk / PROMPT_PARTS, MIN_PROMPT_TOKENS));
    add_prompts(scheduler, room);
}
