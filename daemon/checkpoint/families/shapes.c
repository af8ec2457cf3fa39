/* The weights that a model needs, with their shapes. */
#include "daemon/checkpoint/families/search.h"
#include "kernels/arithmetic.h"

static enum value_change change_of(const struct blueprint *b, enum role role) {
    if (b->checkpoint->kind == CHECKPOINT_GGUF) return CHANGE_NOTHING;
    if (role == W_DELTA_DECAY_SCALE) return CHANGE_TO_MINUS_EXP;
    bool norm = role == W_OUTPUT_NORM || role == W_ATTENTION_NORM || role == W_FFN_NORM || role == W_Q_NORM ||
                role == W_K_NORM || role == W_POST_ATTENTION_NORM || role == W_MTP_EMBEDDING_NORM ||
                role == W_MTP_HIDDEN_NORM || role == W_MTP_OUTPUT_NORM;
    return norm && b->centred_norms ? CHANGE_ADD_ONE : CHANGE_NOTHING;
}

static void add_weight(struct search *search, struct weight weight, bool required) {
    struct description *d = search->blueprint->description;
    if (!search_weight(search, &weight, required)) return;
    weight.change = change_of(search->blueprint, weight.role);
    weight.index = d->weight_count++;
    d->weights[weight.index] = weight;
    const struct weight **of = weight.layer == NO_LAYER ? d->global.of : d->layer[weight.layer].of;
    of[weight.role] = &d->weights[weight.index];
}

static void add_stack(struct search *search, int layer, enum role role, int64_t count, int64_t rows, int64_t cols) {
    add_weight(search, (struct weight){.role = role, .layer = layer, .count = count, .rows = rows, .cols = cols}, true);
}

static void add_matrix(struct search *search, int layer, enum role role, int64_t rows, int64_t cols) {
    add_stack(search, layer, role, 1, rows, cols);
}

static void add_vector(struct search *search, int layer, enum role role, int64_t length, bool required) {
    struct weight weight = {.role = role, .layer = layer, .vector = true, .count = 1, .rows = 1, .cols = length};
    add_weight(search, weight, required);
}

static void add_table(struct search *search, int layer, enum role role, int64_t rows, int64_t cols) {
    struct weight weight = {.role = role, .layer = layer, .vector = true, .count = 1, .rows = rows, .cols = cols};
    add_weight(search, weight, true);
}

static bool has(const struct search *search, int layer, enum role role) {
    return search_has(search, &(struct weight){.role = role, .layer = layer});
}

static void add_mix(struct search *search, int layer, enum role role) {
    const struct description *d = search->blueprint->description;
    if (!d->streams.count) return;
    int rows = role == W_OUTPUT_MIX ? d->streams.count : stream_logits(&d->streams);
    add_matrix(search, layer, role, rows, d->streams.count * d->hidden);
    add_vector(search, layer, role + 1, rows, true);
    add_vector(search, layer, role + 2, role == W_OUTPUT_MIX ? 1 : 3, true);
}

/* The first recurrent layer tells how all have their inputs. */
static void add_gated_delta_net(struct search *search, int layer) {
    struct description *d = search->blueprint->description;
    struct delta_shape *delta = &d->delta;
    int64_t heads = delta->value_heads, values = heads * delta->value_dim;
    int first = 0;
    while (!search->blueprint->kinds.recurrent[first]) first++;
    delta->inputs_by_head = has(search, first, W_DELTA_BY_HEAD);
    delta->rates_by_head = has(search, first, W_DELTA_RATES_BY_HEAD);
    delta->tiled &= !delta->inputs_by_head && !delta->rates_by_head;
    if (delta->inputs_by_head) {
        add_matrix(search, layer, W_DELTA_BY_HEAD, delta_first_rate(delta), d->hidden);
    } else {
        add_matrix(search, layer, W_DELTA_QKV, delta_channels(delta), d->hidden);
        add_matrix(search, layer, W_DELTA_GATES, values, d->hidden);
    }
    if (delta->rates_by_head) {
        add_matrix(search, layer, W_DELTA_RATES_BY_HEAD, 2 * heads, d->hidden);
    } else {
        add_matrix(search, layer, W_DELTA_RATES, heads, d->hidden);
        add_matrix(search, layer, W_DELTA_DECAYS, heads, d->hidden);
    }
    add_table(search, layer, W_DELTA_TAPS, delta->taps, delta_channels(delta));
    add_vector(search, layer, W_DELTA_DECAY_BIAS, heads, true);
    add_vector(search, layer, W_DELTA_DECAY_SCALE, heads, true);
    add_vector(search, layer, W_DELTA_NORM, delta->value_dim, true);
    add_matrix(search, layer, W_O, d->hidden, values);
}

/* `values` is W_POOL_VALUES or W_INDEX_K. */
static void add_pooling(struct search *search, int layer, enum role values, int64_t width) {
    const struct description *d = search->blueprint->description;
    const struct mixer_config *m = layer_mixer(search->blueprint->description, layer);
    int64_t channels = m->selects ? 2 * width : width;
    add_matrix(search, layer, values, channels, d->hidden);
    add_matrix(search, layer, values + 1, channels, d->hidden);
    add_table(search, layer, values + 2, m->ratio, channels);
    add_vector(search, layer, values + 3, width, true);
}

