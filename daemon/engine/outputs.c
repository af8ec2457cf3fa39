/* From a pass's logits to reports. */
#include <math.h>
#include <string.h>

#include "daemon/engine/state.h"
#include "proto/support/clock.h"

static void deliver_fault(struct engine *engine, struct job *job, enum sample_result result, int position) {
    enum ending ending = result == SAMPLE_ALL_BANNED ? ENDING_ALL_BANNED : ENDING_NOT_FINITE;
    engine_deliver(engine, job, &(struct report){.ending = ending, .position = position});
}

static bool is_stop(const struct job *job, int32_t id) {
    for (int i = 0; i < job->stop_count; i++)
        if (job->stop_ids[i] == id) return true;
    return false;
}

/* False if the mask has not come: the last row is then computed again when it has. */
static bool take_mask(struct engine *engine, struct job *job) {
    job->scheduling.missed_mask = job->awaits_mask;
    if (job->scheduling.missed_mask) job->computed = job->count - 1;
    if (!job->scheduling.missed_mask && job->count > job->prompt_count) engine_count_tokens(engine, 0, 0, 1);
    return !job->scheduling.missed_mask;
}

/* Each token is sampled just as it would be without drafts. A draft that turns out to be that token has only saved the
 * pass for the row after it, so the reply does not depend on the drafts. */
static bool report_tokens(struct engine *engine, int index, int output, struct error *error) {
    struct job *job = engine->scheduler.batch_jobs[index];
    const struct batch_sequence *sequence = &engine->scheduler.batch[index];
    int drafts = sequence->outputs - 1;
    if (job->sampling.mask && !take_mask(engine, job)) return true;
    job->accounting.drafted_tokens += drafts;
    if (drafts) engine_count_tokens(engine, drafts, 0, 0);
    if (job->sampling.mask) drafts = guide_masked_drafts(job, drafts);
    struct sampling sampling = job->sampling;
    for (int i = 0;; i++) {
        if (sampling.mask) sampling.mask = job->sampling.mask + i * ceil_div(engine->setup.vocabulary, 8);
        float *logits = model_logits(engine->setup.model, output + i, error);
        if (!logits) return false;
        struct sampled_token token;
        struct token_history history = {job->tokens, job->prompt_count, job->count};
        enum sample_result result = sampler_choose(engine->sampler, &sampling, &history, logits, &token);
        job->computed = job->count;
        if (job->accounting.first_token == 0) job->accounting.first_token = clock_seconds();
        if (result != SAMPLE_OK) return deliver_fault(engine, job, result, job->next_output), true;

        struct report report = {.position = job->count, .token_count = 1, .tokens = &token};
        bool stops = is_stop(job, token.id), accepted = !stops && i < drafts && token.id == job->speculation.drafts[i];
        job->next_output = job->count;
        job->tokens[job->count++] = token.id;
        speculation_observe(engine, index, sequence->count - sequence->outputs + i, token.id);
        job->count -= stops;
        job->accounting.accepted_tokens += accepted;
        if (accepted) engine_count_tokens(engine, 0, 1, 1);
        if (job->count == job->limit) report.ending = ENDING_LENGTH;
        if (stops) report = (struct report){.ending = ENDING_STOP, .stop_token = &token};
        job->guide.due = job->guide.sends_drafts;
        if (sampling.mask && !report.ending && !job->guide.due)
            job->scheduling.mask_asked = clock_seconds(), job->awaits_mask = true;
        engine_deliver(engine, job, &report);
        if (!accepted) return true; /* no draft is of the last token, so an accepted one ends no job */
    }
}

/* Puts the logits of the job's next output into a report of rows or of scores. */
static enum sample_result add_output(struct engine *engine, const struct job *job, const float *logits,
                                     struct report *report) {
    int vocabulary = engine->setup.vocabulary;
    if (job->kind == JOB_SCORE)
        return sampler_score(engine->sampler, logits, job->tokens[job->next_output + 1], job->sampling.alternatives,
                             &engine->scores[report->token_count++]);
    memcpy(engine->rows + (int64_t)report->rows++ * vocabulary, logits, vocabulary * sizeof *logits);
    return isfinite(engine->setup.kernels->maximum(logits, vocabulary)) ? SAMPLE_OK : SAMPLE_NOT_FINITE;
}

bool outputs_report_rows(struct engine *engine, struct job *job, int output, int count, struct error *error) {
    const struct report empty = {
        .tokens = engine->scores, .logits = engine->rows, .vocabulary = engine->setup.vocabulary};
    struct report report = empty;
    int end = job_goal(job) + (job->kind == JOB_MTP_LOGITS ? engine->drafting.drafter.block_drafts : 0);
    for (int i = 0; i < count && !job->cancelled; i++) {
        const float *logits = job->kind == JOB_MTP_LOGITS ? drafting_reported_logits(engine, job, output + i, error)
                                                          : model_logits(engine->setup.model, output + i, error);
        if (!logits) return false;
        if (!report.rows && !report.token_count) report.position = job->next_output + (job->kind == JOB_SCORE);
        enum sample_result result = add_output(engine, job, logits, &report);
        if (result != SAMPLE_OK) {
            deliver_fault(engine, job, result, job->next_output);
            break;
        }
        if (++job->next_output == end) report.ending = ENDING_LENGTH;
        if (i + 1 < count && report.rows < engine->report_rows && report.token_count < REPORT_SCORES) continue;
        engine_deliver(engine, job, &report);
        report = empty;
    }
    return true;
}

bool outputs_report(struct engine *engine, struct error *error) {
    const struct scheduler *scheduler = &engine->scheduler;
    for (int i = 0, output = 0; i < scheduler->batch_count; output += scheduler->batch[i++].outputs) {
        struct job *job = scheduler->batch_jobs[i];
        const struct batch_sequence *sequence = &scheduler->batch[i];
        job->computed = (int)min64(sequence->position + sequence->count, job->count);
        if (job->cancelled) continue;
        if (!sequence->outputs)
            engine_deliver(engine, job, &(struct report){0});
        else if (job->kind == JOB_GENERATE ? !report_tokens(engine, i, output, error)
                                           : !outputs_report_rows(engine, job, output, sequence->outputs, error))
            return false;
    }
    return true;
}
