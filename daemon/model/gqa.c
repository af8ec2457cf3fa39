/* Grouped-query attention (GQA), of which multi-head attention is a case, and its block-sparse form. */
#include "daemon/model/mixer.h"

/* A row of buffers.key_value has all of a token's keys, and then all its values. */
static float *values_of(const struct mixer_pass *p) {
    const struct mixer_config *m = p->config;
    return p->buffers->key_value + (m->values_from_keys ? 0 : (int64_t)m->kv_heads * m->key_dim);
}

static void project_qkv(const struct mixer_pass *p) {
    const struct weight *const *of = p->of;
    int64_t stride = mixer_cache_width(p->config);
    struct projection qkv = from_hidden(p);
    if (!p->keys_only) add_target(&qkv, of[W_Q], of[W_Q_BIAS], p->buffers->query, of[W_Q]->rows);
    add_target(&qkv, of[W_K], of[W_K_BIAS], p->buffers->key_value, stride);
    add_target(&qkv, of[W_V], of[W_V_BIAS], values_of(p), stride);
    indexer_add_key_targets(p, &qkv);
    indexer_add_targets(p, &qkv, &qkv);
    MIXER_RUN(p, project, &qkv);
}

/* q = RoPE(RMSNorm(q)), and RoPE(RMSNorm(k)) and RMSNorm(v) go to the KV cache. Each norm is optional. */
static void store_kv(const struct mixer_pass *p) {
    const struct mixer_config *m = p->config;
    const struct weight *query_norm = p->of[W_Q_NORM], *key_norm = p->of[W_K_NORM];
    int64_t stride = mixer_cache_width(m);
    struct store_kv_operands job = {.range = p->slice, .rope = m->rope, .epsilon = p->epsilon, .cache = p->cache};
    job.queries = (struct head_operand){.rows = heads_in(p->buffers->query, m->heads, mixer_query_width(m), 0),
                                        .heads = m->heads,
                                        .width = m->key_dim,
                                        .normed = query_norm ? m->key_dim : 0,
                                        .norm = query_norm};
    job.keys = (struct head_operand){.rows = {p->buffers->key_value, stride, m->key_dim},
                                     .heads = m->kv_heads,
                                     .width = m->key_dim,
                                     .normed = key_norm ? m->key_dim : 0,
                                     .norm = key_norm};
    job.values = (struct head_operand){.rows = {values_of(p), stride, m->value_dim},
                                       .heads = m->kv_heads,
                                       .width = m->value_dim,
                                       .normed = m->value_norm ? m->value_dim : 0};
    if (p->keys_only) job.queries.heads = 0;
    MIXER_RUN(p, store_kv, &job);
}

float *gqa_forward(const struct mixer_pass *p) {
    const struct mixer_config *m = p->config;
    struct attention_operands attention = dense_attention(p);
    project_qkv(p);
    store_kv(p);
    indexer_select_blocks(p);
    if (!p->wanted.count) return attention.out;
    (m->bidirectional ? attend_blocks : attend_selected)(p, attention);
    if (m->gated_heads)
        MIXER_RUN(p, finish_heads,
                  &(struct finish_heads_operands){.range = p->wanted,
                                                  .results = attention.out,
                                                  .heads = m->heads,
                                                  .width = m->value_dim,
                                                  .queries = attention.queries,
                                                  .query_width = attention.query_width});
    return attention.out;
}
