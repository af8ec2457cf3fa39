/* What the CPU backend's operations share. */
#pragma once

#include "daemon/backend/cpu/cpu.h"
#include "daemon/backend/cpu/pool.h"
#include "daemon/backend/cpu/scratch.h"

/* An MLP or an expert, with the tokens that go through it. */
struct mlp_rows {
    const struct weight *const *weights; /* a gate, an up and a down, and for an expert their biases */
    int matrix, tokens;
    const int32_t *token_index; /* NULL for the MLP, which takes all of the pass's */
    const float *mix;
    enum input_form form; /* of down's inputs */
};

/* One shard's slice of an MLP or an expert, with the tokens that go through it. */
struct mlp_slice {
    struct matrix gate, up, down;
    const float *gate_bias, *up_bias; /* optional, from the slice's first row */
    const float *down_bias;           /* in the first group's slices, likewise */
    int tokens;
    const int32_t *token_index; /* NULL for all of the pass's */
    const float *mix;
    int expert;                /* -1 for the dense MLP or shared expert */
    bool gate_up_done;         /* or about to */
    int64_t first_unit, units; /* among the shard's whose gate/up run together; none unless it is one of them */
    int64_t first_col;         /* of its gate's rows, among down's columns */
    /* The shards of a group share these, since each needs all of down's columns. */
    float *floats; /* [tokens][down.cols] */
    enum input_form form;
    uint8_t *encoded; /* the same in down's form */
    atomic_int *unfinished;
    /* With act-order: gate's and up's own inputs, in this round. One of an expert's slices `permutes` them for all. */
    uint8_t *permuted[2];
    int round;
    bool permutes;
};

/* Consecutive tokens of one sequence, which attend in one task. */
struct query_block {
    int first, count;
};

struct cpu {
    struct backend backend;
    struct cpu_setup setup;
    const struct description *d;
    const struct cpu_kernels *kernels;
    int shards;
    struct pool *pool;
    struct extents extents;
    struct host_scratch scratch;
    const struct step *step;
    struct cpu_profiler *profiler;               /* optional */
    const struct backend_operations *unprofiled; /* with a profiler */

    void *memory; /* the workspace and the KV cache */
    int64_t memory_bytes;
    struct layer_cache *cache;  /* [layers] */
    uint64_t *counts;           /* [layers][experts] */
    int64_t *units;             /* [shards] */
    int *heads;                 /* [shards][heads] */
    struct query_block *blocks; /* [slice] */
    struct mlp_rows *mlps;      /* [experts + 1] */
    int64_t *chosen_units;      /* [shards], of gate/up */
    struct mlp_slice *slices;   /* [shards][experts + 1] */
    int *slice_counts;          /* [shards] */
    int32_t *token_counts;      /* [experts], in the running layer */
    uint8_t *marks;             /* [experts] */
};

static inline struct cpu *cpu_of(struct backend *backend) {
    return (struct cpu *)backend;
}

static inline float *worker_scratch(const struct cpu *cpu, struct task task) {
    return cpu->scratch.of_workers + task.worker * cpu->scratch.worker_floats;
}

static inline struct mlp_slice *shard_slices(const struct cpu *cpu, int64_t shard) {
    return cpu->slices + shard * (cpu->extents.experts + 1);
}

static inline bool cpu_abandoned(const struct cpu *cpu) {
    return atomic_load_explicit(cpu->setup.abandon, memory_order_relaxed);
}

static inline struct matrix cpu_matrix(const struct cpu *cpu, const struct weight *weight, const struct piece *piece) {
    return (struct matrix){(const char *)cpu->setup.weights + piece->offset, weight->type, piece->rows, piece->cols,
                           piece_trailer_offset(weight, piece->rows, piece->cols)};
}

static inline const float *cpu_vector(const struct cpu *cpu, const struct weight *weight) {
    return weight ? cpu_matrix(cpu, weight, plan_pieces(cpu->setup.plan, weight, 0)).panels : NULL;
}

static inline const float *token_cos_sin(const struct cpu *cpu, int64_t token, const struct rope *rope) {
    return cpu->step->cos_sin + token * description_cos_sin_floats(cpu->d) + rope->offset;
}

/* The context of a task that needs only its operation's operands. */
struct operation_job {
    const struct cpu *cpu;
    const void *operands;
};

static inline const struct cpu *job_cpu(const struct operation_job *job) {
    return job->cpu;
}

