/* Speculative decoding: drafts for each reply's next pass, from the drafter or from n-grams, whichever promises the
 * greater speedup, and as deep as pays for that reply. */
#include <string.h>

#include "daemon/engine/state.h"

/* While the drafter's drafts do not pay, this share of the time goes on drafts that only measure their acceptance. */
#define PROBING_SHARE 0.005

/* The drafts that an acceptance rate follows: a reply's own, and all replies'. */
#define OWN_MEMORY 12.0F
#define SHARED_MEMORY 64.0F

bool speculation_init(struct engine *engine) {
    engine->draft_cost = draft_cost_initial();
    engine->ngram_acceptance = ngram_initial_acceptance();
    engine->acceptance = acceptance_initial();
    return drafting_init(engine);
}

void speculation_free(struct engine *engine) {
    drafting_free(&engine->drafting);
}

void speculation_start_job(const struct engine *engine, struct job *job) {
    job->speculation.ngram.acceptance = engine->ngram_acceptance;
    job->speculation.acceptance = engine->acceptance;
    job->speculation.trial = engine->account.trial;
    if (job->kind == JOB_MTP_LOGITS && engine->drafting.drafter.kind == DRAFTER_BLOCK)
        job->next_output = job_goal(job) - 1;
}

/* In seconds, for one sequence of the batch. */
static double plain_share(const struct engine *engine) {
    return engine->draft_cost.plain_seconds / engine->scheduler.batch_count;
}

/* The drafter pays for the rows that verify its drafts. */
static void charge_rows(struct engine *engine, const struct job *job, const struct batch_sequence *sequence) {
    const struct model_drafts *model = &job->speculation.model;
    int rows = 0;
    while (!model->hits && rows < min64(sequence->outputs - 1, model->list.count) &&
           job->speculation.drafts[rows] == model->list.ids[rows])
        rows++;
    double cost = draft_cost_of_token(&engine->draft_cost, engine->scheduler.batch_count);
    drafter_account_add_gain(&engine->account, -rows * cost * plain_share(engine), true);
}

bool speculation_skips_drafter(struct engine *engine, struct job *const *jobs, int count) {
    if (!engine->drafting.drafter.kind) return false;
    bool prompt_begins = false, needed = engine->setup.draft_tokens;
    for (int i = 0; i < count; i++) {
        const struct job *job = jobs[i];
        prompt_begins |= job->count == job->prompt_count && job->computed == job->accounting.cached_tokens;
        needed |= job->kind == JOB_MTP_LOGITS;
    }
    uint64_t trial = engine->account.trial;
    if (!needed) drafter_account_review(&engine->account, prompt_begins);
    if (engine->account.trial != trial) engine->acceptance = acceptance_initial();
    return !needed && engine->account.suspended;
}

/* A chunk of a long pass that began without the drafter has no hidden states for it. */
void speculation_prepare(struct engine *engine) {
    const struct scheduler *scheduler = &engine->scheduler;
    if (!engine->drafting.drafter.kind) return;
    engine->drafting.active = !scheduler->batch[0].skips_drafter &&
                              !speculation_skips_drafter(engine, scheduler->batch_jobs, scheduler->batch_count);
    for (int i = 0; i < scheduler->batch_count; i++) {
        scheduler->batch[i].skips_drafter = !engine->drafting.active;
        charge_rows(engine, scheduler->batch_jobs[i], &scheduler->batch[i]);
    }
    drafting_prepare(engine);
}

static void score_model_draft(struct engine *engine, struct job *job, int32_t token, bool verified) {
    struct model_drafts *model = &job->speculation.model;
    if (model->hits == model->list.count) return;
    bool hit = model->list.ids[model->hits] == token;
    float confidence = model->confidences[model->hits];
    acceptance_record(&job->speculation.acceptance, model->hits, confidence, hit, OWN_MEMORY);
    acceptance_record(&engine->acceptance, model->hits, confidence, hit, SHARED_MEMORY);
    if (hit && verified) drafter_account_add_gain(&engine->account, plain_share(engine), true);
    model->hits += hit;
    if (!hit) model->list.count = model->hits;
    /* The last draft was never the drafter's input. */
    if (model->hits < model->list.count && model->known_until) model->known_until++;
}

