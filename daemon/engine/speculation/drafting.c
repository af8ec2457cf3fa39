/* Runs the drafter. Its first pass adds the rows that the model has kept. An autoregressive one gives a first draft
 * there, and takes a pass for each further one, with the replies that still want more. P-EAGLE takes one for them all.
 */
#include <math.h>
#include <string.h>

#include "daemon/engine/state.h"
#include "proto/support/clock.h"

static float *full_logits(struct engine *engine, int output, int32_t previous, float *confidence, struct error *error) {
    const struct drafter *drafter = &engine->drafting.drafter;
    float *own = model_draft_logits(engine->setup.model, output, previous, confidence, error);
    if (!own || (!drafter->ids && drafter->vocabulary == engine->setup.vocabulary)) return own;
    float *full = engine->drafting.logits;
    for (int id = 0; id < engine->setup.vocabulary; id++) full[id] = -INFINITY;
    if (!drafter->ids) return memcpy(full, own, min64(drafter->vocabulary, engine->setup.vocabulary) * sizeof *own);
    for (int i = 0; i < drafter->vocabulary; i++) full[drafter->ids[i]] = own[i];
    return full;
}

const float *drafting_reported_logits(struct engine *engine, const struct job *job, int output, struct error *error) {
    int32_t *previous = &engine->drafting.previous;
    float confidence;
    if (job->next_output < job->count) *previous = job->tokens[min64(job->next_output + 1, job->count - 1)];
    const float *logits = full_logits(engine, output, *previous, &confidence, error);
    *previous = 0;
    for (int id = 0; logits && id < engine->setup.vocabulary; id++)
        if (logits[id] > logits[*previous]) *previous = id;
    return logits;
}

/* The draft is sampled as the token will be, with the same random numbers. So where the two distributions are close,
 * the two agree more often than the likeliest token would. Its probability stands in for a confidence head. */
static bool take_draft(struct engine *engine, struct job *job, int output, struct error *error) {
    struct model_drafts *own = &job->speculation.model;
    struct token_history history = {job->tokens, job->prompt_count, job->count + own->list.count};
    float confidence;
    float *logits = full_logits(engine, output, job->tokens[history.count - 1], &confidence, error);
    if (!logits) return false;
    struct sampling sampling = job->sampling;
    sampling.mask = NULL;
    sampling.logprobs = !engine->drafting.drafter.has_confidence;
    sampling.alternatives = 0;
    struct sampled_token token;
    bool sound = sampler_choose(engine->sampler, &sampling, &history, logits, &token) == SAMPLE_OK;
    int depth = own->list.count++;
    job->tokens[history.count] = own->list.ids[depth] = sound ? token.id : 0;
    own->confidences[depth] = !sound ? 0 : sampling.logprobs ? expf(token.logprob) : confidence;
    own->list.chances[depth] = acceptance_by_confidence(&job->speculation.acceptance, own->confidences[depth]);
    return true;
}

/* It stops early once the drafts so far make another too unlikely to pay for its row and its pass. */
static bool wants_more(const struct engine *engine, int index) {
    const struct job *job = engine->scheduler.batch_jobs[index];
    int wanted = engine->drafting.of_batch[index].wanted;
    if (!job || job->kind != JOB_GENERATE || !wanted || job->speculation.model.list.count >= wanted) return false;
    const struct draft_list *list = &job->speculation.model.list;
    if (engine->setup.draft_tokens || !list->count) return true;
    double chance = job->speculation.acceptance.by_depth[1];
    for (int i = 0; i < list->count; i++) chance *= list->chances[i];
    const struct drafter *drafter = &engine->drafting.drafter;
    bool takes_pass = drafter->kind == DRAFTER_AUTOREGRESSIVE && (!drafter->parallel || list->count == 1);
    return chance >= draft_cost_of_token(&engine->draft_cost, engine->scheduler.batch_count) +
                         takes_pass * engine->draft_cost.drafter_pass;
}

