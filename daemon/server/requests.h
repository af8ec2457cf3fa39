/* From a client's bytes to a checked request, and from that to a job. */
#pragma once

#include "daemon/server/daemon_status.h"
#include "proto/kmoe.pb-c.h"

enum { MAX_STOP_IDS = 1024 };

struct refusal {
    Kmoe__Error__Code code;
    struct error error;
};

#define refuse(refusal, name, ...) ((refusal)->code = KMOE__ERROR__CODE__##name, fail(&(refusal)->error, __VA_ARGS__))

/* Decodes a request of this version, with a body and no unknown field. Whatever the result, `*request` is NULL or
 * holds the id, and is for request_free. */
bool request_decode(const void *bytes, size_t size, Kmoe__Request **request, struct refusal *refusal);
void request_free(Kmoe__Request *request);

/* Checks masks and drafts, and copies them to a job that awaits them. */
bool request_take_guide(const Kmoe__GuideRequest *request, const struct daemon_status *info, struct job *job,
                        struct refusal *refusal);

/* The job for a generate, logits or score request, with every value checked against the model. */
bool request_make_job(const Kmoe__Request *request, const struct daemon_status *info, struct job **job,
                      struct refusal *refusal);
