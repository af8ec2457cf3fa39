/* The CUDA kernels, as C functions that queue them. Pointers are the GPU's unless a comment says pinned.
 *
 * Widths and strides are multiples of 8, and buffers are aligned to 16 bytes. No kernel adds floats atomically, so a
 * GPU gives the same bits each time. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>

#include "kernels/cache_row.h"
#include "kernels/cuda/types.h"
#include "kernels/gated_delta_net.h"
#include "kernels/gating.h"
#include "kernels/head_rows.h"
#include "kernels/hyper_connections.h"
#include "kernels/indexer.h"
#include "kernels/kv_compression.h"
#include "kernels/ngram.h"
#include "kernels/routing.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A stream of the current GPU, and what launches need to know of that GPU. */
struct gpu_queue {
    cudaStream_t stream;
    int multiprocessors, shared_bytes;
    bool overlaps;     /* a kernel may start before the one ahead of it ends */
    cudaError_t error; /* the first */
};

static inline bool gpu_note(struct gpu_queue *queue, cudaError_t result) {
    if (queue->error == cudaSuccess) queue->error = result;
    return queue->error == cudaSuccess;
}

/* Fills all of the queue but its stream. Fails if there is no code for the GPU. */
bool gpu_open_kernels(struct gpu_queue *queue, int ordinal);

/* A pass's tokens on the GPU; see struct step. Some kernels read it early, so a matmul must follow its copy. */
struct gpu_step {
    const uint64_t *ticket;
    const int32_t *token, *position, *first_page, *output_row, *pages, *window_pages;
    const float *cos_sin;
    const int32_t *state_from, *state_to;
    struct page_map page_map; /* for `pages` */
};

/* Makes rows ready for a matmul: norm(values), or values and ups through the gating. Row r is head r % heads of token
 * r / heads. */
struct gpu_preparation {
    struct head_rows from;
    const float *ups; /* optional, laid out as `from` */
    struct gating gating;
    const float *row_gates; /* optional, with `ups`: each row is multiplied by the sigmoid of its own */
    const float *norm;      /* optional, without `ups` */
    int64_t norm_stride;    /* from a head's norm to the next head's */
    float *norm_factors;    /* optional, with `norm`: [rows], what RMSNorm multiplies each by */
    int silu_parts; /* if not 0, a row is SiLU of the sum of so many consecutive ones; without `ups` and `norm` */
    float epsilon;
    int rows, heads, cols;
    const int32_t *row_limit; /* optional, without `few`: rows from this one on are passed over */
    bool few;
    struct gpu_inputs to; /* forms that are NULL are left out */
    float *copy;          /* optional: the rows as floats */
    int64_t copy_stride;
    bool adds; /* with `few`: to `copy`, which is not `from` */
};

void gpu_prepare(struct gpu_queue *queue, const struct gpu_preparation *job);

/* values *= factor[0], for any number of them. */
void gpu_scale(struct gpu_queue *queue, float *values, const float *factor, int64_t count);
/* values = cap * tanh(values / cap), for any number of them. */
void gpu_soft_cap(struct gpu_queue *queue, float *values, float cap, int64_t count);

/* Tokens' choices among experts, of which those in one round count. A pair is token * top_k + place. */
struct gpu_choices {
    int32_t *chosen; /* [tokens][stride] */
    float *mix;      /* likewise */
    int64_t stride;
    int tokens, top_k;
    const struct gpu_expert *experts;
    int expert_count, round;
    /* Optional, for gpu_router_top_k: [vocabulary][top_k], the experts of token[t], or of token[kept_row[t]]. */
    const float *table;
    const int32_t *token, *kept_row;
    const float *expert_scales; /* optional, for gpu_router_top_k: [expert_count], which multiply the mixing weights */
};