void speculation_observe(struct engine *engine, int index, int row, int32_t token) {
    struct job *job = engine->scheduler.batch_jobs[index];
    const struct batch_sequence *sequence = &engine->scheduler.batch[index];
    int draft = row - (sequence->count - sequence->outputs);
    ngram_observe(&job->speculation.ngram, &engine->ngram_acceptance, job->tokens, job->count);
    score_model_draft(engine, job, token, row + 1 < sequence->count && job->speculation.drafts[draft] == token);
    if (!engine->drafting.active) return;
    struct drafted_sequence *own = &engine->drafting.of_batch[index];
    own->kept = row + 1;
    own->known_until = job->speculation.model.known_until;
    own->tokens[row + 1] = token;
}

int engine_max_drafts(const struct engine *engine) {
    const struct engine_setup *setup = &engine->setup;
    if (!setup->ngram && !engine->drafting.drafter.kind) return 0;
    return (int)min64(setup->draft_tokens ? setup->draft_tokens : MAX_DRAFTS, setup->capacity->chunk - 1);
}

static int max_drafts_of(const struct engine *engine, const struct job *job) {
    bool repeatable = job_is_repeatable(job);
    if ((job->sampling.mask && !job->guide.sends_drafts) || (repeatable && engine->setup.repeats_without_drafts))
        return 0;
    int max = repeatable && !engine->setup.on_gpus ? MAX_EXACT_DRAFTS : MAX_DRAFTS;
    return (int)min64(min64(max, engine_max_drafts(engine)), job->limit - job->count - 1);
}

void speculation_set_drafts(struct engine *engine, struct job *job, const int32_t *ids, int count) {
    if (count) count = (int)max64(kv_cache_extend(&engine->scheduler.cache, job, job->count + count) - job->count, 0);
    memcpy(job->speculation.drafts, ids, count * sizeof *ids);
    job->speculation.count = count;
}

static struct draft_depth best_depth(const struct engine *engine, const float *chances, int count,
                                     struct drafting_price price) {
    if (engine->setup.draft_tokens) return (struct draft_depth){count, count > 0};
    return draft_cost_best_depth(&engine->draft_cost, engine->scheduler.batch_count, chances, count, price);
}

static struct draft_depth depth_of(const struct engine *engine, const struct draft_list *list) {
    return best_depth(engine, list->chances, list->count, (struct drafting_price){0});
}

/* How many drafts the drafter may make for a job whose proposal is from n-grams. It stops when it is unsure. */
static int drafts_wanted(struct engine *engine, struct job *job, int max_drafts, bool plain) {
    struct speculation *own = &job->speculation;
    const struct drafter *drafter = &engine->drafting.drafter;
    double pass = engine->draft_cost.drafter_pass;
    if (drafter->kind == DRAFTER_BLOCK) max_drafts = (int)min64(max_drafts, drafter->block_drafts);
    if (engine->setup.draft_tokens || !max_drafts) return max_drafts;
    if (own->trial != engine->account.trial) own->acceptance = engine->acceptance, own->trial = engine->account.trial;
    float chances[MAX_DRAFTS];
    for (int i = 0; i < max_drafts; i++) chances[i] = own->acceptance.by_depth[i > 0];
    int passes = drafter->kind == DRAFTER_BLOCK ? 1 : drafter->parallel ? 2 : 0; /* for any number of drafts */
    struct draft_depth depth = best_depth(engine, chances, max_drafts,
                                          (struct drafting_price){.fixed = passes * pass, .each = passes ? 0 : pass});
    struct draft_depth by_ngram = depth_of(engine, &own->proposal);
    if (!plain && depth.tokens && depth.gain > by_ngram.gain) return (int)min64(depth.tokens + 2, max_drafts);
    if (++own->unprobed * PROBING_SHARE < pass) return 0;
    own->unprobed = 0;
    return 1;
}

