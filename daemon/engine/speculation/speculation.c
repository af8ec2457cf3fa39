/* Drafts for each reply's next pass, from the model's draft layer or by lookup: whichever promises the most, or none.
 *
 * The draft layer has a cache of its own in the same pages. Its row at a position is made from the main pass's result
 * there and the token that follows, so it runs after each main pass, whether or not drafts are wanted. A shared page's
 * last row may thus be of another next token, which can cost a draft and nothing else. */
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/state.h"
#include "proto/support/clock.h"

/* While the draft layer does not pay, it is asked so seldom that this is its share of the time. */
#define PROBING_SHARE 0.005

bool speculation_init(struct engine *engine) {
    const struct capacity *capacity = engine->setup.capacity;
    engine->pace = pace_first();
    engine->ngram_record = ngram_first_record();
    engine->layer_chances[0] = 0.75F;
    engine->layer_chances[1] = 0.5F;
    if (!engine->setup.mtp_layer) return true;
    struct mtp_batch *draft = &engine->draft;
    draft->sequences = calloc(capacity->sequences, sizeof *draft->sequences);
    draft->tokens = calloc(capacity->chunk, sizeof *draft->tokens);
    draft->pages = calloc(capacity->sequences * ceil_div(capacity->context, PAGE_TOKENS), sizeof *draft->pages);
    draft->jobs = calloc(capacity->sequences, sizeof(struct job *));
    return draft->sequences && draft->tokens && draft->pages && draft->jobs;
}

void speculation_free(struct engine *engine) {
    free(engine->draft.sequences);
    free(engine->draft.tokens);
    free(engine->draft.pages);
    free(engine->draft.jobs);
}

void speculation_start_job(const struct engine *engine, struct job *job) {
    job->speculation.ngram.record = engine->ngram_record;
    memcpy(job->speculation.layer_chances, engine->layer_chances, sizeof engine->layer_chances);
}

/* Where the token that follows a row is not known, the row's own stands in. */
void speculation_prepare(struct engine *engine) {
    const struct scheduler *scheduler = &engine->scheduler;
    int32_t *tokens = engine->draft.tokens, *pages = engine->draft.pages;
    for (int i = 0; engine->setup.mtp_layer && i < scheduler->batch_count; i++) {
        const struct batch_sequence *main = &scheduler->batch[i];
        int page_count = (int)ceil_div(main->position + main->count, PAGE_TOKENS);
        bool followed = main->position + main->count < scheduler->batch_jobs[i]->count;
        memcpy(tokens, main->tokens + 1, (main->count - 1) * sizeof *tokens);
        tokens[main->count - 1] = main->tokens[main->count - !followed];
        memcpy(pages, main->pages, page_count * sizeof *pages);
        engine->draft.sequences[i] =
            (struct batch_sequence){tokens, main->count, main->position, pages, pages, .outputs = 0};
        tokens += main->count;
        pages += page_count;
    }
}

void speculation_observe(struct engine *engine, int index, int row, int accepted, int32_t token) {
    struct job *job = engine->scheduler.batch_jobs[index];
    struct speculation *own = &job->speculation;
    ngram_observe(&own->ngram, &engine->ngram_record, job->tokens, job->count);
    if (accepted < own->from_layer) {
        float hit = own->drafts[accepted] == token, *chance = &own->layer_chances[accepted > 0];
        *chance += (hit - *chance) / 16;
        engine->layer_chances[accepted > 0] += (hit - engine->layer_chances[accepted > 0]) / 64;
    }
    if (!engine->setup.mtp_layer) return;
    struct batch_sequence *draft = &engine->draft.sequences[index];
    engine->draft.tokens[draft->tokens - engine->draft.tokens + row] = token;
    draft->trailing = draft->count - 1 - row;
}

static struct depth choose_depth(const struct engine *engine, const float *chances, int most, bool from_layer) {
    int fixed = engine->setup.draft_tokens, sequences = engine->scheduler.batch_count;
    if (fixed) return (struct depth){(int)min64(fixed, most), !most ? 0 : 1 + from_layer};
    return pace_best_depth(&engine->pace, sequences, chances, most, from_layer);
}

/* Sets the job's drafts if they come by lookup. Returns how many it wants of the draft layer. */
static int plan_drafts(struct engine *engine, struct job *job, bool plain) {
    struct speculation *own = &job->speculation;
    float chances[MAX_DRAFTS];
    int most = (int)min64(min64(MAX_DRAFTS, engine->setup.capacity->chunk - 1), job->limit - job->count - 1);
    int guessed =
        engine->setup.ngram ? ngram_propose(&own->ngram, job->tokens, job->count, most, own->drafts, chances) : 0;
    struct depth by_ngram = choose_depth(engine, chances, guessed, false), by_layer = {0};
    for (int i = 0; i < most; i++) chances[i] = own->layer_chances[i > 0];
    if (engine->setup.mtp_layer) by_layer = choose_depth(engine, chances, most, true);

    bool from_layer = by_layer.tokens && by_layer.gain > by_ngram.gain;
    int depth = plain ? 0 : from_layer ? by_layer.tokens : by_ngram.tokens;
    own->count =
        depth ? (int)max64(cache_extend(&engine->scheduler.cache, job, job->count + depth) - job->count, 0) : 0;
    own->from_layer = 0;
    if (own->count) return from_layer ? own->count : 0;
    if (!engine->setup.mtp_layer || !most || ++own->unprobed * PROBING_SHARE < engine->pace.draft_pass) return 0;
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
    struct token_history history = {job->tokens, job->prompt_count, job->count + own->from_layer};
    bool sound = sampler_choose(engine->sampler, &sampling, &history, logits, &token) == SAMPLE_OK;
    job->tokens[history.count] = own->drafts[own->from_layer++] = sound ? token.id : 0;
    return true;
}

/* Each further pass takes the last one's outputs as its rows, so all its jobs go equally deep. */
static bool draft_deeper(struct engine *engine, int count, int depth, struct error *error) {
    struct mtp_batch *draft = &engine->draft;
    for (int done = 1; done < depth; done++) {
        for (int i = 0; i < count; i++) {
            const struct job *job = draft->jobs[i];
            int position = job->count + done - 2;
            draft->sequences[i] =
                (struct batch_sequence){job->tokens + position + 1, 1, position, job->pages, job->pages, .outputs = 1};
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
    struct mtp_batch *draft = &engine->draft;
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
    pace_note_draft_passes(&engine->pace, depth, clock_seconds() - start);
    return true;
}

static bool takes_drafts(const struct engine *engine, const struct job *job) {
    return !job->cancelled && !job->sampling.mask && !(engine->setup.repeats_without_drafts && job_is_repeatable(job));
}

bool speculation_propose(struct engine *engine, struct error *error) {
    const struct scheduler *scheduler = &engine->scheduler;
    bool plain = !engine->setup.draft_tokens && pace_wants_plain_pass(&engine->pace, scheduler->batch_count);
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
        if (engine->setup.mtp_layer) engine->draft.sequences[i].outputs = outputs;
    }
    return !engine->setup.mtp_layer || run_mtp_layer(engine, depth, error);
}