/* The GEMM's tile for these experts. A small one reads the weights faster, but once for each 32 of an expert's rows. */
static inline int gpu_expert_tile(const struct gpu_choices *choices) {
    bool sparse = (int64_t)choices->tokens * choices->top_k <= (int64_t)choices->expert_count * GPU_SMALL_TILE * 3 / 4;
    return sparse || choices->tokens <= GPU_SMALL_TILE ? GPU_SMALL_TILE : GPU_LARGE_TILE;
}

/* The most tiles that so many experts and pairs can make, whatever the routing. */
static inline int gpu_max_tiles(const struct gpu_choices *choices, int experts, int64_t pairs) {
    int tile = gpu_expert_tile(choices);
    return (int)((experts < pairs ? experts : pairs) + (choices->tokens > tile ? pairs / tile : 0));
}

struct gpu_target {
    const void *panels;
    int64_t panel_bytes;
    enum weight_type type;
    int rows;
    const float *bias; /* optional; of several heads, only the first has it */
    float *out;
    int64_t stride;
    int64_t trailer; /* as in struct matrix */
    bool permuted;   /* it has act-order */
    int first_input; /* the row at which its own inputs begin, after gpu_permute_inputs */
};

enum { GPU_TARGETS = 3 };

/* For each target: out (+)= scale * (matrix . input + bias) */
struct gpu_matmul {
    struct gpu_target target[GPU_TARGETS];
    int targets, cols, tokens;
    struct gpu_inputs inputs;
    int64_t float_stride; /* between tokens in inputs.floats */
    float scale;
    bool add;
    float *split_sums; /* optional: room for a GEMM that is split along K */
    int64_t split_floats;

    /* Each head has an input of its own, and a matrix and an output that are this far after the last head's. */
    int heads;
    int64_t head_bytes, head_stride;

    /* With choices.experts, target i's panels are an expert's weights[first_matrix + i], with their bias. An output row
     * is a pair for few tokens, and a row of `groups` for many. Gate and up read their token's input, and down its own
     * row's. */
    struct gpu_choices choices;
    int first_matrix;
    bool choices_settled; /* a matmul was queued after they were made, so weights can be read early */
    struct gpu_groups groups;
    int max_tiles; /* see gpu_max_tiles */
    bool permuted; /* by gpu_permute_inputs, so gate and up also read their own row's input */
};

/* For targets of which any has act-order: writes `rows` inputs for each to `to`, in the order of its columns, and makes
 * the matmul read those. There is one for each row of its output. For many tokens it has one, quantised, target. */
void gpu_permute_inputs(struct gpu_queue *queue, struct gpu_matmul *matmul, int rows, bool few,
                        const struct gpu_inputs *to);

/* With int8 inputs and dp4a for quantised matrices, and in FP32 for the others. */
void gpu_gemv(struct gpu_queue *queue, const struct gpu_matmul *matmul);
/* On the tensor cores, with FP32 sums: int8 factors for quantised matrices, and FP16 for the others. */
void gpu_gemm(struct gpu_queue *queue, const struct gpu_matmul *matmul);

/* Fills the choices from logits [tokens][parts][experts], whose parts are summed, and adds them to counts [experts]. */
void gpu_router_top_k(struct gpu_queue *queue, const struct routing *routing, const float *logits, int parts,
                      const float *bias, const struct gpu_choices *choices, unsigned long long *counts);
/* pairs [expert_count]: how many tokens have chosen each expert. It needs no table of experts. */
void gpu_count_pairs(struct gpu_queue *queue, const struct gpu_choices *choices, float *pairs);

enum { GPU_LISTED_EXPERTS = 512 };

/* Experts in consecutive slots. */
struct gpu_expert_list {
    struct gpu_expert first;
    int64_t slot_bytes;
    int count;
    int16_t experts[GPU_LISTED_EXPERTS];
};

/* Fills a table [expert_count] in which the listed experts have the first one's round, and the others none. */
void gpu_list_experts(struct gpu_queue *queue, const struct gpu_expert_list *list, struct gpu_expert *table,
                      int expert_count);
