/* One GPU's backend, as the CUDA module's files share it. */
#pragma once

#include "daemon/backend/gpu.h"
#include "daemon/backend/gpu_scratch.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ragged.h"
#include "kernels/formats/panel.h"

/* One half of the room for streamed experts. The copy stream fills one while the kernels read the other. */
struct staging {
    cudaEvent_t filled, emptied;
};

enum { RING_PARTS = 4 };

/* The host fills one part while the others cross the bus. */
struct pinned_ring {
    char *memory;
    int64_t part_bytes, used; /* `used` is of the part that is being filled */
    int part;
    cudaEvent_t sent[RING_PARTS];
};

/* A decode step is one graph, or on a GPU with a watchdog, one for each stretch between the messages that it awaits. */
struct graph_part {
    cudaGraphExec_t graph;   /* NULL if there was no memory for it */
    struct mailbox *awaited; /* before the next part; NULL for the last */
    int number;              /* that message's ticket, less the step's */
};

struct cuda {
    struct backend backend;
    const struct description *d;
    const struct plan *plan;
    const struct expert_table *experts;
    int device, ordinal; /* in the plan, and as CUDA numbers it */
    struct extents extents;
    struct gpu_queue queue;
    cudaStream_t kv_copies; /* to and from the KV cache's tiers */
    cudaStream_t copies;
    cudaEvent_t uploaded; /* on that stream, after the latest batch of experts for the cache */
    struct side_stream {
        cudaStream_t stream;
        cudaEvent_t ready; /* the rows are written */
    } outbound, inbound;   /* for messages that go aside */
    struct pinned_ring ring;

    char *memory; /* the one allocation */
    char *weights, *pool;
    struct gpu_scratch scratch;
    struct cuda_layer {
        struct layer_cache cache;
        int64_t frame_offset, frame_bytes;  /* of its part of a frame */
        struct gpu_expert_span *miss_spans; /* [experts][span_count], pinned; NULL if no miss is fetched */
        int span_count;
    } * layer;                /* [layers] */
    struct kv_frames *kv;     /* NULL where the KV cache lies in arrays */
    struct page_map page_map; /* for the layer that is being queued */
    uint32_t *staging_marks;  /* of struct gpu_kv_staging */
    struct staging staging[2];
    const float *prepared_rows; /* the routed rows that scratch.inputs hold, or NULL */

    void *pinned_step;
    uint64_t *pinned_counts; /* [experts] */

    const struct step *step;
    uint64_t step_ticket;     /* as the GPU has it */
    cudaEvent_t step_fetched; /* from pinned_step */
    struct gpu_step on_gpu;
    struct gpu_step whole;    /* of which `on_gpu` may be a part */
    const int32_t *run_start; /* of the whole, if it is graph_sized: each sequence's first token, and then the end */
    bool recording;
    int recorded_graph;
    struct step_graph {
        struct graph_part *parts;
        int count;
    } graph[GPU_GRAPHS];
};

/* Also makes it the thread's current GPU. */
static inline struct cuda *cuda_of(struct backend *backend) {
    struct cuda *cuda = (struct cuda *)backend;
    gpu_note(&cuda->queue, cudaSetDevice(cuda->ordinal));
    return cuda;
}

_Static_assert((int)EXPERT_MATRICES == (int)GPU_MATRICES, "gpu_expert lists the roles of an expert");

static inline void *cuda_matrix(const struct cuda *cuda, const struct weight *weight, int matrix) {
    return weight ? cuda->weights + plan_pieces(cuda->plan, weight, matrix)->offset : NULL;
}

/* The planner lays a stack's matrices out at equal distances. */
static inline int64_t cuda_head_bytes(const struct cuda *cuda, const struct weight *stack) {
    return (char *)cuda_matrix(cuda, stack, stack->count > 1) - (char *)cuda_matrix(cuda, stack, 0);
}

static inline struct gpu_target cuda_target(const struct cuda *cuda, const struct weight *weight, float *out,
                                            int64_t stride) {
    return (struct gpu_target){.panels = cuda_matrix(cuda, weight, 0),
                               .panel_bytes = panel_bytes(weight->type, weight->cols),
                               .type = weight->type,
                               .rows = (int)weight->rows,
                               .out = out,
                               .stride = stride,
                               .trailer = piece_trailer_offset(weight, weight->rows, weight->cols),
                               .permuted = weight->permuted};
}

/* An FP32 matmul for any number of tokens, split along K into `parts`, which the kernel takes as heads. The caller sets
 * its input. `out` is [tokens][parts][rows]. */
