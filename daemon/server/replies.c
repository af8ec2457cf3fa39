/* Errors and the engine's reports as replies. */
#include "daemon/server/replies.h"

#include <stdio.h>
#include <stdlib.h>

#include "kernels/arithmetic.h"

bool reply_pack(Kmoe__Reply *reply, uint64_t id, bool last, zmq_msg_t *message) {
    reply->version = KMOE__VERSION__VERSION_CURRENT;
    reply->id = id;
    reply->last = last;
    if (zmq_msg_init_size(message, kmoe__reply__get_packed_size(reply))) return false;
    kmoe__reply__pack(reply, zmq_msg_data(message));
    return true;
}

bool reply_error(uint64_t id, Kmoe__Error__Code code, const char *text, enum departure departure, zmq_msg_t *message) {
    Kmoe__Error error = KMOE__ERROR__INIT;
    error.code = code;
    error.message = (char *)text;
    error.fatal = departure == DEPARTURE_FAILED && code == KMOE__ERROR__CODE__INTERNAL;
    error.stays_down = departure == DEPARTURE_STOPPED && code == KMOE__ERROR__CODE__STOPPING;
    Kmoe__Reply reply = KMOE__REPLY__INIT;
    reply.body_case = KMOE__REPLY__BODY_ERROR;
    reply.error = &error;
    return reply_pack(&reply, id, true, message);
}

static bool reply_job_error(uint64_t id, Kmoe__Error__Code code, const char *text, zmq_msg_t *message) {
    return reply_error(id, code, text, DEPARTURE_NONE, message);
}

bool reply_cancelled(uint64_t id, bool found, zmq_msg_t *message) {
    Kmoe__Cancelled cancelled = KMOE__CANCELLED__INIT;
    cancelled.found = found;
    Kmoe__Reply reply = KMOE__REPLY__INIT;
    reply.body_case = KMOE__REPLY__BODY_CANCELLED;
    reply.cancelled = &cancelled;
    return reply_pack(&reply, id, true, message);
}

bool reply_guided(uint64_t id, bool found, zmq_msg_t *message) {
    Kmoe__Guided guided = KMOE__GUIDED__INIT;
    guided.found = found;
    Kmoe__Reply reply = KMOE__REPLY__INIT;
    reply.body_case = KMOE__REPLY__BODY_GUIDED;
    reply.guided = &guided;
    return reply_pack(&reply, id, true, message);
}

bool reply_progress(uint64_t id, const struct job *job, zmq_msg_t *message) {
    Kmoe__Progress progress = KMOE__PROGRESS__INIT;
    progress.queued = !job->running;
    progress.computed_tokens = min64(max64(job->computed, job->reached), job->prompt_count);
    Kmoe__Reply reply = KMOE__REPLY__INIT;
    reply.body_case = KMOE__REPLY__BODY_PROGRESS;
    reply.progress = &progress;
    return reply_pack(&reply, id, false, message);
}

/* A Token message with all that it points to. */
struct token_message {
    Kmoe__Token token;
    Kmoe__Alternative alternatives[MAX_ALTERNATIVES];
    Kmoe__Alternative *pointers[MAX_ALTERNATIVES];
};

static Kmoe__Token *fill_token(struct token_message *message, const struct sampled_token *token) {
    kmoe__token__init(&message->token);
    message->token.id = token->id;
    message->token.logprob = token->logprob;
    message->token.n_top = token->alternative_count;
    message->token.top = message->pointers;
    for (int i = 0; i < token->alternative_count; i++) {
        Kmoe__Alternative *alternative = message->pointers[i] = &message->alternatives[i];
        kmoe__alternative__init(alternative);
        alternative->id = token->alternatives[i].id;
        alternative->logprob = token->alternatives[i].logprob;
    }
    return &message->token;
}

/* `usage` is NULL in all but the last reply. */
static bool reply_generated(uint64_t id, const struct job *job, const struct report *report, Kmoe__Usage *usage,
                            zmq_msg_t *message) {
    bool stopped = report->ending == ENDING_STOP;
    struct token_message storage;
    Kmoe__Token *token = fill_token(&storage, stopped ? report->stop_token : report->tokens);
    Kmoe__Generated generated = KMOE__GENERATED__INIT;
    generated.cached_tokens = job->accounting.cached_tokens;
    generated.usage = usage;
    if (stopped) {
        generated.finish_reason = KMOE__GENERATED__FINISH_REASON__STOP;
        generated.stop_token = token;
    } else {
        if (usage) generated.finish_reason = KMOE__GENERATED__FINISH_REASON__LENGTH;
        generated.n_tokens = 1;
        generated.tokens = &token;
    }
    Kmoe__Reply reply = KMOE__REPLY__INIT;
    reply.body_case = KMOE__REPLY__BODY_GENERATED;
    reply.generated = &generated;
    return reply_pack(&reply, id, usage, message);
}