static bool take_outputs(struct engine *engine, int count, struct error *error) {
    struct drafting *drafting = &engine->drafting;
    for (int i = 0; i < engine->scheduler.batch_count; i++) drafting->of_batch[i].output = -1;
    for (int i = 0, output = 0; i < count; output += drafting->sequences[i++].outputs) {
        int index = drafting->members[i], outputs = drafting->sequences[i].outputs;
        struct job *job = engine->scheduler.batch_jobs[index];
        if (!outputs) continue;
        drafting->of_batch[index].output = output;
        if (job->kind != JOB_GENERATE && !outputs_report_rows(engine, job, output, outputs, error)) return false;
        for (int at = 0; at < outputs && wants_more(engine, index); at++)
            if (!take_draft(engine, job, output + at, error)) return false;
    }
    return true;
}

static struct batch_sequence *add_sequence(struct drafting *drafting, int *count, int index, const int32_t *tokens,
                                           int position) {
    const struct drafted_sequence *own = &drafting->of_batch[index];
    drafting->members[*count] = index;
    drafting->sequences[*count] = (struct batch_sequence){.tokens = tokens,
                                                          .count = 1,
                                                          .position = position - own->shift,
                                                          .pages = own->pages,
                                                          .window_pages = own->window_pages};
    return &drafting->sequences[(*count)++];
}

/* A recurrent drafter follows the whole of the model's pass, and so fills the same slots. */
static void mirror_states(struct drafted_sequence *own, struct batch_sequence *sequence) {
    sequence->count = own->main.position + own->main.count - own->first;
    sequence->state = own->main.state;
    sequence->saves = own->saves;
    for (int i = 0; i < own->main.save_count; i++)
        if (own->saves[i].end > own->first)
            own->saves[sequence->save_count++] =
                (struct state_save){own->saves[i].end - own->shift, own->saves[i].slot};
    own->main.save_count = sequence->save_count;
}

/* A plain model is a row behind, as it reads the new token in a row of its own. That comes along if there is room. */
static int fill_first_pass(struct engine *engine) {
    const struct scheduler *scheduler = &engine->scheduler;
    struct drafting *drafting = &engine->drafting;
    const struct drafter *drafter = &drafting->drafter;
    bool autoregressive = drafter->kind == DRAFTER_AUTOREGRESSIVE;
    int count = 0, room = scheduler->capacity.chunk;
    for (int i = 0; i < scheduler->batch_count; i++) room -= drafting->of_batch[i].kept;
    for (int i = 0; i < scheduler->batch_count; i++) {
        struct drafted_sequence *own = &drafting->of_batch[i];
        const struct job *job = scheduler->batch_jobs[i];
        int start = own->first, end = own->main.position + own->kept, outputs = autoregressive && own->wanted;
        drafting_mark_rows(engine, own, start, end);
        if (drafter->has_state) {
            outputs = 0;
        } else if (!drafter->reads_hidden) {
            start = (int)max64(start, min64(own->known_until, end));
            outputs = outputs && room-- > 0;
            end += outputs;
        }
        if (start >= end) continue;
        int row = start - own->main.position;
        struct batch_sequence *sequence =
            add_sequence(drafting, &count, i, own->tokens + row + (autoregressive && drafter->reads_hidden), start);
        sequence->count = end - start;
        sequence->source = own->source + row;
        sequence->outputs = outputs;
        if (job && job->kind == JOB_MTP_LOGITS && autoregressive)
            sequence->outputs = (int)max64(end - job->next_output, 0);
        if (drafter->has_state) mirror_states(own, sequence);
    }
    return count;
}

