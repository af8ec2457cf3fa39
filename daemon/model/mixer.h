/* What the token mixers' forward steps share. checkpoint/mixers/ has each kind's tensors, KV cache and buffers. */
#pragma once

#include "daemon/model/state.h"

/* One slice of the step's tokens, in one layer, on the device that has the residual stream. */
struct mixer_pass {
    struct pass *pass;
    const struct mixer_config *config;
    const struct weight *const *of;
    const struct mixer_buffers *buffers;
    const struct layer_cache *cache;
    bool stores_entries; /* otherwise cache->entries and cache->index are an earlier layer's, and up to date */
    bool keys_only;      /* as in mixer_store_context */
    float epsilon;
    struct token_range slice;  /* all of these go to the KV cache or the state */
    struct token_range wanted; /* and these, its last, need a result; there may be none */
};

#define MIXER_RUN(p, operation, ...) RUN((p)->pass, (p)->pass->device, operation, __VA_ARGS__)

/* The kinds. Each returns the buffer that holds W_O's input. */
float *gqa_forward(const struct mixer_pass *p);
float *mla_forward(const struct mixer_pass *p);
float *compressed_attention_forward(const struct mixer_pass *p);
float *gated_delta_net_forward(const struct mixer_pass *p);

/* mixer.c. Projections without targets yet: of RMSNorm(hidden), and of RMSNorm(query_latent). */
struct projection from_hidden(const struct mixer_pass *p);
struct projection from_query_latent(const struct mixer_pass *p);
/* Does nothing if the layer has no such weight. */
void add_target(struct projection *p, const struct weight *weight, const struct weight *bias, float *out,
                int64_t stride);

/* block_layer.c. Runs dense attention's operands in a bidirectional layer. */
void attend_blocks(const struct mixer_pass *p, struct attention_operands attention);

/* indexer.c. Whether a token attends only to the entries that the indexer selects. */
bool token_is_sparse(const struct pass *pass, const struct mixer_config *m, int token);
bool any_token_is_sparse(const struct pass *pass, const struct mixer_config *m, int first, int end);
/* If this layer has to select, adds the indexer's queries and head weights to those two projections. */
void indexer_add_targets(const struct mixer_pass *p, struct projection *hidden, struct projection *query_latent);
/* Likewise, fills buffers.selected. */
void indexer_select(const struct mixer_pass *p, int first_rotated);
/* For compressed attention. */
struct key_lists sparse_key_lists(const struct mixer_pass *p, const uint8_t *entries);
/* For GQA and MLA. Adds the indexer's keys to the projection, if the layer has those. */
void indexer_add_key_targets(const struct mixer_pass *p, struct projection *hidden);
/* After that projection: stores them, and selects. */
void indexer_select_blocks(const struct mixer_pass *p);
/* The end of the tokens from `first` on that are all sparse, or all dense. */
int alike_until(const struct mixer_pass *p, int first, int end);
/* Runs dense attention's operands, but sparse tokens see only their selected blocks. */
void attend_selected(const struct mixer_pass *p, struct attention_operands attention);

/* A buffer [slice][heads][width], from one row on. */
static inline struct head_rows heads_in(float *buffer, int64_t heads, int64_t width, int64_t row) {
    return (struct head_rows){buffer + row * heads * width, heads * width, width};
}

static inline struct token_range part_of(struct token_range range, int first, int end) {
    return (struct token_range){first, end - first, range.row + first - range.first};
}

/* Of the wanted tokens, from buffers.query over all their keys to buffers.attended. */
static inline struct attention_operands dense_attention(const struct mixer_pass *p) {
    return (struct attention_operands){.range = p->wanted,
                                       .heads = p->config->heads,
                                       .queries = p->buffers->query,
                                       .query_width = mixer_query_width(p->config),
                                       .scale = p->config->scale,
                                       .sinks = p->of[W_SINKS],
                                       .cache = p->cache,
                                       .out = p->buffers->attended};
}
