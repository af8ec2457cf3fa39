/* The weights that a model needs, with their shapes. */
#include "daemon/checkpoint/families/drafter_parts.h"
#include "daemon/checkpoint/mixers/mixers.h"
#include "daemon/checkpoint/role_table.h"
#include "kernels/arithmetic.h"

static enum value_change change_of(const struct blueprint *b, enum role role) {
    if (b->checkpoint->kind == CHECKPOINT_GGUF) return CHANGE_NOTHING;
    if (role == W_DELTA_DECAY_SCALE) return CHANGE_TO_MINUS_EXP;
    return role_has(role, ROLE_MAY_BE_CENTRED) && b->centred_norms ? CHANGE_ADD_ONE : CHANGE_NOTHING;
}

struct weight *add_weight(struct search *search, struct weight weight, bool required) {
    struct description *d = search->blueprint->description;
    if (!search_weight(search, &weight, required)) return NULL;
    weight.change = change_of(search->blueprint, weight.role);
    weight.index = d->weight_count++;
    d->weights[weight.index] = weight;
    const struct weight **of = weight.layer == NO_LAYER ? d->global.of : d->layer[weight.layer].of;
    of[weight.role] = &d->weights[weight.index];
    return &d->weights[weight.index];
}

void add_stack(struct search *search, int layer, enum role role, int64_t count, int64_t rows, int64_t cols) {
    add_weight(search, (struct weight){.role = role, .layer = layer, .count = count, .rows = rows, .cols = cols}, true);
}

void add_matrix(struct search *search, int layer, enum role role, int64_t rows, int64_t cols) {
    add_stack(search, layer, role, 1, rows, cols);
}

void add_vector(struct search *search, int layer, enum role role, int64_t length, bool required) {
    struct weight weight = {.role = role, .layer = layer, .vector = true, .count = 1, .rows = 1, .cols = length};
    add_weight(search, weight, required);
}

void add_table(struct search *search, int layer, enum role role, int64_t rows, int64_t cols) {
    struct weight weight = {.role = role, .layer = layer, .vector = true, .count = 1, .rows = rows, .cols = cols};
    add_weight(search, weight, true);
}

bool has_weight(const struct search *search, int layer, enum role role) {
    return search_has(search, &(struct weight){.role = role, .layer = layer});
}

static enum residual_kind residual_at(const struct description *d, int layer) {
    return d->layer[layer == NO_LAYER ? 0 : layer].residual;
}

/* Gated residual streams have their own norm, and their other weights come with it. */
static void add_input_norm(struct search *search, int layer, struct mix_roles roles, bool required) {
    const struct description *d = search->blueprint->description;
    int64_t streams = d->streams.count, all = streams * d->hidden;
    if (residual_at(d, layer) != RESIDUAL_GATED) {
        add_vector(search, layer, roles.norm, d->hidden, required);
        return;
    }
    add_vector(search, layer, roles.gated_norm, all, true);
    if (roles.inject != ROLE_COUNT) add_table(search, layer, roles.inject, streams, all);
    add_matrix(search, layer, roles.down, d->streams.rank, all);
    add_stack(search, layer, roles.up, streams, d->hidden, d->streams.rank);
}

static void add_mix(struct search *search, int layer, struct mix_roles roles) {
    const struct description *d = search->blueprint->description;
    if (residual_at(d, layer) != RESIDUAL_MHC ||
        (layer == NO_LAYER && (d->streams.single_pass || search->blueprint->mean_head)))
        return;
    int rows = layer == NO_LAYER ? d->streams.count : stream_logits(&d->streams);
    add_matrix(search, layer, roles.matrix, rows, d->streams.count * d->hidden);
    add_vector(search, layer, roles.bias, rows, true);
    add_vector(search, layer, roles.scales, layer == NO_LAYER ? 1 : 3, true);
}

/* An MTP layer without an indexer attends to all its keys. */
static void add_mixer(struct search *search, int layer) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    struct mixer_config *m = &d->layer[layer].mixer;
    if (layer >= d->layers && !has_weight(search, layer, W_INDEX_Q)) m->ratio = m->selects = 0;
    add_input_norm(search, layer, ATTENTION_MIX_ROLES, true);
    add_mix(search, layer, ATTENTION_MIX_ROLES);
    mixer_spec_of(m->kind)->add_weights(search, layer);
    d->layer[layer].needs = mixer_spec_of(m->kind)->needs(d, &d->layer[layer]);
    if (b->post_attention_norm) add_vector(search, layer, W_POST_ATTENTION_NORM, d->hidden, true);
}

void add_layer(struct search *search, int layer) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    add_mixer(search, layer);
    add_ngram_weights(search, layer);
    add_mix(search, layer, FFN_MIX_ROLES);
    add_input_norm(search, layer, FFN_MIX_ROLES, true);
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
    for (int m = EXPERT_MATRICES; m < EXPERT_WEIGHTS; m++)
        add_weight(search,
                   (struct weight){.role = expert_role(m),
                                   .layer = layer,
                                   .vector = true,
                                   .count = experts,
                                   .rows = 1,
                                   .cols = expert_role(m) == W_EXPERT_DOWN_BIAS ? d->hidden : b->expert_width},
                   true);
}

static void add_mtp_layer(struct search *search, int layer) {
    const struct description *d = search->blueprint->description;
    struct weight copy = {.layer = layer, .count = 1, .rows = d->vocabulary, .cols = d->hidden};
    search->blueprint->sparse[layer] = d->routing.experts > 0;
    add_layer(search, layer);
    add_vector(search, layer, W_MTP_EMBEDDING_NORM, d->hidden, true);
    add_vector(search, layer, W_MTP_HIDDEN_NORM, description_mtp_streams(d) * d->hidden, true);
    if (has_weight(search, layer, W_MTP_PROJECTION)) {
        add_matrix(search, layer, W_MTP_PROJECTION, d->hidden, 2 * d->hidden);
    } else {
        add_matrix(search, layer, W_MTP_EMBEDDING_PROJECTION, d->hidden, d->hidden);
        add_matrix(search, layer, W_MTP_HIDDEN_PROJECTION, d->hidden, d->hidden);
    }
    add_input_norm(search, layer, MTP_OUTPUT_MIX_ROLES, false);
    if (search->blueprint->checkpoint->scope != CHECKPOINT_WHOLE) return add_short_mtp_head(search, layer);
    copy.role = W_MTP_EMBEDDING;
    add_weight(search, copy, false);
    copy.role = W_MTP_HEAD;
    add_weight(search, copy, false);
}

void add_output_norm(struct search *search) {
    add_mix(search, NO_LAYER, OUTPUT_MIX_ROLES);
    add_input_norm(search, NO_LAYER, OUTPUT_MIX_ROLES, true);
}

void shapes_add_all(struct search *search) {
    const struct description *d = search->blueprint->description;
    add_matrix(search, NO_LAYER, W_EMBEDDING, d->vocabulary, d->hidden);
    for (int layer = 0; layer < d->layers; layer++) add_layer(search, layer);
    add_output_norm(search);
    /* As in transformers, a head in the file counts even where the settings tie it to the embedding. */
    struct weight head = {.role = W_HEAD, .layer = NO_LAYER, .count = 1, .rows = d->vocabulary, .cols = d->hidden};
    add_weight(search, head, !search->blueprint->tied);
    for (int layer = d->layers; layer < description_all_layers(d); layer++) add_mtp_layer(search, layer);
}
