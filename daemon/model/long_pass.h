/* What the two orders of a long pass share: layer by layer, and as a pipeline of chunks. */
#pragma once

#include "daemon/model/expert_streaming.h"
#include "daemon/model/moe.h"
#include "daemon/model/wavefront.h"

/* A chunk as one device's thread sees it. */
struct chunk_view {
    struct pass pass;
    struct dispatch dispatch;
    struct message arriving; /* the residual stream, on its way to the next layer; it has no mailbox otherwise */
    struct message handoffs[HANDOFFS]; /* likewise, in a pipeline */
    bool has_step;                     /* the GPU has it in the chunk's rows */
};

struct long_chunk {
    struct batch_sequence sequence;
    struct state_save saves[MAX_STATE_SAVES + 1];
    struct step_buffer step;
    struct boxes boxes;
    struct activations activations[MAX_DEVICES];
    struct chunk_view view[MAX_DEVICES];
};

struct long_pass {
    struct long_chunk *chunks; /* [max_chunks] */
    int max_chunks;
    char *host_rows;
    struct wave_item *items; /* [2 * max_chunks * layers] */
    int *lag;                /* [layers] */

    struct streamed_pass shape; /* of what is left; `chunks` is 0 while there is no long pass */
    int done;                   /* in a pipeline: chunks */

    /* One run. */
    long_pass_callback goes_on;
    void *context;
    atomic_int stop_layer; /* the first that the host has not admitted */
    bool lacks_rows;       /* of an n-gram table */
    struct error rows_error;
};

/* long_pass.c. A thread works on a chunk between the first two. */
struct chunk_view *long_pass_enter(const struct pass *thread, int chunk);
void long_pass_leave(struct pass *thread, const struct chunk_view *view);
/* On every thread: whether the run goes on with this layer. The host asks the engine once `previous` has come. */
bool long_pass_admit(struct pass *thread, int layer, struct message previous);

/* pipeline.c. A pass_program for a `struct long_pass`. To the engine, its chunks are the layers. */
void pipeline_run_chunks(struct pass *thread, void *context);
/* Fetches a chunk from its mailboxes. */
void pipeline_resume(struct pass *pass, const struct chunk_view *view);
