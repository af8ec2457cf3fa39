/* From a client's bytes to a checked request, and from that to a job. */
#include "daemon/server/requests.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/server/shares.h"
#include "kernels/arithmetic.h"
#include "proto/support/clock.h"

/* Two bytes on the wire can become a hundred in memory, so decoding has a budget of its own. */
enum { DECODING_BYTES = 96 << 20, ALLOCATION_OVERHEAD = 32 };

static void *allocate_within(void *budget, size_t size) {
    int64_t *left = budget;
    *left -= (int64_t)size + ALLOCATION_OVERHEAD;
    return *left < 0 ? NULL : malloc(size);
}

static void release(void *budget, void *pointer) {
    (void)budget;
    free(pointer);
}

void request_free(Kmoe__Request *request) {
    if (request) kmoe__request__free_unpacked(request, &(ProtobufCAllocator){.free = release});
}

static bool check_known(const ProtobufCMessage *message, struct refusal *refusal) {
    if (!message || !message->n_unknown_fields) return true;
    return refuse(refusal, UNSUPPORTED, "kmoed " KMOE_VERSION " does not know field %u of %s; update the daemon",
                  message->unknown_fields[0].tag, message->descriptor->short_name);
}

static bool check_all_known(const Kmoe__Request *request, struct refusal *refusal) {
    if (!check_known(&request->base, refusal)) return false;
    if (request->body_case == KMOE__REQUEST__BODY__NOT_SET)
        return refuse(refusal, MALFORMED, "the request has no body");
    /* The bodies share one pointer, and each begins with its base. */
    if (!check_known((const ProtobufCMessage *)request->status, refusal)) return false;
    for (size_t i = 0; request->body_case == KMOE__REQUEST__BODY_GUIDE && i < request->guide->n_drafts; i++)
        if (!check_known(&request->guide->drafts[i]->base, refusal)) return false;
    if (request->body_case != KMOE__REQUEST__BODY_GENERATE || !request->generate->sampling) return true;
    const Kmoe__Sampling *sampling = request->generate->sampling;
    for (size_t i = 0; i < sampling->n_logit_bias; i++)
        if (!check_known(&sampling->logit_bias[i]->base, refusal)) return false;
    return check_known(&sampling->base, refusal);
}

bool request_decode(const void *bytes, size_t size, Kmoe__Request **request, struct refusal *refusal) {
    int64_t budget = DECODING_BYTES;
    *request = kmoe__request__unpack(&(ProtobufCAllocator){allocate_within, release, &budget}, size, bytes);
    if (budget < 0) return refuse(refusal, MALFORMED, "the request has too many parts to decode");
    if (!*request) return refuse(refusal, MALFORMED, "the message is not a Request of kmoe.proto");
    if ((*request)->version != KMOE__VERSION__VERSION_CURRENT)
        return refuse(refusal, WRONG_VERSION,
                      "the request has protocol version %u, and kmoed " KMOE_VERSION " speaks version %d",
                      (*request)->version, KMOE__VERSION__VERSION_CURRENT);
    return check_all_known(*request, refusal);
}

static bool check_ids(const char *field, const int32_t *ids, size_t count, const struct daemon_status *info,
                      struct refusal *refusal) {
    int vocabulary = (int)info->description->vocabulary;
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= vocabulary)
            return refuse(refusal, INVALID_ARGUMENT, "%s holds the id %d, and this model's ids go from 0 to %d", field,
                          ids[i], vocabulary - 1);
    return true;
}

static bool check_prompt(const int32_t *tokens, size_t count, const struct daemon_status *info,
                         struct refusal *refusal) {
    int context = info->plan->capacity.context;
    if (!count) return refuse(refusal, INVALID_ARGUMENT, "the prompt is empty; it needs at least one token");
    if (count > (size_t)context)
        return refuse(refusal, CONTEXT_EXCEEDED,
                      "the prompt has %zu tokens, and the context length is %d; shorten it%s", count, context,
                      context < info->description->context ? ", or start kmoed with a larger --ctx" : "");
    return check_ids("the prompt", tokens, count, info, refusal);
}

/* A NaN fails. */
static bool check_range(const char *field, double value, double min, double max, struct refusal *refusal) {
    if (value >= min && value <= max) return true;
    return refuse(refusal, INVALID_ARGUMENT, "%s is %.7g, and must be from %.7g to %.7g", field, value, min, max);
}

