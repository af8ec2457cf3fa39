/* The requests that run the model: generate, logits and score. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "client/lib/generate.h"
#include "proto/support/clock.h"

enum { MAX_ALTERNATIVES = 64, MAX_GUIDED_DRAFTS = 16 };

/* The options of the first release end here. */
#define MIN_OPTIONS_SIZE (offsetof(struct kmoe_generate_options, stop_ids) + sizeof(const int32_t *))

struct stream {
    kmoe_token_callback *on_token;
    kmoe_row_callback *on_row;
    void *context;
    size_t position;  /* the next that is due */
    size_t delivered; /* rows before this position came from an earlier daemon */
};

static enum kmoe_result cancelled(struct kmoe *client) {
    return connection_fail(client, KMOE_CANCELLED, "the request was cancelled");
}

static enum kmoe_result out_of_memory(struct kmoe *client) {
    return connection_fail(client, KMOE_FAILED, "out of memory");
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

static bool fill_mask(struct generate_stream *stream) {
    stream->masked_count = stream->reply_count;
    return stream->options->guide(stream->context, stream->mask.data, stream->mask.len);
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
    if (!fill_mask(stream) || (max && !options->draft(stream->context, &drafts))) return cancelled(client);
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

static bool keep_tokens(struct generate_stream *stream, const Kmoe__Generated *generated) {
    if (stream->first_token == 0) stream->first_token = clock_seconds();
    size_t count = stream->reply_count + generated->n_tokens;
    if (count > stream->reply_room) {
        int32_t *grown = reallocarray(stream->reply, 2 * count, sizeof *grown);
        if (!grown) return false;
        stream->reply = grown;
        stream->reply_room = 2 * count;
    }
    for (size_t i = 0; i < generated->n_tokens; i++) stream->reply[stream->reply_count++] = generated->tokens[i]->id;
    return true;
}

static void note_outcome(struct generate_stream *stream, const Kmoe__Generated *generated) {
    const Kmoe__Usage *usage = generated->usage ? generated->usage : &(Kmoe__Usage)KMOE__USAGE__INIT;
    uint32_t cached_tokens = generated->usage ? usage->cached_tokens : generated->cached_tokens;
    stream->outcome = (struct kmoe_outcome){
        .finish = (enum kmoe_finish)generated->finish_reason,
        .stop_id = generated->stop_token ? generated->stop_token->id : -1,
        .prompt_tokens = usage->prompt_tokens,
        .cached_tokens = MIN(cached_tokens, stream->max_cached),
        .generated_tokens = usage->generated_tokens,
        .queue_seconds = stream->resumed ? 0 : usage->queue_seconds,
        .prefill_seconds = stream->resumed ? stream->first_token - stream->began : usage->prefill_seconds,
        .decode_seconds = stream->resumed ? clock_seconds() - stream->first_token : usage->decode_seconds,
        .drafted_tokens = usage->drafted_tokens,
        .accepted_tokens = usage->accepted_tokens,
    };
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
    if (client->restart.wait > 0 && !keep_tokens(stream, generated)) return out_of_memory(client);
    note_outcome(stream, generated);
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
    body.reply_tokens = (uint32_t)stream->reply_count;
    body.system_tokens = stream->branch_points.system_tokens;
    body.lasting_tokens = stream->branch_points.lasting_tokens;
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

/* Asks for all that the stream does not have yet. */
static enum kmoe_result ask_for_reply(struct kmoe *client, struct generate_stream *stream) {
    const struct kmoe_generate_options *options = stream->options;
    size_t count = stream->prompt_count + stream->reply_count;
    Kmoe__LogitBias *biases = calloc(options->bias_count + 1, sizeof *biases);
    Kmoe__LogitBias **pointers = calloc(options->bias_count + 1, sizeof(Kmoe__LogitBias *));
    int32_t *joined = stream->reply_count ? calloc(count, sizeof *joined) : NULL;
    enum kmoe_result result = biases && pointers && (joined || !stream->reply_count) ? KMOE_OK : out_of_memory(client);
    for (size_t i = 0; !result && i < options->bias_count; i++) {
        pointers[i] = &biases[i];
        kmoe__logit_bias__init(&biases[i]);
        biases[i].id = options->bias_ids[i];
        biases[i].bias = options->biases[i];
    }
    if (joined) {
        memcpy(joined, stream->prompt, stream->prompt_count * sizeof *joined);
        memcpy(joined + stream->prompt_count, stream->reply, stream->reply_count * sizeof *joined);
    }
    if (!result) result = send_generate(client, stream, joined ? joined : stream->prompt, count, pointers);
    free(joined);
    free(pointers);
    free(biases);
    return result;
}

static enum kmoe_result first_mask(struct kmoe *client, struct generate_stream *stream, uint32_t vocabulary) {
    /* A daemon that does not know its vocabulary says why when it gets the request. */
    size_t size = vocabulary ? (vocabulary + 7) / 8 : 1;
    stream->mask = (ProtobufCBinaryData){size, calloc(size, 1 + stream->max_drafts)};
    if (!stream->mask.data) return out_of_memory(client);
    return fill_mask(stream) ? KMOE_OK : cancelled(client);
}

enum kmoe_result generate_start(struct kmoe *client, struct generate_stream *stream, const int32_t *tokens,
                                size_t count, uint32_t vocabulary, uint32_t guided_drafts) {
    const struct kmoe_generate_options *options = stream->options;
    stream->prompt = tokens;
    stream->prompt_count = count;
    stream->max_cached = UINT32_MAX;
    stream->began = clock_seconds();
    if (options->guide && options->draft) stream->max_drafts = MIN(guided_drafts, MAX_GUIDED_DRAFTS);
    enum kmoe_result result = options->guide ? first_mask(client, stream, vocabulary) : KMOE_OK;
    return result ? result : ask_for_reply(client, stream);
}

enum kmoe_result generate_resume(struct kmoe *client, struct generate_stream *stream) {
    const Kmoe__Kernels *kernels = client->status_reply->status->kernels;
    stream->resumed = true;
    stream->max_drafts = MIN(stream->max_drafts, kernels ? kernels->guided_drafts : 0);
    if (stream->reply_count) stream->max_cached = stream->outcome.cached_tokens;
    /* With drafts, tokens come before the proposal that asks for their mask. */
    if (stream->mask.len && stream->masked_count != stream->reply_count && !fill_mask(stream)) return cancelled(client);
    return ask_for_reply(client, stream);
}

void generate_close(struct kmoe *client, struct generate_stream *stream) {
    if (stream->id) connection_cancel(client, stream->id);
    free(stream->mask.data);
    stream->id = 0;
    stream->mask = (ProtobufCBinaryData){0};
    free(stream->reply);
    stream->reply = NULL;
    stream->reply_count = stream->reply_room = 0;
}

static bool tell_queued(void *context) {
    const struct generate_stream *stream = context;
    return !stream->options->on_progress || stream->options->on_progress(stream->context, true, 0);
}

static enum kmoe_result read_to_end(struct kmoe *client, struct generate_stream *stream) {
    enum kmoe_result result = KMOE_OK;
    while (!result && stream->id) {
        Kmoe__Reply *reply;
        result = connection_receive(client, &reply);
        if (!result && (!reply->id || reply->id == stream->id)) result = generate_take(client, stream, reply);
        kmoe__reply__free_unpacked(reply, NULL);
    }
    return result;
}

/* `sent` is the result of generate_start. */
static enum kmoe_result read_through_restarts(struct kmoe *client, struct generate_stream *stream,
                                              enum kmoe_result sent) {
    for (;; sent = generate_resume(client, stream)) {
        enum kmoe_result result = sent ? sent : read_to_end(client, stream);
        if (!restart_is_due(client, result)) return result;
        stream->id = 0;
        if ((result = restart_await(client, tell_queued, stream))) return result;
    }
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
    enum kmoe_result result =
        full.guide || client->restart.wait > 0 ? restart_begin(client, &status) : connection_ensure(client);
    if (!result) {
        result = generate_start(client, &stream, tokens, count, status && status->model ? status->model->vocabulary : 0,
                                status && status->kernels ? status->kernels->guided_drafts : 0);
        result = read_through_restarts(client, &stream, result);
    }
    generate_close(client, &stream);
    connection_flush(client);
    client->outcome = stream.outcome;
    if (!result && outcome) *outcome = &client->outcome;
    return result;
}

/* connection_stream. After a restart, scores go on where they were. Logits start again, and are passed over up to
 * there.
 */
static enum kmoe_result stream_through_restarts(struct kmoe *client, Kmoe__Request *request, Kmoe__Reply__BodyCase body,
                                                reply_handler *handle, struct stream *stream) {
    const Kmoe__Status *status;
    enum kmoe_result result = client->restart.wait > 0 ? restart_begin(client, &status) : KMOE_OK;
    size_t first = stream->position;
    while (!result && restart_is_due(client, result = connection_stream(client, request, body, handle, stream))) {
        result = restart_await(client, NULL, NULL);
        if (body == KMOE__REPLY__BODY_SCORES) {
            request->score->first = (uint32_t)stream->position;
        } else {
            stream->delivered = MAX(stream->delivered, stream->position);
            stream->position = first;
        }
    }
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
    for (size_t row = 0; row < logits->rows; row++, stream->position++)
        if (stream->position >= stream->delivered &&
            !stream->on_row(stream->context, stream->position, rows + row * width, width))
            return cancelled(client);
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
    enum kmoe_result result =
        stream_through_restarts(client, &request, KMOE__REPLY__BODY_LOGITS, handle_logits, &stream);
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
    enum kmoe_result result =
        stream_through_restarts(client, &request, KMOE__REPLY__BODY_SCORES, handle_scores, &stream);
    return !result && stream.position != count ? incomplete(client) : result;
}
