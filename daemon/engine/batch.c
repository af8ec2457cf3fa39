/* Chunked prefill: a pass takes one token for each reply, then their drafts, and then equal shares of each client's
 * prompts, unless the replies are owed time. A prompt that does not fit the pass, or would keep replies waiting for too
 * long, goes to a long pass if the plan has those.
 *
 * Replies that started one after another would each get their share of the time alone, and read the weights apart. So
 * a prompt's last token waits a little for the other prompts, if they are all of a like size. */
#include <math.h>
#include <string.h>

#include "daemon/engine/scheduler.h"

/* A client's later prompt takes turns at long passes with the oldest if that is so many times as long. */
enum { SHORTER_PARTS = 4 };

/* A reply starts at most so much later, for prompts that are at most so many times as long as its own. */
#define GATHER_SECONDS 10.0
enum { GATHER_PARTS = 2, MIN_GATHERED_REPLY = 32 };

static bool can_run(const struct job *job) {
    return job->running && job->scheduling.paused_since == 0 && !job->cancelled && !kv_cache_is_restoring(job);
}

static bool is_replying(const struct job *job) {
    return job->kind == JOB_GENERATE && job->count > job->prompt_count && job->computed + 1 == job->count;
}

/* One that was preempted may have only its last token left in its long pass. */
static bool has_reply(const struct scheduler *scheduler, const struct job *job) {
    return can_run(job) && is_replying(job) && job != scheduler->long_pass.job;
}

static bool awaits_owner(const struct job *job) {
    return job->awaits_mask || job->guide.pending;
}

static bool any_reply(const struct scheduler *scheduler, bool ready_only) {
    const struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (has_reply(scheduler, job) && !(ready_only && awaits_owner(job))) return true;
    }
    return false;
}

bool scheduler_has_replies(const struct scheduler *scheduler) {
    return any_reply(scheduler, false);
}

bool scheduler_owes_replies(const struct scheduler *scheduler) {
    return scheduler->time_share.owed > 0 && any_reply(scheduler, true);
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
        if (!room || !has_reply(scheduler, job)) continue;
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

static bool has_prompt(const struct job *job) {
    return can_run(job) && !is_replying(job) && !job->scheduling.follows;
}

static bool wants_rows(const struct job *job) {
    return job->kind == JOB_LOGITS || job->kind == JOB_MTP_LOGITS;
}

/* A token that awaits its mask may have to be computed again. In a recurrent model it gets a pass of its own, so that
 * the state before it is kept. */
static int tokens_wanted(const struct scheduler *scheduler, const struct job *job, int logit_rows) {
    int64_t end = wants_rows(job) ? min64(job_goal(job), (int64_t)job->next_output + logit_rows) : job_goal(job);
    if (job->computed < job->kv.split) end = min64(end, job->kv.split);
    if (job->scheduling.gathers) end = min64(end, job_goal(job) - 1);
    if (scheduler->capacity.states && job->awaits_mask && end > job->computed + 1) end--;
    int wanted = (int)max64(end - job->computed, 0);
    return job != scheduler->long_pass.job && long_pass_admits_prompt(scheduler, wanted) ? wanted : 0;
}

/* Fills scheduler->chosen, and returns their number. Each client's oldest gets a `share` of 1, and the others of 0. */
static int choose_prompts(struct scheduler *scheduler, bool with_replies) {
    int count = 0;
    struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        int wanted = has_prompt(job) ? tokens_wanted(scheduler, job, scheduler->max_logit_rows) : 0;
        if (!wanted || (with_replies && !long_pass_spares_time(scheduler, job, wanted))) continue;
        job->scheduling.share = 1;
        for (int i = 0; i < count; i++) job->scheduling.share &= scheduler->chosen[i]->client != job->client;
        scheduler->chosen[count++] = job;
    }
    return count;
}

static bool needs_long_pass(const struct scheduler *scheduler, const struct job *job, int wanted, int room) {
    const struct time_share *share = &scheduler->time_share;
    if (job->awaits_mask) return false;
    if (wanted > room || capacity_chunk_tokens(&scheduler->capacity, wanted) < wanted) return true;
    return scheduler->batch_count && time_share_fit_batch(share, wanted, job->computed) < wanted;
}

