/* A follower takes no pages while it waits, and its leader keeps a state checkpoint and a window where they part. */
#include "daemon/engine/common_prefix.h"

#include <string.h>

/* A follower waits for at most so many of others' tokens for each that it is spared. */
enum { WAITED_PER_SAVED = 8 };

/* The tokens of the whole pages that the follower could share. */
static int common_tokens(const struct job *leader, const struct job *follower) {
    int64_t max = min64(min64(leader->prompt_count, job_goal(leader)), follower->next_output);
    int end = 0;
    if (memcmp(&leader->salt, &follower->salt, sizeof leader->salt) != 0) return 0;
    while (end + PAGE_TOKENS <= max &&
           memcmp(leader->tokens + end, follower->tokens + end, PAGE_TOKENS * sizeof *leader->tokens) == 0)
        end += PAGE_TOKENS;
    return end;
}

/* Jobs with the same common start form a chain. If the first has passed its end without a checkpoint, only the second
 * computes it again. */
void common_prefix_find_leader(const struct kv_cache *cache, struct job_list *jobs, struct job *job) {
    struct job_scheduling *own = &job->scheduling;
    own->leader = NULL;
    own->common = 0;
    for (struct job *other = TAILQ_FIRST(jobs); other != job; other = TAILQ_NEXT(other, link)) {
        int common = kv_cache_is_shared(cache, other) ? common_tokens(other, job) : 0;
        if (common > own->common || (common && common == own->common && other->scheduling.common <= common))
            own->leader = other, own->common = common;
    }
    if (own->leader && own->leader->computed < own->common) branch_points_add_shared(own->leader, own->common);
}

void common_prefix_replace_leader(const struct kv_cache *cache, struct job_list *jobs, const struct job *gone) {
    struct job *job;
    TAILQ_FOREACH(job, jobs, link) {
        if (job->scheduling.leader == gone) common_prefix_find_leader(cache, jobs, job);
    }
}

/* Those that are computed before the common start is cached, and are no part of it: the rest of the leader's pass, and
 * prompts that the leader waits for and the follower need not. */
static int64_t tokens_in_the_way(const struct job_list *jobs, const struct job *follower, int pass_tokens) {
    const struct job *leader = follower->scheduling.leader;
    int64_t tokens = min64(job_goal(leader) - follower->scheduling.common, pass_tokens);
    if (leader->client == follower->client) return tokens;
    for (const struct job *other = TAILQ_FIRST(jobs); other != leader; other = TAILQ_NEXT(other, link))
        if (other->running && other->client == leader->client) tokens += job_goal(other) - other->computed;
    return tokens;
}

/* No job waits for one that waits for room or for its client. */
static bool follows(const struct kv_cache *cache, const struct job_list *jobs, const struct job *job, int pass_tokens) {
    const struct job *leader = job->scheduling.leader;
    int common = job->scheduling.common;
    if (!leader || leader->kv.cached_pages * PAGE_TOKENS >= common) return false;
    if (leader->scheduling.paused_since > 0 || leader->awaits_mask || !(leader->running || leader->scheduling.follows))
        return false;
    int64_t saved = common - (job->running ? job->computed : kv_cache_matched_tokens(cache, job));
    return saved > 0 && tokens_in_the_way(jobs, job, pass_tokens) <= WAITED_PER_SAVED * saved;
}

void common_prefix_update(const struct kv_cache *cache, const struct capacity *capacity, struct job_list *jobs) {
    int pass_tokens = (int)max64(capacity->long_pass, capacity->chunk);
    struct job *job;
    TAILQ_FOREACH(job, jobs, link) job->scheduling.follows = follows(cache, jobs, job, pass_tokens);
}
