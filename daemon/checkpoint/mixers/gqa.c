/* Grouped-query attention's tensors, KV cache and buffers. */
#include "daemon/checkpoint/mixers/mixers.h"

static void add_weights(struct search *search, int layer) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    const struct mixer_config *m = layer_mixer(d, layer);
    int64_t queries = (int64_t)m->heads * mixer_query_width(m), keys = (int64_t)m->kv_heads * m->key_dim;
    int64_t values = (int64_t)m->kv_heads * m->value_dim, input = mixer_input_width(d, m);
    add_matrix(search, layer, W_Q, queries, input);
    add_matrix(search, layer, W_K, keys, input);
    if (!m->values_from_keys) add_matrix(search, layer, W_V, values, input);
    if (b->attention_bias || b->checkpoint->kind == CHECKPOINT_GGUF) {
        add_vector(search, layer, W_Q_BIAS, queries, b->attention_bias);
        add_vector(search, layer, W_K_BIAS, keys, b->attention_bias);
        if (!m->values_from_keys) add_vector(search, layer, W_V_BIAS, values, b->attention_bias);
        add_vector(search, layer, W_O_BIAS, d->hidden, false);
    }
    if (b->head_norms != NORMS_NONE) {
        bool all = b->head_norms == NORMS_OVER_ALL_HEADS, required = b->head_norms != NORMS_IF_PRESENT;
        /* A GPU applies such a norm in place first, and would then read normed keys as the values. */
        if (all && m->values_from_keys)
            faults_add(
                search->faults,
                "layer %d takes its values from its keys, which kmoe supports only with a key norm for each head",
                layer);
        add_vector(search, layer, W_Q_NORM, all ? queries : m->key_dim, required);
        add_vector(search, layer, W_K_NORM, all ? keys : m->key_dim, required);
    }
    if (b->sinks) add_vector(search, layer, W_SINKS, m->heads, true);
    add_matrix(search, layer, W_O, d->hidden, (int64_t)m->heads * m->value_dim);
    add_indexer(search, layer);
}

static struct mixer_needs needs(const struct description *d, const struct layer *layer) {
    const struct mixer_config *m = &layer->mixer;
    struct mixer_needs own = {.kv_heads = m->kv_heads,
                              .key_dim = m->key_dim,
                              .value_dim = m->value_dim,
                              .separate_values = true,
                              .query = (int64_t)m->heads * mixer_query_width(m),
                              .key_value = mixer_cache_width(m),
                              .attended = (int64_t)m->heads * m->value_dim};
    return with_indexer_needs(own, d, layer);
}

const struct mixer_spec gqa_spec = {add_weights, needs};
