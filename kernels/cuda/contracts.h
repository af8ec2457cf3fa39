/* The CUDA kernels' contracts. Each function returns the first condition that its job breaks, or NULL. The launchers
 * assert them in the emulated build, which defines KMOE_ASSERTS. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/gated_residual.h"
#include "kernels/cuda/kernels.h"

#ifdef KMOE_ASSERTS
#define GPU_ENFORCE(violation) gpu_enforce(__func__, violation)
#else
#define GPU_ENFORCE(violation) ((void)0)
#endif

static inline void gpu_enforce(const char *launcher, const char *violation) {
    if (!violation) return;
    fprintf(stderr, "%s requires %s\n", launcher, violation);
    abort();
}

#define REQUIRE(condition)                                                                                             \
    if (!(condition)) return #condition

static inline bool gpu_is_width(int64_t width) {
    return width > 0 && width % 8 == 0;
}

static inline bool gpu_is_aligned(const void *pointer) {
    return (uintptr_t)pointer % 16 == 0;
}

static inline const char *gpu_rows_violation(const float *values, int rows, int width) {
    REQUIRE(values && gpu_is_aligned(values));
    REQUIRE(rows >= 0 && gpu_is_width(width));
    return NULL;
}

static inline const char *gpu_transfer_violation(const float *from, const float *to, int64_t count) {
    REQUIRE(count >= 0 && gpu_is_aligned(from) && gpu_is_aligned(to));
    return NULL;
}

static inline const char *gpu_prepare_violation(const struct gpu_preparation *job) {
    REQUIRE(job->rows > 0 && job->heads > 0 && gpu_is_width(job->cols));
    REQUIRE(job->from.values && gpu_is_aligned(job->from.values));
    REQUIRE(!job->norm || !job->ups);
    REQUIRE(!job->norm_factors || job->norm);
    REQUIRE(!job->silu_parts || (!job->norm && !job->ups));
    REQUIRE(!job->row_gates || job->ups);
    REQUIRE(!job->row_limit || !job->few);
    REQUIRE(!job->adds || (job->few && job->copy && job->copy != job->from.values));
    return NULL;
}

static inline const char *gpu_matmul_violation(const struct gpu_matmul *matmul) {
    REQUIRE(matmul->targets > 0 && matmul->targets <= GPU_TARGETS);
    REQUIRE(matmul->heads > 0 && gpu_is_width(matmul->cols));
    REQUIRE(matmul->choices.experts || matmul->tokens > 0);
    REQUIRE(!matmul->choices.experts || matmul->first_matrix + matmul->targets <= GPU_MATRICES);
    for (int i = 0; i < matmul->targets; i++) {
        const struct gpu_target *target = &matmul->target[i];
        REQUIRE(target->rows > 0 && target->out);
        REQUIRE(matmul->choices.experts || (target->panels && gpu_is_aligned(target->panels)));
        REQUIRE(target->trailer % 16 == 0 && (!target->permuted || (target->trailer && matmul->permuted)));
    }
    return NULL;
}

static inline const char *gpu_permute_violation(const struct gpu_matmul *matmul, int rows) {
    REQUIRE(rows > 0 && matmul->targets > 0 && matmul->targets <= GPU_TARGETS);
    REQUIRE(matmul->heads == 1 && matmul->cols > 0 && matmul->cols % 32 == 0);
    REQUIRE(!matmul->permuted && (!matmul->choices.experts || matmul->first_matrix != GPU_DOWN));
    return NULL;
}

static inline const char *gpu_router_violation(const struct routing *routing, int parts,
                                               const struct gpu_choices *choices) {
    REQUIRE(routing->top_k > 0 && routing->top_k <= routing->experts);
    REQUIRE(parts > 0 && parts <= GPU_ROUTER_PARTS);
    REQUIRE(choices->tokens > 0 && choices->chosen && choices->mix);
    REQUIRE(!choices->table || choices->token);
    return NULL;
}

static inline const char *gpu_choices_violation(const struct gpu_choices *choices) {
    REQUIRE(choices->tokens > 0 && choices->chosen && choices->experts);
    REQUIRE(choices->top_k > 0 && choices->top_k <= choices->expert_count);
    return NULL;
}

static inline const char *gpu_store_kv_violation(const struct gpu_storing *job) {
    REQUIRE(job->tokens > 0 && job->heads.rope_dims % 2 == 0);
    REQUIRE(job->keys.normed <= job->keys.width && job->keys.first_rotated + job->heads.rope_dims <= job->keys.width);
    REQUIRE(!job->values.heads || job->values.heads == job->keys.heads);
    return NULL;
}

static inline const char *gpu_finish_heads_violation(const struct gpu_heads *heads, int tokens) {
    REQUIRE(tokens > 0 && heads->heads > 0);
    REQUIRE(heads->gate_dim ? heads->gate_dim == heads->value_dim : heads->rope_dims <= heads->value_dim);
    return NULL;
}

static inline const char *gpu_compressed_kv_violation(const struct gpu_entries *job) {
    REQUIRE(job->compressor.tokens > 0 && job->compressor.ratio > 0 && job->cache);
    REQUIRE(job->first_rotated + job->rope_dims <= job->compressor.width);
    return NULL;
}

static inline const char *gpu_attention_violation(const struct gpu_attention *job) {
    REQUIRE(job->runs > 0 && job->run_tokens > 0 && job->window >= 0);
    REQUIRE(job->heads.kv_heads > 0 && job->heads.heads % job->heads.kv_heads == 0);
    REQUIRE(!job->heads.latent_dim || job->heads.kv_heads == 1);
    REQUIRE(job->lists.block || (job->lists.tail == TAIL_DROPPED && !job->lists.per_head));
    REQUIRE(!job->lists.row_bytes || (job->run_tokens == 1 && !job->window));
    return NULL;
}

static inline const char *gpu_expanded_attention_violation(const struct gpu_expanded_attention *job) {
    const struct gpu_heads *heads = &job->attention.heads;
    REQUIRE(job->attention.runs == 1 && !job->attention.lists.row_bytes && job->position >= 0);
    REQUIRE(gpu_is_width(heads->latent_dim) && heads->latent_dim <= GPU_ENTRY_VALUES);
    REQUIRE(gpu_is_width(heads->key_dim - heads->rope_dims) && gpu_is_width(job->value_up.rows));
    REQUIRE(job->key_absorb.rows == heads->latent_dim && !job->key_absorb.permuted && !job->value_up.permuted);
    REQUIRE(job->scratch.row_values >= (int64_t)LIST_PAGE * (heads->key_dim + job->value_up.rows));
    return gpu_attention_violation(&job->attention);
}

static inline const char *gpu_gated_delta_net_violation(const struct gpu_gdn_operands *job) {
    REQUIRE(job->runs > 0 && job->run_tokens > 0);
    REQUIRE(gpu_is_width(job->shape.key_dim) && job->shape.key_dim <= GPU_DELTA_VALUES);
    REQUIRE(gpu_is_width(job->shape.value_dim) && job->shape.value_dim <= GPU_DELTA_VALUES);
    REQUIRE(job->shape.taps <= GPU_DELTA_TAPS);
    REQUIRE(job->state_stride >= job->shape.value_heads * delta_head_floats(&job->shape) && job->state_stride % 4 == 0);
    return NULL;
}

static inline const char *gpu_indexer_violation(const struct gpu_selection *job) {
    const struct indexer_shape *shape = &job->shape;
    REQUIRE(job->tokens > 0 && job->ratio > 0 && shape->top_k > 0);
    REQUIRE(shape->heads > 0 && shape->heads <= gpu_index_heads(shape->dim));
    REQUIRE(gpu_is_width(shape->dim) && shape->dim <= GPU_INDEX_VALUES);
    REQUIRE(!shape->per_head || (job->ratio == 1 && shape->block > 0 && !shape->candidates.top_k));
    REQUIRE(!shape->candidates.top_k || (job->candidates && shape->candidates.size > 0));
    REQUIRE(!job->shared || shape->candidates.use != CANDIDATES_READ);
    return NULL;
}

static inline const char *gpu_hyper_connections_violation(const struct gpu_hyper_connections *job) {
    REQUIRE(job->rows > 0 && gpu_is_width(job->width));
    REQUIRE(job->streams.count > 0 && job->streams.count <= GPU_STREAMS);
    return NULL;
}

static inline const char *gpu_gated_residual_violation(const struct gpu_gated_residual *job) {
    REQUIRE(job->rows > 0 && gpu_is_width(job->width));
    REQUIRE(job->streams > 0 && job->streams <= GPU_STREAMS);
    REQUIRE(job->values && gpu_is_aligned(job->values) && job->hidden && gpu_is_aligned(job->hidden));
    REQUIRE(!job->gates || (job->norm && job->factors));
    return NULL;
}

static inline const char *gpu_ngram_violation(const struct ngram_slice *job) {
    REQUIRE(job->tokens > 0 && gpu_is_width(job->shape.width));
    REQUIRE(job->shape.streams > 0 && job->shape.streams <= MAX_STREAMS);
    REQUIRE(job->shape.taps >= 0 && job->shape.taps <= MAX_NGRAM_TAPS);
    REQUIRE(!ngram_history(&job->shape) || (job->state_from && job->state_stride % 4 == 0));
    return NULL;
}

#undef REQUIRE