/* Of the chosen prompts that need one, that which has waited longest since it came or had its last. */
static void offer_long_pass(struct scheduler *scheduler, int count, int room) {
    struct job *next = NULL;
    int oldest_wanted = 0;
    for (int i = 0; i < count; i++) {
        struct job *job = scheduler->chosen[i];
        int wanted = tokens_wanted(scheduler, job, scheduler->max_logit_rows);
        if (next && (job->scheduling.long_turn > next->scheduling.long_turn ||
                     (!job->scheduling.share && wanted > oldest_wanted / SHORTER_PARTS)))
            continue;
        if (!needs_long_pass(scheduler, job, wanted, room)) continue;
        if (!next) oldest_wanted = wanted;
        next = job;
    }
    if (next) long_pass_schedule(scheduler, next, tokens_wanted(scheduler, next, scheduler->max_logit_rows));
}

/* As if all the chosen prompts were as deep as the deepest. */
static int room_beside_replies(const struct scheduler *scheduler, int count, int room) {
    int64_t wanted = 0, position = 0;
    for (int i = 0; i < count; i++) {
        wanted += tokens_wanted(scheduler, scheduler->chosen[i], scheduler->max_logit_rows);
        position = max64(position, scheduler->chosen[i]->computed);
    }
    return time_share_fit_batch(&scheduler->time_share, (int)min64(wanted, room), (int)position);
}

static void add_prompts(struct scheduler *scheduler, int room) {
    bool with_replies = scheduler->batch_count;
    if (room < scheduler->capacity.long_pass && !scheduler->long_pass.job)
        offer_long_pass(scheduler, choose_prompts(scheduler, with_replies), room);
    int count = choose_prompts(scheduler, with_replies), clients = 0, logit_rows = scheduler->max_logit_rows;
    if (with_replies) room = room_beside_replies(scheduler, count, room);
    for (int i = 0; i < count; i++) clients += scheduler->chosen[i]->scheduling.share;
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
        if (!can_run(job) || awaits_owner(job)) continue;
        if (has_reply(scheduler, job) || (has_prompt(job) && tokens_wanted(scheduler, job, 1))) return true;
    }
    return false;
}

static int tokens_left(const struct job *job) {
    return job_goal(job) - job->computed;
}

static bool may_gather(const struct job *job) {
    return has_prompt(job) && !awaits_owner(job) && job->kind == JOB_GENERATE && job->count == job->prompt_count &&
           job->limit - job->count >= MIN_GATHERED_REPLY;
}

/* What is left of the prompts that are being read, but for their last tokens. */
struct prefill_backlog {
    int prompts, longest;
    int64_t tokens;
    double seconds; /* infinite if one of them is not worth waiting for */
};

static struct prefill_backlog backlog_of(const struct scheduler *scheduler) {
    struct prefill_backlog backlog = {0};
    const struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        int tokens = tokens_left(job) - 1;
        if (!has_prompt(job) || tokens <= 0) continue;
        backlog.prompts++;
        backlog.longest = (int)max64(backlog.longest, tokens);
        backlog.tokens += tokens;
        backlog.seconds +=
            may_gather(job) ? time_share_predict(&scheduler->time_share, tokens, job->computed).seconds : INFINITY;
    }
    return backlog;
}

/* The prompts that it waits for can run, so the wait ends. Those that fit one pass end together anyway. */
static bool should_gather(const struct scheduler *scheduler, const struct job *job,
                          const struct prefill_backlog *backlog, double now) {
    double since = job->scheduling.gathers_since;
    int others = backlog->prompts - (tokens_left(job) > 1);
    if (!others || (since == 0 && backlog->tokens + backlog->prompts <= scheduler->capacity.chunk)) return false;
    return backlog->longest <= (int64_t)GATHER_PARTS * (job->prompt_count - job->accounting.cached_tokens) &&
           (since == 0 ? 0 : now - since) + backlog->seconds <= GATHER_SECONDS;
}

static void gather_replies(struct scheduler *scheduler, double now) {
    const struct prefill_backlog backlog = backlog_of(scheduler);
    struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        struct job_scheduling *own = &job->scheduling;
        own->gathers = may_gather(job) && should_gather(scheduler, job, &backlog, now);
        if (own->gathers && tokens_left(job) == 1 && own->gathers_since == 0) own->gathers_since = now;
    }
}

void scheduler_fill_batch(struct scheduler *scheduler, double now) {
    scheduler->batch_count = 0;
    gather_replies(scheduler, now);
    if (!has_work(scheduler)) return;
    states_reserve(&scheduler->cache.states, &scheduler->jobs);
    int room = add_replies(scheduler);
    if (!scheduler_owes_replies(scheduler)) add_prompts(scheduler, room);
}
