/* The requests that run the model: generate, logits and score. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/generate.h"

enum { MAX_ALTERNATIVES = 64, MAX_GUIDED_DRAFTS = 16 };

/* The options of the first release end here. */
#define MIN_OPTIONS_SIZE (offsetof(struct kmoe_generate_options, stop_ids) + sizeof(const int32_t *))

struct stream {
    kmoe_token_callback *on_token;
    kmoe_row_callback *on_row;
    void *context;
    size_t position; /* the next that is due */
};

static enum kmoe_result cancelled(struct kmoe *client) {
    return connection_fail(client, KMOE_CANCELLED, "the request was cancelled");
}

static enum kmoe_result incomplete(struct kmoe *client) {
    return connection_fail(client, KMOE_FAILED, "the daemon's reply does not cover what was asked for");
}

static enum kmoe_result deliver_tokens(struct kmoe *client, struct stream *stream, Kmoe__Token **tokens, size_t count) {
    for (size_t i = 0; i < count; i++, stream->position++) {
        int32_t ids[MAX_ALTERNATIVES];
        float logprobs[MAX_ALTERNATIVES];
        struct kmoe_token token = {tokens[i]->id, tokens[i]->logprob, 0, ids, logprobs};
        for (; token.top_count < tokens[i]->n_top && token.top_count < MAX_ALTERNATIVES; token.top_count++) {
            ids[token.top_count] = tokens[i]->top[token.top_count]->id;
            logprobs[token.top_count] = tokens[i]->top[token.top_count]->logprob;
        }
        if (!stream->on_token(stream->context, &token)) return cancelled(client);
    }
    return KMOE_OK;
}

/* `proposal` is NULL if the daemon wants no drafts. */
static enum kmoe_result send_masks(struct kmoe *client, struct generate_stream *stream,
                                   const Kmoe__Proposal *proposal) {
    const struct kmoe_generate_options *options = stream->options;
    size_t size = stream->mask.len;
    int32_t ids[MAX_GUIDED_DRAFTS];
    struct kmoe_drafts drafts = {
        .mask_size = size, .next_mask = stream->mask.data, .ids = ids, .masks = stream->mask.data + size};
    if (proposal) {
        drafts.proposed_count = proposal->n_ids < proposal->n_chances ? proposal->n_ids : proposal->n_chances;
        drafts.proposed_ids = proposal->ids;
        drafts.proposed_chances = proposal->chances;
        drafts.max_count = proposal->max_drafts < stream->max_drafts ? proposal->max_drafts : stream->max_drafts;
        drafts.min_chance = proposal->min_chance;
    }
    size_t max = drafts.max_count;
    memset(drafts.masks, 0, max * size);
    if (!options->guide(stream->context, stream->mask.data, size) || (max && !options->draft(stream->context, &drafts)))
        return cancelled(client);
    if (drafts.count > max)
        return connection_fail(client, KMOE_INVALID_ARGUMENT, "the draft callback gave %zu drafts; give at most %zu",
                               drafts.count, max);

    Kmoe__GuidedDraft messages[MAX_GUIDED_DRAFTS], *pointers[MAX_GUIDED_DRAFTS];
    for (size_t i = 0; i < drafts.count; i++) {
        kmoe__guided_draft__init(pointers[i] = &messages[i]);
        messages[i].id = ids[i];
        messages[i].mask = (ProtobufCBinaryData){size, stream->mask.data + (i + 1) * size};
    }
    Kmoe__GuideRequest body = KMOE__GUIDE_REQUEST__INIT;
    body.id = stream->id;
    body.mask = stream->mask;
    body.n_drafts = drafts.count;
    body.drafts = pointers;
    Kmoe__Request request = KMOE__REQUEST__INIT;
    request.body_case = KMOE__REQUEST__BODY_GUIDE;
    request.guide = &body;
    return connection_send(client, &request);
}