/* Drafts must not advance the state that the job goes on from, so they have a slot of their own. */
static void name_draft_states(struct engine *engine, int index, struct batch_sequence *sequence, bool first) {
    struct drafted_sequence *own = &engine->drafting.of_batch[index];
    int32_t spare = engine->setup.capacity->states + index;
    sequence->state = spare;
    for (int i = 0; first && i < own->main.save_count; i++)
        if (own->saves[i].end == sequence->position) sequence->state = own->saves[i].slot;
    own->saves[0] = (struct state_save){sequence->position + 1, spare};
    sequence->saves = own->saves;
    sequence->save_count = 1;
}

static int fill_next_pass(struct engine *engine) {
    struct drafting *drafting = &engine->drafting;
    int count = 0, max_rows = engine->setup.capacity->chunk / engine->scheduler.batch_count;
    for (int i = 0; i < engine->scheduler.batch_count; i++) {
        if (!wants_more(engine, i)) continue;
        const struct job *job = engine->scheduler.batch_jobs[i];
        int made = job->speculation.model.list.count, last = job->count - 1 + made;
        struct batch_sequence *sequence =
            add_sequence(drafting, &count, i, job->tokens + last, last - drafting->drafter.reads_hidden);
        if (drafting->drafter.parallel) sequence->count = (int)min64(drafting->of_batch[i].wanted - made, max_rows);
        sequence->outputs = sequence->count;
        sequence->source = drafting->of_batch[i].output;
        if (drafting->drafter.has_state) name_draft_states(engine, i, sequence, !made);
    }
    return count;
}

/* As many blocks as fit, from sequence `*next` of the batch on. */
static int fill_block_pass(struct engine *engine, int *next) {
    struct drafting *drafting = &engine->drafting;
    int count = 0, room = engine->setup.capacity->chunk / drafting->drafter.block_rows;
    for (; *next < engine->scheduler.batch_count && count < room; ++*next) {
        struct job *job = engine->scheduler.batch_jobs[*next];
        int wanted = drafting->of_batch[*next].wanted;
        if (!wanted) continue;
        add_sequence(drafting, &count, *next, job->tokens + job->count - 1, job->count - 1)->outputs = wanted;
        if (job->kind == JOB_MTP_LOGITS) job->next_output = job->count - 1;
    }
    return count;
}

/* After a first pass that failed, as at a stop. The model's rows in those pages are whole, and may go to the tiers. */
static void forget_rows(struct engine *engine) {
    const struct drafted_sequence *own = engine->drafting.of_batch, *end = own + engine->scheduler.batch_count;
    for (; own < end; own++)
        for (int page = (own->first - own->shift) / PAGE_TOKENS; page < own->page_count; page++)
            engine->scheduler.cache.drafter_ends[own->pages[page]] = 0;
}

bool drafting_run(struct engine *engine, struct error *error) {
    struct drafting *drafting = &engine->drafting;
    struct model *model = engine->setup.model;
    bool blocks = drafting->drafter.kind == DRAFTER_BLOCK;
    double start = clock_seconds();
    int count = fill_first_pass(engine), passes = 0;
    for (int i = 0; i < count; i++) passes |= drafting->sequences[i].outputs > 0;
    if (count && !model_draft(model, drafting->sequences, count, false, error)) return forget_rows(engine), false;
    if (count && !take_outputs(engine, count, error)) return false;
    for (int next = 0; (count = blocks ? fill_block_pass(engine, &next) : fill_next_pass(engine)); passes++) {
        bool done = blocks ? model_draft_block(model, drafting->sequences, count, error)
                           : model_draft(model, drafting->sequences, count, true, error);
        if (!done || !take_outputs(engine, count, error)) return false;
    }
    double seconds = clock_seconds() - start;
    if (passes) draft_cost_record_drafter(&engine->draft_cost, blocks ? 1 : passes, seconds);
    bool decode = true;
    for (int i = 0; i < engine->scheduler.batch_count; i++)
        decode &= drafting->of_batch[i].main.outputs == drafting->of_batch[i].main.count;
    seconds += model_take_upkeep_seconds(model);
    drafter_account_add_gain(&engine->account, -seconds, decode && engine->draft_cost.last_sequences);
    return true;
}
