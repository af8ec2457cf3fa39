/* What the parts of the forward pass share. */
#pragma once

#include <stdatomic.h>

#include "daemon/backend/gpu.h"
#include "daemon/model/model.h"
#include "daemon/model/vram_pool.h"

enum { NO_HOLDER = -1 };

/* A step, and its arrays to write. */
struct step_buffer {
    struct step step;
    void *memory;
    int32_t *token, *position, *first_page, *output_row, *pages, *window_pages;
    int32_t *state_from, *state_to;
    float *cos_sin;
    bool may_defer; /* all of its sequences allow expert deferral */
};

/* The mailboxes of one pass. With GPUs they are pinned, and without any they are NULL. */
struct boxes {
    struct mailbox *outbox[MAX_DEVICES];
    struct mailbox *handoff[HANDOFFS][MAX_DEVICES]; /* for the kinds that the model has */
    struct mailbox *pairs;                          /* from a GPU that experts are streamed to: each expert's tokens */
    struct mailbox *router_input, *predicted_pairs; /* with experts on disk; see disk_prefetch.c */
    struct mailbox *mask_row;                       /* if the drafter has one */
    struct mailbox **ngram; /* [slices][n-gram tables], so the host never waits for an empty one */
};

/* A pass in progress, as one thread sees it. Each device's thread runs the same code on a copy of its own, and skips
 * the other devices' operations. All must number the messages alike, so no message may depend on `self`. */
struct pass {
    struct model *model;
    const struct description *d;
    const struct plan *plan;
    const struct step *step;
    const struct boxes *boxes;
    const struct activations *activations[MAX_DEVICES];

    int self;       /* the device whose operations this thread runs */
    bool recording; /* they become a graph */
    bool stopped;   /* a wait has failed, so they no longer run */

    uint64_t ticket;                  /* of the latest message, in this pass or an earlier one */
    int device;                       /* where the residual stream is */
    int rows;                         /* in it */
    enum residual_kind residual;      /* of the pass's layers, and RESIDUAL_ADD once the head has read the streams */
    int holder[HANDOFFS];             /* the device that has the latest of each kind; NO_HOLDER for none yet */
    bool may_defer;                   /* as in the step's buffer */
    bool streams;                     /* streaming_plan has split its layers */
    bool deferring;                   /* the latest MoE layer has deferred some experts */
    bool skips_drafter;               /* no sequence wants hidden states for the drafter */
    bool masked;                      /* its rows are P-EAGLE's masks */
    const struct description *head;   /* whose head gives the logits: the model's or its drafter's */
    const struct weight *head_matrix; /* it has a row for each of them */
    const struct weight *output_norm;
    const struct weight *convolution_bases; /* with RESIDUAL_CONVOLVED: of the block under way */
    int first_logit, logit_count;
};

/* In a pass, the GPUs' threads write only its atomics and their own signals. */
struct model {
    struct model_setup setup;
    const struct description *d;
    const struct plan *plan;
    struct extents extents;
    struct backend *backend[MAX_DEVICES];       /* NULL for a GPU that the plan does not use */
    struct backend *gpu_backends[MAX_GPUS + 1]; /* the GPUs' backends, and then NULL */

    const struct gpu_module *gpu; /* NULL without GPUs */
    struct gpu_threads *threads;  /* likewise */
    char *record_staging;         /* pinned, for model_copy_record */
    struct mailbox **mailboxes;   /* all that are pinned */
    int mailbox_count;
    struct mailbox signal[MAX_DEVICES]; /* between threads */
    float *exported_logits;             /* pinned, if the head is on a GPU */
    struct vram_pool pool[MAX_DEVICES];
    struct vram_cache *vram_cache;  /* NULL if the cached experts are the plan's */
    struct miss_share *miss_shares; /* [layers], with GPUs */
    bool prefills;                  /* the latest vram_pool_prepare has named more than a few tokens of a sequence */
    bool decodes;                   /* or each that it named may be a reply with drafts, so the pass's hits count */
    struct graph_cache *graphs;     /* NULL without GPUs */

    struct step_buffer batch; /* of model_forward and model_forward_mtp */
    struct boxes boxes;       /* likewise */
    struct pass pass;         /* the host's. The GPUs' threads start from copies of it */

    struct streaming *streaming;   /* NULL if the plan streams no experts */
    struct batch_overlap *overlap; /* NULL if no step is ever split */
    struct long_pass *long_pass;   /* NULL if it has no long passes */
    struct block_memory *block;    /* NULL without a block drafter */

    /* The host's thread writes these. */
    bool *cpu_pairs, *deferred_pairs; /* [chunk][top_k]; see moe.h */