static inline struct gpu_matmul cuda_exact_matmul(const struct cuda *cuda, const struct weight *weight, int tokens,
                                                  int parts, float *out) {
    return (struct gpu_matmul){.target = {cuda_target(cuda, weight, out, parts * weight->rows)},
                               .targets = 1,
                               .cols = (int)(weight->cols / parts),
                               .tokens = tokens,
                               .scale = 1,
                               .heads = parts,
                               .head_bytes = panel_bytes(TYPE_F32, weight->cols / parts),
                               .head_stride = weight->rows};
}

/* The step from one of its tokens on, but for the page tables. */
static inline struct gpu_step cuda_step_from(const struct cuda *cuda, int64_t token) {
    struct gpu_step step = cuda->on_gpu;
    step.page_map = cuda->page_map;
    step.token += token;
    step.position += token;
    step.first_page += token;
    step.cos_sin += token * description_cos_sin_floats(cuda->d);
    if (step.state_from) step.state_from += token, step.state_to += token;
    return step;
}

/* Whether these tokens are all of a step whose sequences' lengths only the GPU may read. */
static inline bool cuda_is_ragged(const struct cuda *cuda, struct token_range range) {
    const struct step *step = cuda->step;
    return step->graph_sized && range.count == step->tokens && step->sequences > 1 && step->sequences < step->tokens;
}

static inline struct gpu_ragged_runs cuda_ragged_runs(const struct cuda *cuda) {
    const struct step *step = cuda->step;
    return (struct gpu_ragged_runs){cuda->run_start + step->first_sequence, step->sequences, step->tokens};
}

/* Neighbouring sequences with equally many tokens share a launch. Returns how many there are from `first` on. */
static inline int cuda_equal_runs(const struct cuda *cuda, int first, int end) {
    int tokens = step_run(cuda->step, first, end), next = first + tokens;
    while (next < end && step_run(cuda->step, next, end) == tokens) next += tokens;
    return (next - first) / tokens;
}

/* discover.c */
int cuda_discover(struct gpu_info gpus[MAX_GPUS], int max_gpus, struct error *reason);
int cuda_ordinal(int device);
const struct gpu_info *cuda_info(int device);

/* measure.c */
bool cuda_measure(int device, struct gpu_rates *rates, struct error *error);

/* store_copies.c. Copies are queued on the copy stream, by one thread at a time for each GPU. Where the store is not
 * pinned, that thread waits for the bus. */
bool cuda_register_store(void *weights, int64_t bytes, struct error *error);
void cuda_unregister_store(void *weights);
bool cuda_store_is_pinned(const struct cuda *cuda);
void cuda_open_ring(struct cuda *cuda);
void cuda_close_ring(struct cuda *cuda);
void cuda_copy_from_store(struct cuda *cuda, int64_t offset, int64_t bytes, char *to);
/* Panels of `width` bytes, which lie side by side in the store, to addresses `pitch` apart. */
void cuda_spread_from_store(struct cuda *cuda, int64_t offset, int64_t width, int64_t panels, char *to, int64_t pitch);

/* cuda.c */
struct backend *cuda_create(const struct description *description, const struct plan *plan, int device,
                            const struct expert_table *experts, struct error *error);
void cuda_destroy(struct backend *backend);
bool cuda_upload(struct backend *backend, int64_t offset, const void *bytes, int64_t size, struct error *error);
bool cuda_copy_aside(struct backend *backend, const void *from, void *to, int64_t bytes, bool waits);
char *cuda_pool_memory(struct backend *backend);
bool cuda_check(struct backend *backend, bool *busy, struct error *error);
bool cuda_finish(struct backend *backend, struct error *error);

/* step.c */
void cuda_begin(struct backend *backend, const struct step *step);
void cuda_begin_kept(struct backend *backend, const struct step *step, void *kept, bool is_there);
void cuda_start_recording(struct backend *backend, int graph);
void cuda_end_recording(struct backend *backend);
/* Ends a part of the recording, and begins the next. */
void cuda_break_recording(struct cuda *cuda, struct mailbox *awaited, int number);
bool cuda_has_graph(struct backend *backend, int graph);
struct message cuda_replay(struct backend *backend, int graph, const struct step *step, int part);
void cuda_drop_graph(struct backend *backend, int graph);

/* messages.c */
void cuda_open_side_streams(struct cuda *cuda);
void cuda_close_side_streams(struct cuda *cuda);
void cuda_send(struct backend *backend, struct message message, const float *from);
void cuda_receive(struct backend *backend, struct message message, float *to, bool add);

/* matmul.c */
/* Those forms of `room` that these matrices read. Any of them may be NULL. */
struct gpu_inputs cuda_inputs_for(const struct weight *const *weights, int count, struct gpu_inputs room);
/* Completes the preparation from the matmul's shape and matrices, queues it, and gives the matmul its inputs. */
void cuda_prepare(struct cuda *cuda, const struct weight *const *weights, int count, struct gpu_preparation *inputs,
                  struct gpu_matmul *matmul);