static void add_index(struct search *search, int layer) {
    const struct description *d = search->blueprint->description;
    const struct mixer_config *m = layer_mixer(search->blueprint->description, layer);
    if (m->kind == MIXER_COMPRESSED) {
        add_pooling(search, layer, W_INDEX_K, d->index.dim);
    } else {
        add_matrix(search, layer, W_INDEX_K, d->index.dim, d->hidden);
        add_vector(search, layer, W_INDEX_NORM, d->index.dim, true);
        add_vector(search, layer, W_INDEX_NORM_BIAS, d->index.dim, true);
    }
    add_matrix(search, layer, W_INDEX_Q, (int64_t)d->index.heads * d->index.dim, m->q_rank);
    add_matrix(search, layer, W_INDEX_WEIGHTS, d->index.heads, d->hidden);
}

static void add_compressed_attention(struct search *search, int layer) {
    const struct description *d = search->blueprint->description;
    const struct mixer_config *m = layer_mixer(search->blueprint->description, layer);
    int64_t queries = (int64_t)m->heads * m->key_dim;
    add_matrix(search, layer, W_Q_A, m->q_rank, d->hidden);
    add_vector(search, layer, W_Q_A_NORM, m->q_rank, true);
    add_matrix(search, layer, W_Q, queries, m->q_rank);
    add_matrix(search, layer, W_KV_A, m->key_dim, d->hidden);
    add_vector(search, layer, W_KV_A_NORM, m->key_dim, true);
    add_vector(search, layer, W_SINKS, m->heads, true);
    if (m->ratio) add_pooling(search, layer, W_POOL_VALUES, m->key_dim);
    add_stack(search, layer, W_O_GROUPS, m->output_groups, m->output_rank, queries / m->output_groups);
    add_matrix(search, layer, W_O, d->hidden, (int64_t)m->output_groups * m->output_rank);
}

static void add_grouped_attention(struct search *search, int layer) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    const struct mixer_config *m = layer_mixer(search->blueprint->description, layer);
    int64_t queries = (int64_t)m->heads * mixer_query_width(m), keys = (int64_t)m->kv_heads * m->key_dim;
    int64_t values = (int64_t)m->kv_heads * m->value_dim;
    add_matrix(search, layer, W_Q, queries, d->hidden);
    add_matrix(search, layer, W_K, keys, d->hidden);
    if (!m->values_from_keys) add_matrix(search, layer, W_V, values, d->hidden);
    if (b->attention_bias || b->checkpoint->kind == CHECKPOINT_GGUF) {
        add_vector(search, layer, W_Q_BIAS, queries, b->attention_bias);
        add_vector(search, layer, W_K_BIAS, keys, b->attention_bias);
        if (!m->values_from_keys) add_vector(search, layer, W_V_BIAS, values, b->attention_bias);
        add_vector(search, layer, W_O_BIAS, d->hidden, false);
    }
    if (b->head_norms != NORMS_NONE) {
        bool all = b->head_norms == NORMS_OVER_ALL_HEADS, required = b->head_norms != NORMS_IF_PRESENT;
        add_vector(search, layer, W_Q_NORM, all ? queries : m->key_dim, required);
        add_vector(search, layer, W_K_NORM, all ? keys : m->key_dim, required);
    }
    if (b->sinks) add_vector(search, layer, W_SINKS, m->heads, true);
}

static void add_latent_attention(struct search *search, int layer) {
    const struct description *d = search->blueprint->description;
    const struct mixer_config *m = layer_mixer(search->blueprint->description, layer);
    int64_t plain = m->key_dim - m->rope->dims;
    if (m->q_rank) {
        add_matrix(search, layer, W_Q_A, m->q_rank, d->hidden);
        add_vector(search, layer, W_Q_A_NORM, m->q_rank, true);
    }
    add_matrix(search, layer, W_Q, (int64_t)m->heads * m->key_dim, m->q_rank ? m->q_rank : d->hidden);
    add_matrix(search, layer, W_KV_A, m->kv_rank + m->rope->dims, d->hidden);
    add_vector(search, layer, W_KV_A_NORM, m->kv_rank, true);
    add_stack(search, layer, W_K_ABSORB, m->heads, m->kv_rank, plain);
    add_stack(search, layer, W_K_EXPAND, m->heads, plain, m->kv_rank);
    add_stack(search, layer, W_V_EXPAND, m->heads, m->value_dim, m->kv_rank);
}