    /* With n-gram tables. */
    struct token_span *spans, *upcoming; /* [sequences]: this pass's tokens, and those of model_expect */
    int upcoming_count;

    double upkeep_seconds; /* see model_take_upkeep_seconds */
    _Atomic uint64_t layers_begun;
    atomic_bool failed; /* or interrupted */
    struct error error; /* set by the host's thread */
};

static inline bool device_runs(const struct pass *pass, int device) {
    return device == pass->self && !pass->stopped;
}

static inline struct backend *own_backend(const struct pass *pass) {
    return pass->model->backend[pass->self];
}

#define RUN(pass, device, operation, ...)                                                                              \
    (device_runs(pass, device) ? own_backend(pass)->operations->operation(own_backend(pass), ##__VA_ARGS__) : (void)0)

static inline const struct activations *activations_on(const struct pass *pass, int device) {
    return pass->activations[device];
}

static inline bool pass_keeps_rows(const struct pass *pass) {
    return description_keeps_rows(pass->d) && !pass->skips_drafter;
}

/* The rows that go from layer to layer, and the floats in one. */
static inline float *residual_rows(const struct pass *pass, int device) {
    const struct activations *a = activations_on(pass, device);
    if (pass->residual == RESIDUAL_CONVOLVED) return a->final; /* the features have gone to the KV cache */
    return pass->residual == RESIDUAL_ADD ? a->hidden : a->streams;
}

static inline int64_t residual_width(const struct pass *pass) {
    return residual_streams(pass->d, pass->residual) * pass->d->hidden;
}

/* pass.c. Runs the program on every device's thread, and waits until the GPUs are idle. */
typedef void (*pass_program)(struct pass *pass, void *context);
bool pass_run(struct model *model, pass_program program, void *context, struct error *error);
/* Moves the KV pages and experts that are due. pass_run begins with it, and reports an earlier call's failure. */
bool pass_settle(struct model *model);

/* One wait for another device. It starts as zeros. */
struct pass_wait {
    unsigned turns;
    double began;
};

/* One turn of a loop that waits: it spins at first, and then sleeps. False if the pass has failed. */
bool pass_pause(const struct pass *pass, struct pass_wait *wait);

/* forward.c. Begins a pass whose first layer is `layer`, and embeds its tokens. The head's norm is optional. */
void forward_begin(struct pass *pass, int layer, const struct weight *output_norm);
/* Its steps before the backend's `begin`, and after that. */
void forward_reset(struct pass *pass, int layer, const struct weight *output_norm);
void forward_embed(struct pass *pass);
void forward_embed_chunk(struct pass *pass); /* of a long pass */
/* With `for_outputs`, the other rows only go to the KV cache. False if no row is left, or the pass has failed. */
bool forward_layer(struct pass *pass, int layer, bool for_outputs);
/* Its steps before the MLP or the experts, and after them. The first is false if no row is left. */
bool forward_mixer(struct pass *pass, int layer, bool for_outputs);
void forward_end_layer(struct pass *pass, int layer);
/* Counts this share of the time since `began` as work for the drafter. */
void forward_count_upkeep(struct pass *pass, double began, double share);
/* With GPUs: estimates the drafter's share of a whole pass that started at `began`. */
void forward_estimate_upkeep(const struct pass *pass, double began);
/* The rest of a pass that has come to this layer, up to its first logits. */
void forward_from(struct pass *pass, int layer);
/* The last part of that, after the layers and any taps. */
void forward_finish(struct pass *pass);
/* The layers from `first` on. False if no row is left, or the pass has failed. */
bool forward_layers(struct pass *pass, int first);
/* The logits of the outputs from `first` on, as many as fit. */
void forward_head(struct pass *pass, int first);

/* mtp.c. After a pass's last layer, on the head's device: leaves its rows for the MTP layer's next pass. */
void mtp_keep_rows(struct pass *pass);
void mtp_run_pass(struct pass *pass);

/* taps.c. Adds the input of a layer to the drafter's features, if it is tapped. */
void taps_read_layer(struct pass *pass, int layer);
/* With taps, after a pass's last layer, on the head's device: leaves the features in `final`. */
void taps_finish(struct pass *pass);

/* eagle.c. `pass->d` is the drafter. */
void eagle_run_pass(struct pass *pass, int first_layer);

/* drafter.c. The pass_program of model_forward_mtp. A block drafter's runs blocks if the step has outputs, and
 * otherwise stores the features. */
void drafter_run_pass(struct pass *pass, void *unused);
/* Once in a pass: fills rows on its device with the drafter's mask row. */
void drafter_write_mask_rows(struct pass *pass, float *rows, int64_t count);

/* forward.c. One pass of the drafter, as model_draft has arranged its rows. */
bool model_forward_mtp(struct model *model, const struct batch_sequence *sequences, int count, bool masked,
                       struct error *error);

/* residual.c. The steps before a block and after it, which do nothing with one stream. */
void residual_read(struct pass *pass, const struct weight *const *of, struct mix_roles roles);
void residual_write(struct pass *pass);
/* On the first layer's device, where forward_embed_chunk has left only one stream. */
void residual_restore_streams(struct pass *pass);
/* After this, `hidden` is the one stream. */
void residual_read_for_head(struct pass *pass, const struct weight *const *of, struct mix_roles roles);
/* Drops the rows that are no outputs. */
void residual_keep_outputs(struct pass *pass);

/* block_layer.c. Those two steps for RESIDUAL_CONVOLVED. */
void convolution_read(struct pass *pass, const struct weight *const *of, struct mix_roles roles);
void convolution_write(struct pass *pass);

/* ngram.c. Each does nothing in a model without n-gram tables. */
bool ngram_take_memory(struct model *model, struct error *error);
void ngram_free_memory(struct model *model);
/* Starts reading the rows of a pass. */
void ngram_begin(struct model *model, const struct batch_sequence *sequences, int count);
/* Where another ngram_begin follows within the pass: waits for all of these rows, and says whether they were read. */
bool ngram_end(struct model *model, int tokens, struct error *error);
/* Adds the layer's n-gram embeddings, if it has a table, to the residual streams. */
void ngram_block(struct pass *pass, int layer);

/* long_pass.c */
bool long_pass_take_memory(struct model *model, struct error *error);
void long_pass_free_memory(struct model *model);

/* step.c. A buffer holds up to a chunk. Its `memory` is to be freed. */
bool step_buffer_create(const struct model *model, struct step_buffer *buffer, struct error *error);
void step_fill(const struct model *model, struct step_buffer *buffer, const struct batch_sequence *sequences,
               int count);

/* transfer.c. Between passes, with GPUs. The mailbox lasts as long as the model. NULL on failure. */
struct mailbox *transfer_take_mailbox(struct model *model, int64_t floats, struct error *error);
/* Likewise, for passes of up to so many rows. `boxes->ngram` is to be freed. */
bool transfer_take_boxes(struct model *model, struct boxes *boxes, int64_t rows, struct error *error);
void transfer_free_mailboxes(struct model *model);
/* A mailbox holds one message; the pass sends its next only after every reader has answered. */
struct message transfer_send_through(struct pass *pass, int device, struct mailbox *mailbox, const float *from,
                                     int64_t floats);
/* Through the device's outbox. */
struct message transfer_send(struct pass *pass, int device, const float *from, int64_t floats);
/* Likewise for the pass's rows after RMSNorm, or a device's sums of experts. In prefill their values cross in 16 bits,
 * and what follows them in a row as it is. With `aside`, a GPU sends them beside its next kernels. */
struct message transfer_send_rows(struct pass *pass, int device, const float *from, int64_t stride, bool aside);
void transfer_receive(struct pass *pass, int device, struct message message, float *to, bool add);
/* A message without data, from a device's thread: what that thread has written is ready for the others. */
struct message transfer_signal(struct pass *pass, int device);
/* The calling thread waits for a message. False if the pass has failed. */
bool transfer_await(struct pass *pass, struct message message);
/* Tells a mailbox's reader that the host has filled it. */
void transfer_post(struct mailbox *mailbox, uint64_t ticket);
/* Takes the residual stream to a device. */
void transfer_hidden(struct pass *pass, int device);
/* The same in two steps, between which the pass does nothing. The message has no mailbox if the stream is there. */
struct message transfer_send_hidden(struct pass *pass, int device, bool aside);
void transfer_receive_hidden(struct pass *pass, struct message message);
/* Brings the latest rows of a kind, if there are any, to the residual stream's device. */
void transfer_handoff(struct pass *pass, enum handoff kind);
/* That in two steps. The message has no mailbox if there are no such rows. */
struct message transfer_send_handoff(struct pass *pass, enum handoff kind);
void transfer_receive_handoff(struct pass *pass, struct message message, enum handoff kind, int device);
/* Ends every wait that a GPU is in or has queued. */
void transfer_release(struct model *model);

/* mixer.c. Only the rows from `first_wanted` on get their result; all go to the KV cache. */
void mixer_block(struct pass *pass, int layer, int first_wanted);
/* In a block drafter's layer: the rows go to the KV cache as they are, with no norm and no queries. */
void mixer_store_context(struct pass *pass, int layer);

/* moe.c */
void feed_forward_block(struct pass *pass, int layer);
