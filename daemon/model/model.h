/* A model on its devices, and its forward pass. One thread calls all of this, but for model_upload. */
#pragma once

#include "daemon/placement/plan.h"
#include "daemon/placement/workers.h"
#include "kernels/cpu/dispatch.h"
#include "proto/support/error.h"

struct model;
struct backend;
struct disk;
struct exchange;
struct expert_table;
struct ngram_rows;

/* Whether a decode step's sequences take turns on CPU and GPU, in two groups. */
enum overlap_choice { OVERLAP_AUTO, OVERLAP_ON, OVERLAP_OFF };

/* All that these point to outlives the model. */
struct model_setup {
    const struct description *description;
    const struct plan *plan;
    const struct workers *workers; /* the calling thread becomes worker 0, and is pinned */
    const struct cpu_kernels *kernels;
    void *host_weights;    /* the store, still writable; it may be empty yet */
    void *host_cache;      /* optional: cpu_cache_bytes for the host's KV cache, which may hold an earlier daemon's */
    char *const *kv_slots; /* [devices]: pinned RAM for the KV pages of each GPU that has frames */
    struct expert_table *experts;
    int deferred_experts; /* of a token's host experts, this many of the least weighted join a layer late */
    bool graphs;          /* run decode steps as CUDA graphs */
    enum overlap_choice batch_overlap;
    struct disk *disk;             /* if the plan has experts there */
    struct exchange *exchange;     /* likewise, on other hosts */
    struct ngram_rows *ngram_rows; /* if the model has n-gram tables */
    bool moves_experts;            /* the GPUs' expert caches follow the routing, so results depend on timing */
    bool shares_misses;            /* see expert_misses.c */
    const uint64_t *expert_counts; /* [layers][experts] of earlier runs, or NULL; only model_create reads them */
};

/* Takes the KV cache and the workspace on every device, and each GPU's room for weights. */
struct model *model_create(const struct model_setup *setup, struct error *error);
void model_destroy(struct model *model);

/* Copies repacked bytes to an offset among a GPU's weights. Any thread may call it, before model_prepare. */
bool model_upload(struct model *model, int device, int64_t offset, const void *bytes, int64_t size,
                  struct error *error);

/* Once, when all weights are in place. */
bool model_prepare(struct model *model, struct error *error);

/* One page of a sequence, in the layers without a window, in the model's with one, and in the drafter's with one. */
struct kv_page {
    int32_t page, window_page, drafter_window_page;
};

enum { NO_STATE = -1, MAX_STATE_SAVES = 13 };

/* The state after a sequence's first `end` tokens goes to a slot, which is below capacity.states. */
struct state_save {
    int end;
    int32_t slot;
};

/* Consecutive new tokens of one sequence. */
struct batch_sequence {
    const int32_t *tokens; /* [count], each within the vocabulary. In model_forward, the earlier ones lie before */
    int count;             /* at least 1 */
    int position;          /* of the first; the KV cache holds all before it */
    const int32_t *pages;  /* the page of positions 0 to 63, 64 to 127 and so on, up to the last new token */
    const int32_t *window_pages; /* likewise, if the model has a window; those behind it are not read */
    int outputs;                 /* logits are wanted for this many of the last tokens: 0 to count */
    /* Its one token is a generated one, which expert deferral may apply to. The KV cache and state that it leaves must
     * then serve no other sequence. */
    bool may_defer;
    bool skips_drafter; /* for model_forward: the drafter will not read these rows' hidden states */
    uint64_t salt;      /* a hash of the request's cache salt */
    int trailing;       /* for a drafter: so many tokens come after those outputs */
    int source;         /* for a drafter: see model_draft */

    /* For model_forward, if the model has states. The saves are in ascending order, and the last is after the last
     * token. Only that one may replace `state`. */
    int32_t state; /* the slot with the state at `position`, unless that is 0 */
    int save_count;
    const struct state_save *saves;
};

/* Before model_forward: these tokens of a prompt will be in a later pass, so what they need from disk is read during
 * this one. They, and their sequence's earlier ones, last until it returns. */
void model_expect(struct model *model, const int32_t *tokens, int position, int count, uint64_t salt);

/* One pass over at most capacity.sequences sequences and capacity.chunk tokens. */
bool model_forward(struct model *model, const struct batch_sequence *sequences, int count, struct error *error);

/* A long pass takes up to capacity.long_pass tokens of one sequence through the model layer by layer, in chunks. There
 * is one at a time, and other passes may run between any two of these calls. Its window pages may repeat, a window and
 * a chunk apart. The sequence's tokens last until model_end_long_pass, which follows a failure too. */
struct long_pass_size {
    int chunks, layers; /* the layers that model_run_long_pass runs */
    int min_layers;     /* a run of fewer leaves GPUs idle */
    int good_layers;    /* in a run, over which the cost of a pause becomes small */
};

/* Called within a run, on its thread: whether to go on with this layer. */
typedef bool (*long_pass_callback)(void *context, int layer);

bool model_begin_long_pass(struct model *model, const struct batch_sequence *sequence, struct long_pass_size *size,
                           struct error *error);
/* Runs at least one more layer. `layers_done` counts from the first run. */
bool model_run_long_pass(struct model *model, long_pass_callback goes_on, void *context, int *layers_done,
                         struct error *error);
/* After all those layers, for each chunk in order. It leaves what model_forward would, for that chunk as a batch. */
bool model_finish_chunk(struct model *model, int chunk, struct error *error);
void model_end_long_pass(struct model *model);

/* How long a pass over so many tokens of one sequence takes at the plan's rates. */
struct pass_estimate {
    double seconds;
    double turn_seconds; /* as a long pass: the longest of its shortest runs */
};

struct pass_estimate model_estimate_pass(const struct model *model, int tokens, int position);

/* long_pass_chunk.c. One chunk of a long pass, whose saves go to `saves` [MAX_STATE_SAVES + 1]. */
struct batch_sequence long_pass_chunk(const struct capacity *capacity, const struct batch_sequence *whole, int chunk,
                                      struct state_save *saves);

/* Between passes: copies a page of the KV cache, in every layer, and waits. The next pass reports any failure. */
void model_copy_page(struct model *model, struct kv_page from, struct kv_page to);

/* No sequence holds this page any more, so it need not stay in VRAM. Unless it is `kept`, its rows are lost at the next
 * model_forward. */
void model_release_page(struct model *model, int32_t page, bool kept);

/* Whether batch_sequence.may_defer can change any result. */
bool model_defers_experts(const struct model *model);

/* After a failure: whether that pass alone is lost. Otherwise the model is of no more use. */
bool model_recovers(const struct model *model);

/* The logits [vocabulary] of the last pass's outputs, which are numbered across its sequences. Ask in rising order. The
 * caller may change them, and they last until the next call. NULL on failure. */
float *model_logits(struct model *model, int output, struct error *error);

/* For cpu_profiler_start. */
struct backend *model_host(struct model *model);

/* Makes a pass in progress, and every later one, fail within a layer's time. Any thread may call it. */
void model_interrupt(struct model *model);
/* A pass that was interrupted may have left work on them. */
void model_await_gpus(struct model *model);

/* A count that rises for as long as passes get anywhere. Any thread may call it. */
uint64_t model_layers_begun(const struct model *model);

/* Adds how often each expert was chosen since the last call to counts [layers][experts]. */
bool model_take_expert_counts(struct model *model, uint64_t *counts, struct error *error);
