/* Speculative decoding: drafts for each reply's next pass, from the MTP layer or from n-grams, whichever promises the
 * greater speedup, or none.
 *
 * The MTP layer has a KV cache of its own in the same pages. Its row at a position is made from the main pass's hidden
 * state there and the token that follows, so it runs after each main pass, whether or not drafts are wanted. A shared
 * page's last row may thus come from another next token, which can cost a draft and nothing else. */
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/state.h"
#include "proto/support/clock.h"

/* While MTP drafts do not pay, this share of the time goes on drafts that only measure their acceptance rate. */
#define PROBING_SHARE 0.005

bool speculation_init(struct engine *engine) {
    const struct capacity *capacity = engine->setup.capacity;
    engine->draft_cost = draft_cost_initial();
    engine->ngram_acceptance = ngram_initial_acceptance();
    engine->mtp_acceptance[0] = 0.75F;
    engine->mtp_acceptance[1] = 0.5F;
    if (!engine->setup.mtp_layer) return true;
    struct mtp_batch *draft = &engine->mtp;
    draft->sequences = calloc(capacity->sequences, sizeof *draft->sequences);
    draft->tokens = calloc(capacity->chunk, sizeof *draft->tokens);
    draft->pages = calloc(capacity->sequences * ceil_div(capacity->context, PAGE_TOKENS), sizeof *draft->pages);
    draft->jobs = calloc(capacity->sequences, sizeof(struct job *));
    return draft->sequences && draft->tokens && draft->pages && draft->jobs;
}

void speculation_free(struct engine *engine) {
    free(engine->mtp.sequences);
    free(engine->mtp.tokens);
    free(engine->mtp.pages);
    free(engine->mtp.jobs);
}

void speculation_start_job(const struct engine *engine, struct job *job) {
    job->speculation.ngram.acceptance = engine->ngram_acceptance;
    memcpy(job->speculation.mtp_acceptance, engine->mtp_acceptance, sizeof engine->mtp_acceptance);
}

/* Where the token that follows a row is not known, the row's own stands in. */
void speculation_prepare(struct engine *engine) {
    const struct scheduler *scheduler = &engine->scheduler;
    int32_t *tokens = engine->mtp.tokens, *pages = engine->mtp.pages;
    for (int i = 0; engine->setup.mtp_layer && i < scheduler->batch_count; i++) {
        const struct batch_sequence *main = &scheduler->batch[i];
        int page_count = (int)ceil_div(main->position + main->count, PAGE_TOKENS);
        bool followed = main->position + main->count < scheduler->batch_jobs[i]->count;
        memcpy(tokens, main->tokens + 1, (main->count - 1) * sizeof *tokens);
        tokens[main->count - 1] = main->tokens[main->count - !followed];
        memcpy(pages, main->pages, page_count * sizeof *pages);
        engine->mtp.sequences[i] =
            (struct batch_sequence){tokens, main->count, main->position, pages, pages, .outputs = 0};
        tokens += main->count;
        pages += page_count;
    }
}

void speculation_observe(struct engine *engine, int index, int row, int accepted, int32_t token) {
    struct job *job = engine->scheduler.batch_jobs[index];
    struct speculation *own = &job->speculation;
    ngram_observe(&own->ngram, &engine->ngram_acceptance, job->tokens, job->count);
    if (accepted < own->from_mtp) {
        float hit = own->drafts[accepted] == token, *chance = &own->mtp_acceptance[accepted > 0];
        *chance += (hit - *chance) / 16;
        engine->mtp_acceptance[accepted > 0] += (hit - engine->mtp_acceptance[accepted > 0]) / 64;
    }
    if (!engine->setup.mtp_layer) return;
    struct batch_sequence *draft = &engine->mtp.sequences[index];
    engine->mtp.tokens[draft->tokens - engine->mtp.tokens + row] = token;
    draft->trailing = draft->count - 1 - row;
}

static struct draft_depth choose_depth(const struct engine *engine, const float *chances, int max_drafts,
                                       bool from_mtp) {
    int fixed = engine->setup.draft_tokens, sequences = engine->scheduler.batch_count;
    if (fixed) return (struct draft_depth){(int)min64(fixed, max_drafts), !max_drafts ? 0 : 1 + from_mtp};
    return draft_cost_best_depth(&engine->draft_cost, sequences, chances, max_drafts, from_mtp);
}