void gpu_group(struct gpu_queue *queue, const struct gpu_choices *choices, const struct gpu_groups *groups);
/* out (+)= scale * each token's mixture of `outputs`, whose rows are pairs unless `row_of` is given. A matmul must have
 * been queued since that and the choices were made. */
void gpu_combine(struct gpu_queue *queue, const struct gpu_choices *choices, const int32_t *row_of,
                 const float *outputs, int width, float scale, float *out, bool add);

/* One layer's heads and KV cache. For MLA, `latent_dim` is not 0, and there is one KV head. */
struct gpu_heads {
    int heads, kv_heads, key_dim, value_dim, latent_dim, rope_dims;
    enum cache_type cache_type;
    uint8_t *cache;
    struct gpu_step step; /* from the first token of the job on, but for `pages` */
    float *query;         /* [tokens][heads][key_dim + gate_dim] */
    int gate_dim;
    bool compressed; /* the one key is also the value */
    int cos_sin_gap; /* floats from the end of a token's cos_sin to the next's */
};

/* Heads that go through RMSNorm on their first `normed` values, and then RoPE. */
struct gpu_head_operand {
    struct head_rows rows;
    int heads, width, normed;
    const float *norm; /* optional */
    int first_rotated;
};

/* Queries change in place. Keys and values go to the KV cache, and their rows stay as they are. Values are not rotated.
 */
struct gpu_storing {
    struct gpu_heads heads; /* for the cache and RoPE */
    struct gpu_head_operand queries, keys, values;
    float epsilon;
    bool interleaved;
    int tokens;
};

void gpu_store_kv(struct gpu_queue *queue, const struct gpu_storing *job);

/* Multiplies results [tokens][heads][value_dim] by their gates' sigmoids or, without gates, applies the inverse RoPE to
 * their last values. */
void gpu_finish_heads(struct gpu_queue *queue, const struct gpu_heads *heads, float *results, int tokens);

/* Applies the norm and RoPE to the compressed KV entries that these tokens complete, stores them, and then saves the
 * compressor's states. See struct compressed_kv_operands. */
struct gpu_entries {
    struct compressor compressor;
    const float *norm, *norm_bias; /* optional */
    float *norm_first, *unrotated; /* likewise */
    int64_t unrotated_stride;
    float epsilon;
    int first_rotated, rope_dims;
    bool interleaved;
    const float *cos_sin;
    int64_t cos_sin_stride;
    enum cache_type type;
    uint8_t *cache;
};

void gpu_store_compressed_kv(struct gpu_queue *queue, const struct gpu_entries *job);

/* The indexer: the top-k entries of each token that has more than top_k, as in kernels/cpu/scan.h and select.h. */
struct gpu_selection {
    struct gpu_step step; /* as in gpu_heads */
    struct indexer_shape shape;
    int tokens, ratio;
    bool shared;          /* they are consecutive tokens of one sequence, and read no candidates */
    const float *queries; /* [tokens][heads][dim], before their norm and RoPE */
    const float *weights; /* optional: [tokens][weight_stride] */
    int64_t weight_stride, cos_sin_stride;
    const float *query_norm; /* optional */
    float epsilon;
    int first_rotated, rope_dims;
    const uint8_t *keys;
    float *scores; /* [tokens][indexer_lists][score_stride] */
    int64_t score_stride;
    int32_t *candidates; /* [tokens][shape.candidates.top_k] */
    int32_t *selected;   /* [tokens][indexer_lists][top_k] */
};

void gpu_indexer_top_k(struct gpu_queue *queue, const struct gpu_selection *job);

/* Gated DeltaNet for `runs` sequences, with `run_tokens` consecutive tokens each. */
struct gpu_gdn_operands {
    struct delta_shape shape;
    struct gpu_step step; /* as in gpu_heads */
    int runs, run_tokens;
    const float *rows, *taps[DELTA_PARTS], *decay_bias, *decay_scale, *norm;
    float epsilon;
    float *states; /* [slots][state_stride], each beginning with [value_heads][delta_head_floats] */
    int64_t state_stride;
    float *out; /* [tokens][value_heads][value_dim] */
};