/* The bounds are far beyond any use, and keep finite logits finite. */
static bool check_sampling(const Kmoe__Sampling *sampling, const struct daemon_status *info, struct refusal *refusal) {
    if (sampling->n_logit_bias > (size_t)info->description->vocabulary)
        return refuse(refusal, INVALID_ARGUMENT, "logit_bias has %zu entries, more than the model's %d ids",
                      sampling->n_logit_bias, (int)info->description->vocabulary);
    for (size_t i = 0; i < sampling->n_logit_bias; i++) {
        const Kmoe__LogitBias *entry = sampling->logit_bias[i];
        if (!check_ids("logit_bias", &entry->id, 1, info, refusal)) return false;
        if (entry->bias != -INFINITY && !check_range("a finite logit_bias", entry->bias, -1e12, 1e12, refusal))
            return false;
    }
    return check_range("temperature", sampling->temperature, 0, 1e6, refusal) &&
           check_range("top_p", sampling->top_p, 0, 1, refusal) &&
           check_range("min_p", sampling->min_p, 0, 1, refusal) &&
           (sampling->repetition_penalty == 0 ||
            check_range("repetition_penalty", sampling->repetition_penalty, 1e-6, 1e6, refusal)) &&
           check_range("presence_penalty", sampling->presence_penalty, -1e6, 1e6, refusal) &&
           check_range("frequency_penalty", sampling->frequency_penalty, -1e6, 1e6, refusal);
}

static void copy_sampling(const Kmoe__Sampling *from, struct sampling *to) {
    to->temperature = from->temperature;
    to->top_k = (int)min64(from->top_k, INT32_MAX);
    to->top_p = from->top_p;
    to->min_p = from->min_p;
    to->repetition_penalty = from->repetition_penalty;
    to->presence_penalty = from->presence_penalty;
    to->frequency_penalty = from->frequency_penalty;
    for (size_t i = 0; i < from->n_logit_bias; i++)
        to->biases[i] = (struct logit_bias){from->logit_bias[i]->id, from->logit_bias[i]->bias};
    to->seed = from->seed;
    to->seeded = from->randomness_case == KMOE__SAMPLING__RANDOMNESS_SEED;
    if (!to->seeded) arc4random_buf(&to->seed, sizeof to->seed);
}

static bool made(const struct job *job, struct refusal *refusal) {
    return job || refuse(refusal, INTERNAL, "the daemon is out of memory");
}

static bool check_mask(ProtobufCBinaryData mask, const struct daemon_status *info, struct refusal *refusal) {
    int vocabulary = (int)info->description->vocabulary, size = (int)ceil_div(vocabulary, 8);
    return mask.len == (size_t)size ||
           refuse(refusal, INVALID_ARGUMENT, "the mask has %zu bytes, and this model's %d ids need %d", mask.len,
                  vocabulary, size);
}

bool request_take_guide(const Kmoe__GuideRequest *request, const struct daemon_status *info, struct job *job,
                        struct refusal *refusal) {
    size_t size = request->mask.len;
    if (!check_mask(request->mask, info, refusal)) return false;
    if (request->n_drafts && !job->guide.sends_drafts)
        return refuse(refusal, INVALID_ARGUMENT, "drafts came with a mask; set guide_drafts in the request for that");
    if (request->n_drafts > (size_t)job->guide.max_drafts)
        return refuse(refusal, INVALID_ARGUMENT,
                      "%zu drafts came with a mask; send at most the proposal's max_drafts, %d", request->n_drafts,
                      job->guide.max_drafts);
    memcpy(job->sampling.mask, request->mask.data, size);
    for (size_t i = 0; i < request->n_drafts; i++) {
        const Kmoe__GuidedDraft *draft = request->drafts[i];
        if (!check_ids("a draft", &draft->id, 1, info, refusal) || !check_mask(draft->mask, info, refusal))
            return false;
        job->guide.drafts[i] = draft->id;
        memcpy(job->sampling.mask + (i + 1) * size, draft->mask.data, size);
    }
    job->guide.count = (int)request->n_drafts;
    job->guide.answered = clock_seconds();
    return true;
}

static bool copy_mask(ProtobufCBinaryData mask, struct job **job, struct refusal *refusal) {
    if (((*job)->sampling.mask = malloc(mask.len * (1 + (*job)->guide.sends_drafts * MAX_DRAFTS)))) {
        memcpy((*job)->sampling.mask, mask.data, mask.len);
    } else {
        job_destroy(*job);
        *job = NULL;
    }
    return made(*job, refusal);
}