/* Cuts `wanted` to what the drafter has pages and a whole context for. */
static int reserve_drafts(struct engine *engine, int index, int wanted) {
    const struct drafter *drafter = &engine->drafting.drafter;
    int last = engine->scheduler.batch_jobs[index]->count - 1;
    if (!wanted || engine->drafting.of_batch[index].first >= last) return 0;
    if (drafter->kind == DRAFTER_BLOCK)
        return drafter->block_rows <= engine->setup.capacity->chunk &&
                       drafting_reserve(engine, index, last + drafter->block_rows)
                   ? wanted
                   : 0;
    while (wanted && !drafting_reserve(engine, index, last + wanted)) wanted--;
    return wanted;
}

/* Whether the pass has given the job of this sequence a token. */
static bool has_new_token(const struct engine *engine, int index) {
    const struct job *job = engine->scheduler.batch_jobs[index];
    return job && job->kind == JOB_GENERATE && engine->scheduler.batch[index].outputs && !job->cancelled &&
           !job->scheduling.missed_mask;
}

static void plan_drafts(struct engine *engine, int index, bool plain) {
    struct job *job = engine->scheduler.batch_jobs[index];
    struct speculation *own = &job->speculation;
    int max_drafts = max_drafts_of(engine, job);
    own->proposal.count = engine->setup.ngram ? ngram_propose(&own->ngram, job->tokens, job->count, max_drafts,
                                                              own->proposal.ids, own->proposal.chances)
                                              : 0;
    if (!engine->drafting.active) return;
    int wanted = reserve_drafts(engine, index, drafts_wanted(engine, job, max_drafts, plain));
    engine->drafting.of_batch[index].wanted = wanted;
    if (wanted) own->model = (struct model_drafts){.known_until = job->count};
}

/* A block drafter's logits are those of the block after the whole prompt. */
static void plan_drafter_logits(struct engine *engine, int index) {
    struct job *job = engine->scheduler.batch_jobs[index];
    struct drafted_sequence *own = &engine->drafting.of_batch[index];
    const char *cause = NULL;
    if (job->cancelled) return;
    if (own->shift || own->first > own->main.position)
        cause = "other requests have taken the drafter's window pages; try again when fewer run";
    else if (engine->drafting.drafter.kind == DRAFTER_BLOCK && job->computed >= job_goal(job) &&
             !(own->wanted = reserve_drafts(engine, index, engine->drafting.drafter.block_drafts)))
        cause = "the drafter's block does not fit after the prompt; shorten the prompt, or raise --ctx, "
                "--cache-tokens or --chunk";
    if (cause) engine_deliver(engine, job, &(struct report){.ending = ENDING_PASS_FAILED, .cause = cause});
}

static void choose_drafts(struct engine *engine, int index, bool plain) {
    struct job *job = engine->scheduler.batch_jobs[index];
    struct speculation *own = &job->speculation;
    struct draft_depth depth = depth_of(engine, &own->proposal);
    if (engine->drafting.active && engine->drafting.of_batch[index].wanted) {
        struct draft_depth by_model = depth_of(engine, &own->model.list);
        if (by_model.gain >= depth.gain) own->proposal = own->model.list, depth = by_model;
    }
    speculation_set_drafts(engine, job, own->proposal.ids, plain ? 0 : depth.tokens);
    guide_ask(engine, job, plain ? 0 : max_drafts_of(engine, job));
}

bool speculation_propose(struct engine *engine, struct error *error) {
    const struct scheduler *scheduler = &engine->scheduler;
    bool plain = !engine->setup.draft_tokens && draft_cost_wants_baseline(&engine->draft_cost, scheduler->batch_count);
    for (int i = 0; i < scheduler->batch_count; i++) {
        if (has_new_token(engine, i))
            plan_drafts(engine, i, plain);
        else if (scheduler->batch_jobs[i] && scheduler->batch_jobs[i]->kind == JOB_MTP_LOGITS)
            plan_drafter_logits(engine, i);
    }
    if (engine->drafting.active && !drafting_run(engine, error)) return false;
    for (int i = 0; i < scheduler->batch_count; i++)
        if (has_new_token(engine, i)) choose_drafts(engine, i, plain);
    return true;
}