void cuda_matmul(struct cuda *cuda, bool few, const struct gpu_matmul *matmul);
/* Likewise for matrices that may have act-order. Each has `rows` rows of output. */
void cuda_ordered_matmul(struct cuda *cuda, bool few, struct gpu_matmul matmul, int rows);

/* operations.c */
extern const struct backend_operations cuda_operations;
/* The operation project_heads, for inputs that cuda_prepare takes. */
void cuda_project_heads(struct cuda *cuda, const struct weight *weight, struct gpu_preparation inputs,
                        struct head_rows out, int tokens);

/* gated_residual.c */
void cuda_gated_residual_read(struct backend *backend, const struct gated_residual_operands *o);
void cuda_gated_residual_write(struct backend *backend, const struct gated_residual_operands *o);

/* attention.c */
void cuda_store_kv(struct backend *backend, const struct store_kv_operands *o);
void cuda_attend(struct backend *backend, const struct attention_operands *o);
void cuda_attend_expanded(struct backend *backend, const struct expanded_attention_operands *o);
void cuda_finish_heads(struct backend *backend, const struct finish_heads_operands *o);
void cuda_gated_delta_net(struct backend *backend, const struct gated_delta_net_operands *o);

/* compressed_kv.c */
void cuda_store_compressed_kv(struct backend *backend, const struct compressed_kv_operands *o);
void cuda_select(struct backend *backend, const struct select_operands *o);

/* ngram.c */
void cuda_add_ngrams(struct backend *backend, const struct ngram_operands *o);

/* feed_forward.c */
void cuda_route(struct backend *backend, const struct route_operands *o);
void cuda_feed_forward(struct backend *backend, const struct feed_forward *job);
void cuda_take_counts(struct backend *backend, uint64_t *counts);
/* One grouped GEMM's worth of experts: those of `table` with this `round`. In a layer's own table, all that are on the
 * GPU have round 0. `pairs` bounds their (token, expert) pairs, in the routed rows from `first` on. */
struct expert_round {
    const struct feed_forward *job;
    const struct gpu_expert *table;
    int round, experts, first, tokens;
    int64_t pairs;
    bool after_mlp; /* the layer's shared experts are queued between the router and these */
};
void cuda_run_experts(struct cuda *cuda, const struct expert_round *round);

/* The table that follows the layers' own, which kernels fill for the rounds at hand. */
static inline struct gpu_expert *cuda_round_table(const struct cuda *cuda) {
    return cuda->scratch.experts + (int64_t)description_all_layers(cuda->d) * cuda->d->routing.experts;
}

/* kv_frames.c */
extern const struct kv_page_operations cuda_kv_page_operations;
void cuda_free_kv_frames(struct cuda *cuda);

/* kv_staging.c */
/* Invalidates the staged KV rows, so that the next layer fetches all of its own. */
void cuda_forget_staged_kv(struct cuda *cuda);
/* Before sparse attention: fetches what it selects, if the layer is staged. */
void cuda_stage_selected_kv(struct cuda *cuda, const struct gpu_attention *attention);

/* expert_slots.c */
extern const struct gpu_expert_slots cuda_expert_slots;
/* Bytes that lie side by side in the store, and their offset in an expert's slot. With a `width`, they are panels of
 * that size, which lie `pitch` apart there. */
struct store_span {
    int64_t offset, bytes, to, width, pitch;
};
typedef void (*span_visitor)(struct cuda *cuda, struct store_span span, void *context);
void cuda_visit_expert(struct cuda *cuda, int layer, int expert, span_visitor visit, void *context);
/* Queues the copy of an expert from the store, on the copy stream. */
void cuda_copy_expert(struct cuda *cuda, int layer, int expert, char *slot);
/* What kernels need to compute the expert in a slot. */
struct gpu_expert cuda_expert_in(const struct cuda *cuda, int layer, const char *slot, int round);

/* misses.c */
int cuda_open_misses(struct backend *backend, int layer);
void cuda_close_misses(struct cuda *cuda);
/* Queues the reads of the job's share of the misses. Returns a table with those and the cached experts in round 0. */
const struct gpu_expert *cuda_fetch_misses(struct cuda *cuda, const struct feed_forward *job,
                                           struct gpu_choices choices);

/* streaming.c */
extern const struct gpu_streaming cuda_streaming;

/* drafter_experts.c. Fills the layer's row of scratch.experts, if its experts are on this GPU. */
bool cuda_list_drafter_experts(struct cuda *cuda, int layer, struct error *error);