enum kmoe_result generate_take(struct kmoe *client, struct generate_stream *stream, const Kmoe__Reply *reply) {
    if (reply->last && reply->id) stream->id = 0;
    if (reply->body_case == KMOE__REPLY__BODY_ERROR) return connection_error(client, reply->error);
    if (reply->body_case == KMOE__REPLY__BODY_PROGRESS) {
        kmoe_progress_callback *on_progress = stream->options->on_progress;
        bool wanted =
            !on_progress || on_progress(stream->context, reply->progress->queued, reply->progress->computed_tokens);
        return wanted ? KMOE_OK : cancelled(client);
    }
    if (reply->body_case != KMOE__REPLY__BODY_GENERATED) return reply->last ? incomplete(client) : KMOE_OK;
    const Kmoe__Generated *generated = reply->generated;
    const Kmoe__Usage *usage = generated->usage ? generated->usage : &(Kmoe__Usage)KMOE__USAGE__INIT;
    stream->outcome = (struct kmoe_outcome){
        .finish = (enum kmoe_finish)generated->finish_reason,
        .stop_id = generated->stop_token ? generated->stop_token->id : -1,
        .prompt_tokens = usage->prompt_tokens,
        .cached_tokens = generated->usage ? usage->cached_tokens : generated->cached_tokens,
        .generated_tokens = usage->generated_tokens,
        .queue_seconds = usage->queue_seconds,
        .prefill_seconds = usage->prefill_seconds,
        .decode_seconds = usage->decode_seconds,
        .drafted_tokens = usage->drafted_tokens,
        .accepted_tokens = usage->accepted_tokens,
    };
    struct stream tokens = {.on_token = stream->on_token, .context = stream->context};
    enum kmoe_result result = deliver_tokens(client, &tokens, generated->tokens, generated->n_tokens);
    if (result) return result;
    if (reply->last) return stream->outcome.finish ? KMOE_OK : incomplete(client);
    bool due = stream->max_drafts ? generated->proposal != NULL : stream->mask.len > 0;
    return due ? send_masks(client, stream, generated->proposal) : KMOE_OK;
}

/* `biases` has a message for each of the options' biases. */
static enum kmoe_result send_generate(struct kmoe *client, struct generate_stream *stream, const int32_t *tokens,
                                      size_t count, Kmoe__LogitBias **biases) {
    const struct kmoe_generate_options *options = stream->options;
    Kmoe__Sampling sampling = KMOE__SAMPLING__INIT;
    sampling.temperature = options->temperature;
    sampling.top_k = options->top_k;
    sampling.top_p = options->top_p;
    sampling.min_p = options->min_p;
    sampling.repetition_penalty = options->repetition_penalty;
    sampling.presence_penalty = options->presence_penalty;
    sampling.frequency_penalty = options->frequency_penalty;
    sampling.n_logit_bias = options->bias_count;
    sampling.logit_bias = biases;
    sampling.seed = options->seed;
    if (options->seeded) sampling.randomness_case = KMOE__SAMPLING__RANDOMNESS_SEED;

    Kmoe__GenerateRequest body = KMOE__GENERATE_REQUEST__INIT;
    body.n_tokens = count;
    body.tokens = (int32_t *)tokens;
    body.max_tokens = options->max_tokens;
    body.sampling = &sampling;
    body.n_stop_ids = options->stop_count;
    body.stop_ids = (int32_t *)options->stop_ids;
    body.ignore_eos = options->ignore_eos;
    body.logprobs = options->logprobs;
    body.top_logprobs = options->top_logprobs;
    body.mask = stream->mask;
    body.guide_drafts = stream->max_drafts > 0;

    Kmoe__Request request = KMOE__REQUEST__INIT;
    request.body_case = KMOE__REQUEST__BODY_GENERATE;
    request.generate = &body;
    enum kmoe_result result = connection_send(client, &request);
    if (!result) stream->id = request.id;
    return result;
}

static enum kmoe_result first_mask(struct kmoe *client, struct generate_stream *stream, uint32_t vocabulary) {
    /* A daemon that does not know its vocabulary says why when it gets the request. */
    size_t size = vocabulary ? (vocabulary + 7) / 8 : 1;
    stream->mask = (ProtobufCBinaryData){size, calloc(size, 1 + stream->max_drafts)};
    if (!stream->mask.data) return connection_fail(client, KMOE_FAILED, "out of memory");
    return stream->options->guide(stream->context, stream->mask.data, size) ? KMOE_OK : cancelled(client);
}

enum kmoe_result generate_start(struct kmoe *client, struct generate_stream *stream, const int32_t *tokens,
                                size_t count, uint32_t vocabulary, uint32_t guided_drafts) {
    const struct kmoe_generate_options *options = stream->options;
    Kmoe__LogitBias *biases = calloc(options->bias_count + 1, sizeof *biases);
    Kmoe__LogitBias **pointers = calloc(options->bias_count + 1, sizeof(Kmoe__LogitBias *));
    enum kmoe_result result = biases && pointers ? KMOE_OK : connection_fail(client, KMOE_FAILED, "out of memory");
    for (size_t i = 0; !result && i < options->bias_count; i++) {
        pointers[i] = &biases[i];
        kmoe__logit_bias__init(&biases[i]);
        biases[i].id = options->bias_ids[i];
        biases[i].bias = options->biases[i];
    }
    if (options->guide && options->draft)
        stream->max_drafts = guided_drafts < MAX_GUIDED_DRAFTS ? guided_drafts : MAX_GUIDED_DRAFTS;
    if (!result && options->guide) result = first_mask(client, stream, vocabulary);
    if (!result) result = send_generate(client, stream, tokens, count, pointers);
    free(pointers);
    free(biases);
    return result;
}