void gpu_gated_delta_net(struct gpu_queue *queue, const struct gpu_gdn_operands *job);

struct gpu_hyper_connections {
    struct streams streams;
    int rows, width;
    float *values; /* [rows][streams.count][width] */
    float *hidden; /* [rows][width] */
    float *mix;    /* [rows][stream_logits] */
    bool first_block;
};

/* The matmul's outputs for the streams without their norm, [rows][parts][count], whose parts are summed. */
struct gpu_stream_logits {
    const float *products, *bias, *scales;
    int parts, count;
    float epsilon;
};

void gpu_hyper_connections_pre(struct gpu_queue *queue, const struct gpu_hyper_connections *job,
                               const struct gpu_stream_logits *logits);
void gpu_hyper_connections_post(struct gpu_queue *queue, const struct gpu_hyper_connections *job);

/* Adds to the streams, and writes the states that the step saves. */
void gpu_add_ngrams(struct gpu_queue *queue, const struct ngram_slice *job);

/* `runs` sequences, with `run_tokens` consecutive tokens each. */
struct gpu_attention {
    struct gpu_heads heads;
    int runs, run_tokens;
    float scale;
    float *out; /* [tokens][heads][value_dim]; for MLA [latent_dim], which holds the absorbed queries at first */
    int64_t span_rows;
    float *span_outputs, *span_log_sums;
    int window;         /* if not 0, a token sees only so many keys */
    const float *sinks; /* optional: each head has one more score, whose value is zero */
    /* With lists.row_bytes, runs have one token, which sees its key list, and there is no `window`. */
    struct key_lists lists;
    const int32_t *selected; /* [tokens][1 or kv_heads][lists.top_k] */
    int keys; /* optional, and 0 in a graph: the most that a token sees, by which the work is spread over the GPU */
};

void gpu_attend(struct gpu_queue *queue, const struct gpu_attention *job);

/* MLA for one long run, with each head's keys and values expanded from the cached latents. attention.out is
 * [tokens][heads][value_up.rows], and span_outputs has rows of that width. */
struct gpu_expanded_attention {
    struct gpu_attention attention;
    int position; /* of the first token */
    /* Head 0's: [latent_dim, key_dim - rope_dims], the transpose of the keys' up-projection, and [values, latent_dim].
     * Each further head's is so many bytes on. */
    struct gpu_target key_absorb, value_up;
    int64_t key_absorb_bytes, value_up_bytes;
    struct gpu_expansion scratch;
};

void gpu_attend_expanded(struct gpu_queue *queue, const struct gpu_expanded_attention *job);

/* Rows token[0] to token[tokens - 1] of the target's matrix, times `scale`. */
void gpu_embed(struct gpu_queue *queue, const struct gpu_target *target, int cols, const int32_t *token, int tokens,
               float scale);
/* Moves the given rows, which are in ascending order, to the start. */
void gpu_keep_rows(struct gpu_queue *queue, float *values, int width, const int32_t *rows, int count);

/* Each of these moves any number of floats between the GPU and pinned memory. */
void gpu_export(struct gpu_queue *queue, const float *from, float *pinned, int64_t count);
void gpu_import(struct gpu_queue *queue, const float *pinned, float *to, int64_t count, bool add);
/* The message's ticket is *ticket + number. The mailbox is pinned. */
void gpu_send(struct gpu_queue *queue, struct mailbox *mailbox, const uint64_t *ticket, int number, const float *from,
              int64_t count);
void gpu_receive(struct gpu_queue *queue, struct mailbox *mailbox, const uint64_t *ticket, int number, float *to,
                 int64_t count, bool add);

#ifdef __cplusplus
}
#endif
