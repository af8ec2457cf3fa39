/* One request as the engine sees it. */
#include "daemon/engine/job.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "daemon/placement/plan.h"
#include "kernels/arithmetic.h"
#include "proto/support/clock.h"

struct job *job_create(enum job_kind kind, const int32_t *prompt, int prompt_count, int limit, int bias_count,
                       int stop_count) {
    struct job *job = calloc(1, sizeof *job);
    if (!job) return NULL;
    job->kind = kind;
    job->prompt_count = job->count = prompt_count;
    job->limit = limit;
    job->states.slot = NO_STATE;
    job->next_output = prompt_count - 1;
    job->sampling.bias_count = bias_count;
    job->stop_count = stop_count;
    job->tokens = reallocarray(NULL, limit, sizeof *job->tokens);
    job->kv.pages = calloc(ceil_div(limit, PAGE_TOKENS) + 1, sizeof *job->kv.pages);
    job->kv.identities = calloc(ceil_div(limit, PAGE_TOKENS) + 1, sizeof *job->kv.identities);
    job->kv.window_pages = calloc(ceil_div(limit, PAGE_TOKENS), sizeof *job->kv.pages);
    job->sampling.biases = calloc(bias_count + 1, sizeof *job->sampling.biases);
    job->stop_ids = calloc(stop_count + 1, sizeof *job->stop_ids);
    if (!job->tokens || !job->kv.pages || !job->kv.identities || !job->kv.window_pages || !job->sampling.biases ||
        !job->stop_ids) {
        job_destroy(job);
        return NULL;
    }
    memcpy(job->tokens, prompt, prompt_count * sizeof *prompt);
    return job;
}

void job_destroy(struct job *job) {
    if (!job) return;
    free(job->tokens);
    free(job->kv.pages);
    free(job->kv.identities);
    free(job->kv.window_pages);
    free(job->sampling.biases);
    free(job->sampling.mask);
    free(job->stop_ids);
    free(job);
}

struct usage job_usage(const struct job *job) {
    double now = clock_seconds();
    double admitted = job->accounting.admitted > 0 ? job->accounting.admitted : now;
    double first_token = job->accounting.first_token > 0 ? job->accounting.first_token : now;
    return (struct usage){
        .prompt_tokens = job->prompt_count,
        .generated_tokens = job->count - job->prompt_count,
        .cached_tokens = job->accounting.cached_tokens,
        .drafted_tokens = job->accounting.drafted_tokens,
        .accepted_tokens = job->accounting.accepted_tokens,
        .queue_seconds = admitted - job->accounting.submitted,
        .prefill_seconds = first_token - admitted,
        .decode_seconds = now - first_token,
    };
}

uint64_t job_salt_hash(const struct job *job) {
    return XXH3_64bits(job->salt.bytes, job->salt.size);
}
