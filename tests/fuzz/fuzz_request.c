/* A client's message, up to the job that the engine would get. */
#include <math.h>

#include "daemon/server/requests.h"
#include "tests/fuzz/trials.h"

enum { VOCABULARY = 100, CONTEXT = 64 };

static bool are_ids(const int32_t *ids, int count) {
    for (int i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= VOCABULARY) return false;
    return true;
}

static void check_job(const struct job *job) {
    require(job->prompt_count >= 1 && job->prompt_count <= job->limit && job->limit <= CONTEXT + 1);
    require(job->next_output >= 0 && job->next_output < job->prompt_count);
    require(are_ids(job->tokens, job->prompt_count) && are_ids(job->stop_ids, job->stop_count));
    const struct sampling *sampling = &job->sampling;
    require(isfinite(sampling->temperature) && sampling->top_k >= 0 && sampling->alternatives <= MAX_ALTERNATIVES);
    for (int i = 0; i < sampling->bias_count; i++)
        require(are_ids(&sampling->biases[i].id, 1) && !isnan(sampling->biases[i].bias));
}

/* For a job that has asked for two drafts. */
static bool try_guide(const Kmoe__GuideRequest *request, const struct daemon_status *info, struct refusal *refusal) {
    uint8_t masks[3][(VOCABULARY + 7) / 8];
    struct job job = {.sampling.mask = masks[0], .guide = {.sends_drafts = true, .max_drafts = 2}};
    if (!request_take_guide(request, info, &job, refusal)) return false;
    require(job.guide.count <= job.guide.max_drafts && are_ids(job.guide.drafts, job.guide.count));
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const struct daemon_status info = {.ready = true,
                                       .vocabulary = &(struct vocabulary){.eos_count = 1, .eos_ids = &(int32_t){2}},
                                       .description =
                                           &(struct description){.vocabulary = VOCABULARY, .context = CONTEXT},
                                       .plan = &(struct plan){.capacity.context = CONTEXT}};
    Kmoe__Request *request;
    struct refusal refusal = {0};
    struct job *job = NULL;
    bool ok = request_decode(data, size, &request, &refusal);
    if (ok && (request->body_case == KMOE__REQUEST__BODY_GENERATE || request->body_case == KMOE__REQUEST__BODY_LOGITS ||
               request->body_case == KMOE__REQUEST__BODY_SCORE)) {
        ok = request_make_job(request, &info, &job, &refusal);
        if (ok) check_job(job);
    }
    if (ok && request->body_case == KMOE__REQUEST__BODY_GUIDE) ok = try_guide(request->guide, &info, &refusal);
    require(ok || (refusal.code && refusal.error.message[0]));
    if (job) job_destroy(job);
    request_free(request);
    return 0;
}