void generate_close(struct kmoe *client, struct generate_stream *stream) {
    if (stream->id) connection_cancel(client, stream->id);
    free(stream->mask.data);
    stream->id = 0;
    stream->mask = (ProtobufCBinaryData){0};
}

enum kmoe_result kmoe_generate(struct kmoe *client, const int32_t *tokens, size_t count,
                               const struct kmoe_generate_options *options, kmoe_token_callback *on_token,
                               void *context, const struct kmoe_outcome **outcome) {
    struct kmoe_generate_options full = {0};
    if (options && (options->size < MIN_OPTIONS_SIZE || options->size > sizeof full))
        return connection_fail(client, KMOE_INVALID_ARGUMENT,
                               "the options' size is %zu; set it to sizeof(struct kmoe_generate_options), and use a "
                               "libkmoe no older than its header",
                               options->size);
    if (options) memcpy(&full, options, options->size);

    struct generate_stream stream = {.options = &full, .on_token = on_token, .context = context};
    const Kmoe__Status *status = NULL;
    enum kmoe_result result = full.guide ? connection_status(client, &status) : connection_ensure(client);
    if (!result)
        result = generate_start(client, &stream, tokens, count, status && status->model ? status->model->vocabulary : 0,
                                status && status->kernels ? status->kernels->guided_drafts : 0);
    while (!result && stream.id) {
        Kmoe__Reply *reply;
        result = connection_receive(client, &reply);
        if (!result && (!reply->id || reply->id == stream.id)) result = generate_take(client, &stream, reply);
        kmoe__reply__free_unpacked(reply, NULL);
    }
    generate_close(client, &stream);
    connection_flush(client);
    client->outcome = stream.outcome;
    if (!result && outcome) *outcome = &client->outcome;
    return result;
}

static enum kmoe_result handle_logits(struct kmoe *client, const Kmoe__Reply *reply, void *context) {
    struct stream *stream = context;
    const Kmoe__Logits *logits = reply->logits;
    size_t width = logits->vocabulary;
    if (!logits->rows) return KMOE_OK;
    if (!width || logits->position != stream->position || logits->values.len / sizeof(float) != logits->rows * width)
        return incomplete(client);
    const float *rows = (const float *)logits->values.data; /* [rows][width], aligned by malloc */
    for (size_t row = 0; row < logits->rows; row++)
        if (!stream->on_row(stream->context, stream->position++, rows + row * width, width)) return cancelled(client);
    return KMOE_OK;
}

enum kmoe_result kmoe_logits(struct kmoe *client, const int32_t *tokens, size_t count, bool last_only,
                             kmoe_row_callback *on_row, void *context) {
    Kmoe__LogitsRequest body = KMOE__LOGITS_REQUEST__INIT;
    body.n_tokens = count;
    body.tokens = (int32_t *)tokens;
    body.last_only = last_only;
    Kmoe__Request request = KMOE__REQUEST__INIT;
    request.body_case = KMOE__REQUEST__BODY_LOGITS;
    request.logits = &body;
    struct stream stream = {.on_row = on_row, .context = context, .position = last_only ? count - 1 : 0};
    enum kmoe_result result = connection_stream(client, &request, KMOE__REPLY__BODY_LOGITS, handle_logits, &stream);
    return !result && stream.position != count ? incomplete(client) : result;
}

static enum kmoe_result handle_scores(struct kmoe *client, const Kmoe__Reply *reply, void *stream) {
    return deliver_tokens(client, stream, reply->scores->tokens, reply->scores->n_tokens);
}

enum kmoe_result kmoe_score(struct kmoe *client, const int32_t *tokens, size_t count, size_t first,
                            kmoe_token_callback *on_token, void *context) {
    return connection_score(client, tokens, count, first, 0, on_token, context);
}

enum kmoe_result connection_score(struct kmoe *client, const int32_t *tokens, size_t count, size_t first,
                                  uint32_t top_logprobs, kmoe_token_callback *on_token, void *context) {
    if (first < 1 || first >= count)
        return connection_fail(client, KMOE_INVALID_ARGUMENT,
                               "cannot score %zu tokens from position %zu: one must come before it, and one at it",
                               count, first);
    Kmoe__ScoreRequest body = KMOE__SCORE_REQUEST__INIT;
    body.n_tokens = count;
    body.tokens = (int32_t *)tokens;
    body.first = (uint32_t)first;
    body.top_logprobs = top_logprobs;
    Kmoe__Request request = KMOE__REQUEST__INIT;
    request.body_case = KMOE__REQUEST__BODY_SCORE;
    request.score = &body;
    struct stream stream = {.on_token = on_token, .context = context, .position = first};
    enum kmoe_result result = connection_stream(client, &request, KMOE__REPLY__BODY_SCORES, handle_scores, &stream);
    return !result && stream.position != count ? incomplete(client) : result;
}
