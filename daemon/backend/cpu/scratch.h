/* The CPU backend's private buffers. */
#pragma once

#include <stdatomic.h>

#include "daemon/placement/workspace.h"
#include "kernels/cpu/input.h"

enum {
    HOST_SPANS = 64,        /* spans of keys, over all the tokens of one attention */
    HOST_EXPAND_KEYS = 512, /* MLA keys that are expanded together */
    HOST_SUM_ROWS = 128,    /* outputs of all of a chunk's tokens, that a worker can sum by itself */
    HOST_BATCH = 192,       /* tokens in one matmul that a worker keeps to itself */
};

struct host_scratch {
    void *inputs[INPUT_FORM_COUNT]; /* a matmul's input rows in each form */
    float *shard_sums;              /* [shards][chunk][hidden] */
    atomic_int *groups_left;        /* [hidden / MATMUL_ROWS]: groups of shards that have yet to write their sums */

    float *intermediates; /* what every MLP and expert of a layer gives its down projection */
    void *encoded_intermediates;
    atomic_int *unfinished; /* for each 256 rows of each of their slices */
    int32_t *expert_ends;   /* [experts] */
    int32_t *expert_tokens; /* [chunk * top_k], sorted by expert */
    float *expert_mix;      /* likewise */
    float *prefetched_mix;  /* [top_k] */
    uint8_t *permuted;      /* with act-order: [2][permuted_rows][permuted_stride], the inputs of gate and of up */
    int64_t permuted_rows, permuted_stride;

    float *scores;          /* the indexer's: [score_rows][score_stride] */
    float *span_outputs;    /* [HOST_SPANS][heads][head_output] */
    float *span_log_sums;   /* [HOST_SPANS or slice][heads] */
    atomic_int *spans_left; /* [HOST_SPANS][heads] */
    float *expanding;       /* [HOST_EXPAND_KEYS][head_key] */

    int64_t worker_floats;
    float *of_workers; /* [threads][worker_floats] */
};

void cpu_take_scratch(struct arena *arena, const struct description *description, const struct capacity *capacity,
                      int shards, int threads, struct host_scratch *scratch);

/* Of the activations and these. */
int64_t cpu_workspace_bytes(const struct description *description, const struct capacity *capacity, int shards,
                            int threads);
