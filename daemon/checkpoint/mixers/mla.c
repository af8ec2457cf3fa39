/* MLA's tensors, KV cache and buffers. */
#include "daemon/checkpoint/mixers/mixers.h"

static void add_weights(struct search *search, int layer) {
    const struct description *d = search->blueprint->description;
    const struct mixer_config *m = layer_mixer(d, layer);
    int64_t plain = m->key_dim - m->rope->dims, input = mixer_input_width(d, m);
    if (m->q_rank) {
        add_matrix(search, layer, W_Q_A, m->q_rank, input);
        add_vector(search, layer, W_Q_A_NORM, m->q_rank, true);
    }
    add_matrix(search, layer, W_Q, (int64_t)m->heads * m->key_dim, m->q_rank ? m->q_rank : input);
    add_matrix(search, layer, W_KV_A, m->kv_rank + m->rope->dims, input);
    add_vector(search, layer, W_KV_A_NORM, m->kv_rank, true);
    add_stack(search, layer, W_K_ABSORB, m->heads, m->kv_rank, plain);
    add_stack(search, layer, W_K_EXPAND, m->heads, plain, m->kv_rank);
    add_stack(search, layer, W_V_EXPAND, m->heads, m->value_dim, m->kv_rank);
    add_matrix(search, layer, W_O, d->hidden, (int64_t)m->heads * m->value_dim);
    add_indexer(search, layer);
}

static struct mixer_needs needs(const struct description *d, const struct layer *layer) {
    const struct mixer_config *m = &layer->mixer;
    struct mixer_needs own = {.kv_heads = 1,
                              .key_dim = m->kv_rank + m->rope->dims,
                              .value_dim = m->kv_rank,
                              .wide = true,
                              .query_latent = m->q_rank,
                              .query = (int64_t)m->heads * m->key_dim,
                              .key_value = mixer_cache_width(m),
                              .latent = (int64_t)m->heads * m->kv_rank,
                              .attended = (int64_t)m->heads * m->value_dim};
    return with_indexer_needs(own, d, layer);
}

const struct mixer_spec mla_spec = {add_weights, needs};
