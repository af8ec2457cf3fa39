/* The buffers that the CUDA kernels share. This needs no CUDA header, so that the planner can size them. */
#pragma once

#include <stdint.h>

/* Up to GPU_FEW_TOKENS take the dp4a kernels; more take the tensor cores, in small or large tiles of tokens. */
enum { GPU_FEW_TOKENS = 8, GPU_SMALL_TILE = 32, GPU_LARGE_TILE = 128 };

/* A router has too few rows to occupy a GPU. For few tokens its columns are cut in up to this many parts. */
enum { GPU_ROUTER_PARTS = 16 };

/* The most that the kernels take. Values are those of one head. */
enum { GPU_DELTA_VALUES = 128, GPU_DELTA_TAPS = 4, GPU_INDEX_VALUES = 256, GPU_INDEX_HEADS = 64 };

/* The most heads of this size that an indexer may have, for its queries to fit in shared memory. */
static inline int gpu_index_heads(int dim) {
    return dim <= GPU_INDEX_VALUES / 2 ? GPU_INDEX_HEADS : GPU_INDEX_HEADS / 2;
}
enum { GPU_ENTRY_VALUES = 512, GPU_STREAMS = 5 };

/* 32 inputs as levels: their scale, and the scaled sums of each 16 and of all. */
struct gpu_group_scale {
    float scale, sums[2], sum;
};

/* Rows of activations, ready for a matmul. Each row is as long as the matrix is wide. */
struct gpu_inputs {
    /* For quantised weights. */
    int8_t *levels;
    struct gpu_group_scale *scales;
    float *floats; /* for other weights and few tokens */
    /* For other weights and many tokens, and for act-order. A row is its halves times its factor, so that no value
     * overflows. */
    uint16_t *halves;
    float *factors;
};

/* Expanded MLA's scratch. */
struct gpu_expansion {
    uint16_t *weights; /* [heads][key_dim - rope_dims + value_dim][latent_dim], in FP16 */
    uint16_t *rows;    /* keys and values, of at least one page of one head */
    int64_t row_values;
    float *log_sums; /* [tokens][heads] */
};

enum { GPU_GATE, GPU_UP, GPU_DOWN, GPU_MATRICES };

/* An expert's weights. It is computed in the round of this number; in none if that is negative. */
struct gpu_expert {
    const void *weights[2 * GPU_MATRICES]; /* the matrices, and then their biases or NULL */
    int32_t round;
};

/* Consecutive rows of a round, which have one expert and fit a tile. */
struct gpu_tile {
    int32_t expert, first_row, rows;
};

/* A round's pairs of a token and an expert, as rows sorted by expert. */
struct gpu_groups {
    int32_t *row_of;   /* [tokens][top_k]; -1 where the expert is not in this round */
    int32_t *token_of; /* [rows] */
    struct gpu_tile *tiles;
    int32_t *totals; /* the number of rows, then of tiles */
};

/* The start of a device's outbox, in pinned host memory. The message's floats follow it. */
struct mailbox {
    uint64_t ticket; /* of the last whole message; it only rises */
    uint64_t due;    /* for a send on a side stream, which cannot rely on the step: the ticket to post */
    uint64_t padding[30];
};

static inline float *mailbox_floats(struct mailbox *mailbox) {
    return (float *)(mailbox + 1);
}