static inline const void *job_operands(const struct operation_job *job) {
    return job->operands;
}

static inline bool cpu_rows_worth_sharing(int64_t rows, int64_t width) {
    return rows > 1 && rows * width >= 1 << 15;
}

/* Starts reading what will soon be needed, so that its misses overlap. */
static inline void cpu_prefetch(const void *start, int64_t bytes) {
    for (int64_t at = 0; start && at < bytes; at += 64) __builtin_prefetch((const char *)start + at);
}

static inline void cpu_prefetch_floats(const float *values, int64_t count) {
    cpu_prefetch(values, 4 * count);
}

/* Shares out rows of about `width` values, unless they are too few to be worth a barrier. */
void cpu_for_rows(struct cpu *cpu, int64_t rows, int64_t width, task_function function, void *context);

/* Rows of activations on their way into matmuls. */
struct inputs {
    const float *rows;
    int64_t stride, cols;
    int tokens;
    const float *norm; /* optional */
    float epsilon;
    bool wanted[INPUT_FORM_COUNT];
    const struct matrix *order; /* optional: a matrix with act-order, in whose order they are encoded */
};

/* For `tokens` of the inputs, which the form may depend on. */
void cpu_want_input(const struct cpu *cpu, struct inputs *inputs, const struct weight *weight, int tokens);
/* Writes the wanted forms to scratch.inputs. */
void cpu_encode_inputs(struct cpu *cpu, const struct inputs *inputs);
/* A matmul of all of the matrix and the first `tokens` inputs, which lacks only its output. */
struct matmul cpu_matmul(const struct cpu *cpu, const struct inputs *inputs, struct matrix matrix, int tokens);

/* act_order.c. Encodes a row in the order of a matrix's columns. scratch: [cols] */
void cpu_encode_permuted(const struct cpu *cpu, enum input_form form, const float *row, const struct matrix *matrix,
                         float *scratch, void *encoded);

/* One head's matrix, from whichever shard has it. */
struct matrix cpu_head_matrix(const struct cpu *cpu, const struct weight *weight, int head);
/* Runs `parts` units of each head, on the shard that has its matrix. cpu_task_head tells the head of unit / parts. */
void cpu_for_heads(struct cpu *cpu, const struct weight *weight, int64_t parts, int64_t max, task_function function,
                   void *context);

static inline int cpu_task_head(const struct cpu *cpu, struct task task, int64_t unit) {
    return cpu->heads[(int64_t)task.shard * cpu->extents.heads + unit];
}

void cpu_project(struct backend *backend, const struct projection *projection);
void cpu_project_heads(struct backend *backend, const struct weight *weight, struct head_rows in, struct head_rows out,
                       int tokens);
void cpu_store_kv(struct backend *backend, const struct store_kv_operands *o);
void cpu_attend(struct backend *backend, const struct attention_operands *o);
void cpu_finish_heads(struct backend *backend, const struct finish_heads_operands *o);
void cpu_gated_delta_net(struct backend *backend, const struct gated_delta_net_operands *o);
void cpu_attend_expanded(struct backend *backend, const struct expanded_attention_operands *o);
void cpu_store_compressed_kv(struct backend *backend, const struct compressed_kv_operands *o);
void cpu_select(struct backend *backend, const struct select_operands *o);
void cpu_hyper_connections_pre(struct backend *backend, const struct hyper_connection_operands *o);
void cpu_hyper_connections_post(struct backend *backend, const struct hyper_connection_operands *o);
void cpu_gated_residual_read(struct backend *backend, const struct gated_residual_operands *o);
void cpu_gated_residual_write(struct backend *backend, const struct gated_residual_operands *o);
void cpu_feed_forward(struct backend *backend, const struct feed_forward *job);

/* ngram.c */
void cpu_gather_ngrams(struct backend *backend, const struct ngram_gather_operands *o);
void cpu_add_ngrams(struct backend *backend, const struct ngram_operands *o);

/* elementwise.c */
void cpu_scale(struct backend *backend, float *values, int64_t count, const struct weight *scale);
void cpu_soft_cap(struct backend *backend, float *values, int64_t count, float cap);

/* tap.c */
void cpu_read_tap(struct backend *backend, const struct tap_rows *tap, const struct weight *norm);

/* block_convolution.c */
void cpu_convolve_block(struct backend *backend, const struct convolution_operands *o);
