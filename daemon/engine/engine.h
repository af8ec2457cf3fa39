/* Runs jobs on a model, several in each pass. One thread, the model's, calls engine_wait and engine_step; any thread
 * may call the rest. */
#pragma once

#include "daemon/engine/job.h"
#include "daemon/model/model.h"

struct engine;

struct engine_statistics {
    int running, waiting;
    uint64_t finished;
    int used_pages;
    uint64_t passes, prefill_tokens, decode_tokens;
    double prefill_seconds, decode_seconds;
};

struct engine *engine_create(struct model *model, const struct capacity *capacity, int vocabulary,
                             const struct cpu_kernels *kernels, struct error *error);

/* Ends each job that is left as cancelled. No other thread may still use the engine. */
void engine_destroy(struct engine *engine);

/* The job's tokens are within the vocabulary, and those that it will compute fit the context. */
void engine_submit(struct engine *engine, struct job *job);

/* Call it after changing a job's `cancelled` or `paused`. */
void engine_wake(struct engine *engine);

/* Cuts short the pass in progress, and makes engine_wait return false. */
void engine_stop(struct engine *engine);

struct engine_statistics engine_statistics(struct engine *engine);

/* Sleeps until there may be something to do. False once the engine has been stopped. */
bool engine_wait(struct engine *engine);

/* At most one forward pass, and its reports. After a failure the model is of no more use. */
bool engine_step(struct engine *engine, struct error *error);