static bool make_generate(const Kmoe__GenerateRequest *request, const struct daemon_status *info, struct job **result,
                          struct refusal *refusal) {
    static const Kmoe__Sampling greedy = KMOE__SAMPLING__INIT;
    const Kmoe__Sampling *sampling = request->sampling ? request->sampling : &greedy;
    if (!check_prompt(request->tokens, request->n_tokens, info, refusal) || !check_sampling(sampling, info, refusal) ||
        !check_range("top_logprobs", request->top_logprobs, 0, MAX_ALTERNATIVES, refusal) ||
        !check_range("the number of stop_ids", (double)request->n_stop_ids, 0, MAX_STOP_IDS, refusal) ||
        !check_range("system_tokens", request->system_tokens, 0, (double)request->n_tokens, refusal) ||
        !check_range("lasting_tokens", request->lasting_tokens, 0, (double)request->n_tokens, refusal) ||
        !check_range("mask_timeout_seconds", request->mask_timeout_seconds, 0, 600, refusal) ||
        (request->mask.len && !check_mask(request->mask, info, refusal)) ||
        !check_ids("stop_ids", request->stop_ids, request->n_stop_ids, info, refusal))
        return false;

    if (request->guide_drafts && !request->mask.len)
        return refuse(refusal, INVALID_ARGUMENT, "guide_drafts is set without a mask; send the first mask with it");

    uint32_t earlier = request->reply_tokens;
    if (earlier >= request->n_tokens || (request->max_tokens && earlier >= request->max_tokens))
        return refuse(refusal, INVALID_ARGUMENT,
                      "reply_tokens is %u; it must be below both the number of tokens and max_tokens", earlier);

    /* A reply's last token is never computed, so even a prompt that fills the context gets one. */
    int count = (int)request->n_tokens, stops = (int)request->n_stop_ids;
    int64_t room = max64(info->plan->capacity.context - count, 1);
    int limit = count + (int)(request->max_tokens ? min64(request->max_tokens - earlier, room) : room);
    int eos_count = request->ignore_eos ? 0 : info->vocabulary->eos_count;
    struct job *job = *result =
        job_create(JOB_GENERATE, request->tokens, count, limit, (int)sampling->n_logit_bias, stops + eos_count);
    if (!made(job, refusal)) return false;
    job->prompt_count -= (int)earlier; /* the job is then like one that was preempted */
    job->system_tokens = (int)request->system_tokens;
    job->lasting_tokens = (int)request->lasting_tokens;
    for (int i = 0; i < stops; i++) job->stop_ids[i] = request->stop_ids[i];
    for (int i = 0; i < eos_count; i++) job->stop_ids[stops + i] = info->vocabulary->eos_ids[i];
    copy_sampling(sampling, &job->sampling);
    job->sampling.logprobs = request->logprobs || request->top_logprobs;
    job->sampling.alternatives = (int)request->top_logprobs;
    job->guide.sends_drafts = request->guide_drafts;
    return !request->mask.len || copy_mask(request->mask, result, refusal);
}

static bool make_logits(const Kmoe__LogitsRequest *request, const struct daemon_status *info, struct job **job,
                        struct refusal *refusal) {
    if (!check_prompt(request->tokens, request->n_tokens, info, refusal)) return false;
    int count = (int)request->n_tokens;
    if (request->draft && !info->mtp_layer)
        return refuse(refusal, UNSUPPORTED,
                      "the daemon has no MTP layer or other drafter: name one with --draft-model, unless --speculation "
                      "leaves it out");
    if (request->draft && count < 2) return refuse(refusal, INVALID_ARGUMENT, "draft logits need at least two tokens");
    *job = job_create(request->draft ? JOB_MTP_LOGITS : JOB_LOGITS, request->tokens, count, count, 0, 0);
    if (!made(*job, refusal)) return false;
    (*job)->next_output = request->last_only ? job_goal(*job) - 1 : 0;
    return true;
}

static bool make_score(const Kmoe__ScoreRequest *request, const struct daemon_status *info, struct job **job,
                       struct refusal *refusal) {
    if (request->n_tokens < 2)
        return refuse(refusal, INVALID_ARGUMENT, "scoring needs at least two tokens, since nothing predicts the first");
    int count = (int)request->n_tokens;
    if (!check_prompt(request->tokens, request->n_tokens, info, refusal) ||
        !check_range("first", request->first, 0, count - 1, refusal) ||
        !check_range("top_logprobs", request->top_logprobs, 0, MAX_ALTERNATIVES, refusal))
        return false;
    *job = job_create(JOB_SCORE, request->tokens, count, count, 0, 0);
    if (!made(*job, refusal)) return false;
    (*job)->next_output = (int)max64(request->first, 1) - 1;
    (*job)->sampling.alternatives = (int)request->top_logprobs;
    return true;
}

bool request_make_job(const Kmoe__Request *request, const struct daemon_status *info, struct job **job,
                      struct refusal *refusal) {
    if (info->vocab_only)
        return refuse(refusal, UNSUPPORTED, "kmoed runs with --vocab-only and has no weights; start it without that");
    if (!info->ready) return refuse(refusal, NOT_READY, "the model is still loading; \"kmoe wait\" waits for it");
    size_t salt_bytes = request->cache_salt.len;
    if (!check_range("timeout_seconds", request->timeout_seconds, 0, 1e9, refusal) ||
        !check_range("the length of tenant", (double)request->tenant.len, 0, MAX_TENANT_BYTES, refusal) ||
        !check_range("the length of cache_salt", (double)salt_bytes, 0, MAX_SALT_BYTES, refusal))
        return false;
    bool ok = request->body_case == KMOE__REQUEST__BODY_GENERATE ? make_generate(request->generate, info, job, refusal)
              : request->body_case == KMOE__REQUEST__BODY_LOGITS ? make_logits(request->logits, info, job, refusal)
                                                                 : make_score(request->score, info, job, refusal);
    if (ok && salt_bytes) memcpy((*job)->salt.bytes, request->cache_salt.data, (*job)->salt.size = salt_bytes);
    return ok;
}