/* Sets the job's drafts if n-grams are the better source. Returns how many it wants from the MTP layer. */
static int plan_drafts(struct engine *engine, struct job *job, bool plain) {
    struct speculation *own = &job->speculation;
    float chances[MAX_DRAFTS];
    int max_drafts = (int)min64(min64(MAX_DRAFTS, engine->setup.capacity->chunk - 1), job->limit - job->count - 1);
    int proposed =
        engine->setup.ngram ? ngram_propose(&own->ngram, job->tokens, job->count, max_drafts, own->drafts, chances) : 0;
    struct draft_depth by_ngram = choose_depth(engine, chances, proposed, false), by_mtp = {0};
    for (int i = 0; i < max_drafts; i++) chances[i] = own->mtp_acceptance[i > 0];
    if (engine->setup.mtp_layer) by_mtp = choose_depth(engine, chances, max_drafts, true);

    bool from_mtp = by_mtp.tokens && by_mtp.gain > by_ngram.gain;
    int depth = plain ? 0 : from_mtp ? by_mtp.tokens : by_ngram.tokens;
    own->count =
        depth ? (int)max64(kv_cache_extend(&engine->scheduler.cache, job, job->count + depth) - job->count, 0) : 0;
    own->from_mtp = 0;
    if (own->count) return from_mtp ? own->count : 0;
    if (!engine->setup.mtp_layer || !max_drafts || ++own->unprobed * PROBING_SHARE < engine->draft_cost.mtp_pass)
        return 0;
    own->unprobed = 0;
    return 1;
}

/* The draft is sampled as the token will be, with the same random number. So where the two distributions are close, the
 * two agree more often than the likeliest token would. */
static bool take_draft(struct engine *engine, struct job *job, int output, struct error *error) {
    struct speculation *own = &job->speculation;
    float *logits = model_logits(engine->setup.model, output, error);
    if (!logits) return false;
    struct sampling sampling = job->sampling;
    sampling.logprobs = false;
    sampling.alternatives = 0;
    struct sampled_token token;
    struct token_history history = {job->tokens, job->prompt_count, job->count + own->from_mtp};
    bool sound = sampler_choose(engine->sampler, &sampling, &history, logits, &token) == SAMPLE_OK;
    job->tokens[history.count] = own->drafts[own->from_mtp++] = sound ? token.id : 0;
    return true;
}

/* Each further pass takes the last one's outputs as its rows, so all its jobs go equally deep. */
static bool draft_deeper(struct engine *engine, int count, int depth, struct error *error) {
    struct mtp_batch *draft = &engine->mtp;
    for (int done = 1; done < depth; done++) {
        for (int i = 0; i < count; i++) {
            const struct job *job = draft->jobs[i];
            int position = job->count + done - 2;
            draft->sequences[i] = (struct batch_sequence){
                job->tokens + position + 1, 1, position, job->kv.pages, job->kv.pages, .outputs = 1};
        }
        if (!model_forward_mtp(engine->setup.model, draft->sequences, count, error)) return false;
        for (int i = 0; i < count; i++)
            if (!take_draft(engine, draft->jobs[i], i, error)) return false;
    }
    for (int i = 0; i < count; i++)
        draft->jobs[i]->speculation.count = (int)min64(draft->jobs[i]->speculation.count, depth);
    return true;
}

static bool run_mtp_layer(struct engine *engine, int depth, struct error *error) {
    const struct scheduler *scheduler = &engine->scheduler;
    struct mtp_batch *draft = &engine->mtp;
    double start = clock_seconds();
    int drafting = 0;
    if (!model_forward_mtp(engine->setup.model, draft->sequences, scheduler->batch_count, error)) return false;
    for (int i = 0, output = 0; i < scheduler->batch_count; output += draft->sequences[i++].outputs) {
        struct job *job = scheduler->batch_jobs[i];
        int outputs = draft->sequences[i].outputs;
        if (outputs && job->kind == JOB_GENERATE) draft->jobs[drafting++] = job;
        if (outputs && !(job->kind == JOB_GENERATE ? take_draft(engine, job, output, error)
                                                   : outputs_report_rows(engine, job, output, outputs, error)))
            return false;
    }
    if (!drafting) return true;
    if (!draft_deeper(engine, drafting, depth, error)) return false;
    draft_cost_record_mtp(&engine->draft_cost, depth, clock_seconds() - start);
    return true;
}

static bool takes_drafts(const struct engine *engine, const struct job *job) {
    return !job->cancelled && !job->sampling.mask && !(engine->setup.repeats_without_drafts && job_is_repeatable(job));
}

bool speculation_propose(struct engine *engine, struct error *error) {
    const struct scheduler *scheduler = &engine->scheduler;
    bool plain = !engine->setup.draft_tokens && draft_cost_wants_baseline(&engine->draft_cost, scheduler->batch_count);
    int depth = MAX_DRAFTS;
    for (int i = 0; i < scheduler->batch_count; i++) {
        struct job *job = scheduler->batch_jobs[i];
        const struct batch_sequence *main = &scheduler->batch[i];
        int outputs = 0;
        if (job && job->kind == JOB_MTP_LOGITS) {
            outputs = (int)max64(main->position + main->count - job->next_output, 0);
            depth = 1;
        } else if (job && job->kind == JOB_GENERATE && main->outputs && takes_drafts(engine, job)) {
            int wanted = plan_drafts(engine, job, plain);
            outputs = wanted > 0;
            if (wanted) depth = (int)min64(depth, wanted);
        }
        if (engine->setup.mtp_layer) engine->mtp.sequences[i].outputs = outputs;
    }
    return !engine->setup.mtp_layer || run_mtp_layer(engine, depth, error);
}