static bool reply_proposal(uint64_t id, const struct job *job, const struct guide_question *question,
                           zmq_msg_t *message) {
    Kmoe__Proposal proposal = KMOE__PROPOSAL__INIT;
    proposal.n_ids = proposal.n_chances = min64(question->proposal->count, question->max_drafts);
    proposal.ids = (int32_t *)question->proposal->ids;
    proposal.chances = (float *)question->proposal->chances;
    proposal.max_drafts = question->max_drafts;
    proposal.min_chance = question->min_chance;
    Kmoe__Generated generated = KMOE__GENERATED__INIT;
    generated.cached_tokens = job->accounting.cached_tokens;
    generated.proposal = &proposal;
    Kmoe__Reply reply = KMOE__REPLY__INIT;
    reply.body_case = KMOE__REPLY__BODY_GENERATED;
    reply.generated = &generated;
    return reply_pack(&reply, id, false, message);
}

static bool reply_logits(uint64_t id, const struct report *report, Kmoe__Usage *usage, zmq_msg_t *message) {
    Kmoe__Logits logits = KMOE__LOGITS__INIT;
    logits.position = report->position;
    logits.rows = report->rows;
    logits.vocabulary = report->vocabulary;
    logits.values.len = sizeof(float) * report->rows * report->vocabulary;
    logits.values.data = (uint8_t *)report->logits;
    logits.usage = usage;
    Kmoe__Reply reply = KMOE__REPLY__INIT;
    reply.body_case = KMOE__REPLY__BODY_LOGITS;
    reply.logits = &logits;
    return reply_pack(&reply, id, usage, message);
}

static bool reply_scores(uint64_t id, const struct report *report, Kmoe__Usage *usage, zmq_msg_t *message) {
    struct token_message *storage = reallocarray(NULL, report->token_count, sizeof *storage);
    Kmoe__Scores scores = KMOE__SCORES__INIT;
    scores.position = report->position;
    scores.n_tokens = report->token_count;
    scores.tokens = calloc(report->token_count, sizeof(Kmoe__Token *));
    scores.usage = usage;
    Kmoe__Reply reply = KMOE__REPLY__INIT;
    reply.body_case = KMOE__REPLY__BODY_SCORES;
    reply.scores = &scores;
    bool ok = storage && scores.tokens;
    for (int i = 0; ok && i < report->token_count; i++) scores.tokens[i] = fill_token(&storage[i], &report->tokens[i]);
    ok = ok && reply_pack(&reply, id, usage, message);
    free(storage);
    free(scores.tokens);
    return ok;
}

static bool reply_not_finite(uint64_t id, int position, zmq_msg_t *message) {
    char text[256];
    snprintf(text, sizeof text,
             "the model computed a NaN or an infinity in the logits at position %d; its weights may be damaged, so "
             "compare the files' checksums with the publisher's",
             position);
    return reply_job_error(id, KMOE__ERROR__CODE__NOT_FINITE, text, message);
}

bool reply_report(uint64_t id, const struct job *job, const struct report *report, zmq_msg_t *message) {
    switch (report->ending) {
    case ENDING_CANCELLED:
        return reply_job_error(id, KMOE__ERROR__CODE__CANCELLED, "the request was cancelled", message);
    case ENDING_NOT_FINITE:
        return reply_not_finite(id, report->position, message);
    case ENDING_ALL_BANNED:
        return reply_job_error(
            id, KMOE__ERROR__CODE__INVALID_ARGUMENT,
            job->sampling.mask ? "the mask, with logit_bias, allows no token" : "logit_bias bans every token", message);
    case ENDING_PASS_FAILED:
        return reply_job_error(id, KMOE__ERROR__CODE__INTERNAL, report->cause, message);
    case ENDING_NONE:
        if (report->question) return reply_proposal(id, job, report->question, message);
        if (!report->token_count && !report->rows) return reply_progress(id, job, message);
        break;
    case ENDING_LENGTH:
    case ENDING_STOP:
        break;
    }
    Kmoe__Usage usage = KMOE__USAGE__INIT;
    usage.prompt_tokens = report->usage.prompt_tokens;
    usage.cached_tokens = report->usage.cached_tokens;
    usage.generated_tokens = report->usage.generated_tokens;
    usage.drafted_tokens = report->usage.drafted_tokens;
    usage.accepted_tokens = report->usage.accepted_tokens;
    usage.queue_seconds = report->usage.queue_seconds;
    usage.prefill_seconds = report->usage.prefill_seconds;
    usage.decode_seconds = report->usage.decode_seconds;
    Kmoe__Usage *final = report->ending == ENDING_NONE ? NULL : &usage;
    if (job->kind == JOB_GENERATE) return reply_generated(id, job, report, final, message);
    return (job->kind == JOB_SCORE ? reply_scores : reply_logits)(id, report, final, message);
}