/* A draft layer without an index attends to all its keys. */
static void add_attention(struct search *search, int layer) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    struct mixer_config *m = &d->layer[layer].mixer;
    if (layer >= d->layers && !has(search, layer, W_INDEX_Q)) m->ratio = m->selects = 0;
    add_vector(search, layer, W_ATTENTION_NORM, d->hidden, true);
    add_mix(search, layer, W_ATTENTION_MIX);
    if (b->kinds.recurrent[layer]) {
        add_gated_delta_net(search, layer);
    } else if (m->kind == MIXER_COMPRESSED) {
        add_compressed_attention(search, layer);
    } else {
        (m->kind == MIXER_MLA ? add_latent_attention : add_grouped_attention)(search, layer);
        add_matrix(search, layer, W_O, d->hidden, (int64_t)m->heads * m->value_dim);
    }
    if (m->selects && b->kinds.indexed[layer]) add_index(search, layer);
    if (b->post_attention_norm) add_vector(search, layer, W_POST_ATTENTION_NORM, d->hidden, true);
}

static void add_layer(struct search *search, int layer) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    add_attention(search, layer);
    add_mix(search, layer, W_FFN_MIX);
    add_vector(search, layer, W_FFN_NORM, d->hidden, true);
    int64_t width = b->sparse[layer] ? b->shared_width : max64(b->dense_width, 1), experts = d->routing.experts;
    if (width) {
        add_matrix(search, layer, W_GATE, width, d->hidden);
        add_matrix(search, layer, W_UP, width, d->hidden);
        add_matrix(search, layer, W_DOWN, d->hidden, width);
    }
    if (b->post_ffn_norm) add_vector(search, layer, W_POST_FFN_NORM, d->hidden, true);
    if (b->layer_scale) add_vector(search, layer, W_LAYER_SCALE, 1, true);
    if (!b->sparse[layer]) return;
    if (b->parallel_mlp) {
        add_vector(search, layer, W_EXPERTS_NORM, d->hidden, true);
        add_vector(search, layer, W_POST_EXPERTS_NORM, d->hidden, true);
        add_vector(search, layer, W_POST_MLP_NORM, d->hidden, true);
    }
    if (b->router_norm) add_vector(search, layer, W_ROUTER_NORM, d->hidden, true);
    if (b->expert_scales) add_vector(search, layer, W_EXPERT_SCALES, experts, true);
    add_matrix(search, layer, W_ROUTER, experts, d->hidden);
    if (b->router_bias || b->checkpoint->kind == CHECKPOINT_GGUF)
        add_vector(search, layer, W_ROUTER_BIAS, experts,
                   b->router_bias && b->checkpoint->kind != CHECKPOINT_GGUF && !b->kinds.tabled[layer]);
    if (b->kinds.tabled[layer]) add_table(search, layer, W_ROUTER_TABLE, d->vocabulary, d->routing.top_k);
    add_stack(search, layer, W_EXPERT_GATE, experts, b->expert_width, d->hidden);
    add_stack(search, layer, W_EXPERT_UP, experts, b->expert_width, d->hidden);
    add_stack(search, layer, W_EXPERT_DOWN, experts, d->hidden, b->expert_width);
    if (b->shared_gate && width) add_matrix(search, layer, W_SHARED_GATE, 1, d->hidden);
    if (!b->expert_biases) return;
    add_vector(search, layer, W_LOGIT_BIAS, experts, true);
    for (enum role role = W_EXPERT_GATE_BIAS; role <= W_EXPERT_DOWN_BIAS; role++)
        add_weight(search,
                   (struct weight){.role = role,
                                   .layer = layer,
                                   .vector = true,
                                   .count = experts,
                                   .rows = 1,
                                   .cols = role == W_EXPERT_DOWN_BIAS ? d->hidden : b->expert_width},
                   true);
}

static void add_mtp_layer(struct search *search, int layer) {
    const struct description *d = search->blueprint->description;
    struct weight copy = {.layer = layer, .count = 1, .rows = d->vocabulary, .cols = d->hidden};
    search->blueprint->sparse[layer] = d->routing.experts > 0;
    add_layer(search, layer);
    add_vector(search, layer, W_MTP_EMBEDDING_NORM, d->hidden, true);
    add_vector(search, layer, W_MTP_HIDDEN_NORM, d->hidden, true);
    add_matrix(search, layer, W_MTP_PROJECTION, d->hidden, 2 * d->hidden);
    add_vector(search, layer, W_MTP_OUTPUT_NORM, d->hidden, false);
    if (search->blueprint->checkpoint->scope != CHECKPOINT_WHOLE) return;
    copy.role = W_MTP_EMBEDDING;
    add_weight(search, copy, false);
    copy.role = W_MTP_HEAD;
    add_weight(search, copy, false);
}

void shapes_add_all(struct search *search) {
    const struct description *d = search->blueprint->description;
    add_matrix(search, NO_LAYER, W_EMBEDDING, d->vocabulary, d->hidden);
    for (int layer = 0; layer < d->layers; layer++) add_layer(search, layer);
    add_mix(search, NO_LAYER, W_OUTPUT_MIX);
    add_vector(search, NO_LAYER, W_OUTPUT_NORM, d->hidden, true);
    /* As in transformers, a head in the file counts even where the settings tie it to the embedding. */
    struct weight head = {.role = W_HEAD, .layer = NO_LAYER, .count = 1, .rows = d->vocabulary, .cols = d->hidden};
    add_weight(search, head, !search->blueprint->tied);
    for (int layer = d->layers; layer < description_all_layers(d); layer++) add_mtp_layer(search, layer);
}
