/* The settings of each kind of attention and feed-forward layer. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/families/family.h"
#include "proto/support/json.h"

enum { MAX_ROUNDS = 1000 };

static void check_heads(const struct settings *s, const struct mixer_config *m) {
    if ((int64_t)m->heads * (m->key_dim + m->value_dim) > MAX_SETTING_COUNT)
        setting_refuse_size(s, "num_attention_heads", "attention.head_count",
                            "so many heads of %d values are over the limit", m->key_dim);
}

/* Ollama lists the KV heads of each layer, with 0 for one of linear attention. */
static int count_kv_heads(const struct settings *s, struct blueprint *b) {
    struct mixer_config *m = &b->mixer;
    const char *key = "attention.head_count_kv";
    const struct description *d = b->description;
    if (!m->gated_heads || !setting_is_list(s, key)) return setting_count(s, "num_key_value_heads", key, m->heads, 1);
    int *counts = b->kinds.recurrent, heads = 0;
    bool alike = setting_layer_counts(s, NULL, key, d->layers, counts);
    for (int layer = 0; layer < d->layers; layer++) {
        if (!heads) heads = counts[layer];
        alike &= !counts[layer] || counts[layer] == heads;
        counts[layer] = !counts[layer];
    }
    if (!alike || !heads) setting_refuse_size(s, NULL, key, "every layer with attention must have the same number");
    return heads ? heads : 1;
}

void configure_head_rope(const struct settings *s, struct blueprint *b, const char *key, int dims, bool interleaved) {
    struct rope *rope = add_rope(b, dims, interleaved);
    b->mixer.rope = rope;
    if (rope->dims % 2 || rope->dims > b->mixer.key_dim)
        setting_refuse(s, key, "rope.dimension_count", "RoPE needs an even number of a head's %d values",
                       b->mixer.key_dim);
    configure_rope(s, b, rope);
}

void configure_grouped_attention(const struct settings *s, struct blueprint *b, bool interleaved) {
    struct description *d = b->description;
    struct mixer_config *m = &b->mixer;
    m->kind = MIXER_GQA;
    m->kv_heads = count_kv_heads(s, b);
    if (m->heads % m->kv_heads && !s->faults->sizes_unknown)
        setting_refuse_size(s, "num_key_value_heads", "attention.head_count_kv", "it must divide the %d heads",
                            m->heads);
    int64_t even_share = d->hidden / m->heads;
    m->key_dim = setting_count(s, "head_dim", "attention.key_length", (double)even_share, 2);
    m->value_dim = setting_count(s, NULL, "attention.value_length", m->key_dim, 1);
    m->scale = (float)(1 / sqrt(m->key_dim));
    b->attention_bias = setting_flag(s, "attention_bias", NULL, false);
    check_heads(s, m);

    int dims = setting_count(s, NULL, "rope.dimension_count", rope_dims_of(s, b, m->key_dim), 2);
    configure_head_rope(s, b, "head_dim", dims, interleaved);
}

/* A flag for each layer, or a period whose last layer alone has no window. */
static bool read_window_pattern(const struct settings *s, struct blueprint *b) {
    const char *key = "attention.sliding_window_pattern";
    if (!setting_given(s, NULL, key)) return false;
    int layers = b->description->layers, period = setting_is_list(s, key) ? -1 : setting_count(s, NULL, key, 0, 0);
    int *flags = calloc(layers, sizeof *flags);
    if (!flags) faults_add(s->faults, "out of memory");
    if (flags && period < 0) setting_layer_counts(s, NULL, key, layers, flags);
    for (int layer = 0; flags && layer < layers; layer++)
        b->windowed[layer] = period < 0 ? flags[layer] : !period || (layer + 1) % period;
    free(flags);
    return true;
}

void configure_windows(const struct settings *s, struct blueprint *b, struct window_layers usual) {
    struct description *d = b->description;
    b->window = setting_count(s, "sliding_window", "attention.sliding_window", 0, 0);
    if (!setting_layer_kinds(s, "layer_types", "full_attention", "sliding_attention", d->layers, b->windowed) &&
        !read_window_pattern(s, b))
        for (int layer = usual.first; layer < usual.end && layer < d->layers; layer += usual.step)
            b->windowed[layer] = true;
    if (!setting_accept(s, NULL, "rope.freq_base_swa", d->ropes[0].recipe.base))
        setting_refuse(s, NULL, "rope.freq_base_swa", "kmoe has one RoPE base for all layers");
}

void configure_optional_windows(const struct settings *s, struct blueprint *b, struct window_layers usual) {
    setting_dismiss(s, "max_window_layers", NULL);
    if (setting_flag(s, "use_sliding_window", NULL, false)) {
        configure_windows(s, b, usual);
    } else {
        setting_dismiss(s, "sliding_window", NULL);
        setting_dismiss(s, "layer_types", NULL);
    }
}

void configure_late_windows(const struct settings *s, struct blueprint *b) {
    int first = setting_count(s, "max_window_layers", NULL, 0, 0);
    configure_optional_windows(s, b, (struct window_layers){first, b->description->layers, 1});
}

/* Newer GGUF files give the latent's sizes as key_length and value_length, and the heads' under *_mla.
 * Ollama's glm4moelite has them the other way round. */
void configure_latent_attention(const struct settings *s, struct blueprint *b, bool interleaved) {
    struct mixer_config *m = &b->mixer;
    m->kind = MIXER_MLA;
    m->kv_heads = 1;
    m->q_rank = setting_count(s, "q_lora_rank", "attention.q_lora_rank", 0, 0);
    m->kv_rank = setting_count(s, "kv_lora_rank", "attention.kv_lora_rank", REQUIRED, 1);
    struct rope *rope =
        add_rope(b, setting_count(s, "qk_rope_head_dim", "rope.dimension_count", REQUIRED, 0), interleaved);
    m->rope = m->entry_rope = rope;
    if (m->rope->dims % 2) setting_refuse(s, "qk_rope_head_dim", "rope.dimension_count", "it must be even");

    bool newer = setting_given(s, NULL, "attention.key_length_mla") && strcmp(s->architecture, "glm4moelite") != 0;
    m->key_dim = s->metadata ? setting_count(s, NULL, newer ? "attention.key_length_mla" : "attention.key_length",
                                             REQUIRED, m->rope->dims + 1)
                             : setting_count(s, "qk_nope_head_dim", NULL, REQUIRED, 1) + m->rope->dims;
    m->value_dim =
        setting_count(s, "v_head_dim", newer ? "attention.value_length_mla" : "attention.value_length", REQUIRED, 1);
    check_heads(s, m);
    if (setting_flag(s, "attention_bias", NULL, false))
        setting_refuse(s, "attention_bias", NULL, "kmoe's latent attention has no biases");
    if (setting_number(s, NULL, "attention.temperature_scale", 0) != 0)
        setting_refuse(s, NULL, "attention.temperature_scale", "kmoe does not scale attention by position");
    m->scale = (float)(configure_rope(s, b, rope) / sqrt(m->key_dim));
}

/* The MTP layer of a model with mHC has a plain stream. */
static enum residual_kind residual_of(const struct description *d, int layer) {
    if (d->streams.rank) return RESIDUAL_GATED;
    return d->streams.count && layer < d->layers ? RESIDUAL_MHC : RESIDUAL_ADD;
}

void describe_layers(const struct settings *s, const struct family *family, struct blueprint *b) {
    struct description *d = b->description;
    for (int layer = 0; layer < d->layers + b->mtp_layers; layer++) {
        struct mixer_config *m = &d->layer[layer].mixer;
        *m = b->mixer;
        d->layer[layer].gating = b->gating;
        d->layer[layer].residual = residual_of(d, layer);
        if (b->kinds.recurrent[layer]) m->kind = MIXER_GATED_DELTA_NET;
        m->window = b->windowed[layer] ? b->window : 0;
        m->ratio = b->kinds.ratio[layer];
        m->selects = m->ratio && (b->kinds.indexed[layer] || m->kind == MIXER_MLA);
        if (family->configure_layer) family->configure_layer(s, b, layer);
    }
}

bool read_normalize(const struct settings *s, bool fallback) {
    const char *gguf_key = setting_given(s, NULL, "expert_weights_norm") ? "expert_weights_norm" : "norm_top_k_prob";
    return setting_flag(s, "norm_topk_prob", gguf_key, fallback);
}

/* The oldest GGUF files, and Ollama's, have no key for the experts' width. */
static int64_t width_of_stacks(const struct blueprint *b) {
    const struct checkpoint *checkpoint = b->checkpoint;
    for (int64_t i = 0; i < checkpoint->tensor_count; i++) {
        const struct tensor *tensor = &checkpoint->tensors[i];
        if (tensor->dimensions == 3 && strstr(tensor->name, ".ffn_down_exps.weight")) return tensor->shape[2];
    }
    return b->dense_width;
}

void configure_experts(const struct settings *s, struct blueprint *b, const char *count_key, const char *width_key) {
    struct routing *routing = &b->description->routing;
    /* transformers takes either of these names for the other. */
    const char *alias = strcmp(count_key, "num_local_experts") == 0 ? "num_experts" : "num_local_experts";
    if (!setting_given(s, count_key, NULL) && setting_given(s, alias, NULL)) count_key = alias;
    routing->experts = setting_count(s, count_key, "expert_count", REQUIRED, 1);
    routing->top_k = setting_count(s, "num_experts_per_tok", "expert_used_count", REQUIRED, 1);
    if (routing->top_k > routing->experts && !s->faults->sizes_unknown)
        setting_refuse(s, "num_experts_per_tok", "expert_used_count", "there are only %d experts", routing->experts);
    b->expert_width = setting_count(s, width_key, "expert_feed_forward_length", (double)width_of_stacks(b), 1);
    for (int layer = 0; layer < b->description->layers; layer++) b->sparse[layer] = true;
}

void configure_shared_experts(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    configure_experts(s, b, "n_routed_experts", "moe_intermediate_size");
    if (!s->metadata || !setting_accept(s, NULL, "expert_weights_scale", 0)) /* GGUF's 0 is no scaling */
        d->routing.scale = (float)setting_positive(s, "routed_scaling_factor", "expert_weights_scale", 1);
    b->shared_width = b->expert_width * setting_count(s, "n_shared_experts", "expert_shared_count", 0, 0);
    int dense = setting_count(s, "first_k_dense_replace", "leading_dense_block_count", 0, 0);
    for (int layer = 0; layer < d->layers; layer++) b->sparse[layer] = layer >= dense;
    if (setting_count(s, "moe_layer_freq", NULL, 1, 1) != 1)
        setting_refuse_size(s, "moe_layer_freq", NULL, "every layer after the dense ones must have experts");
}

void configure_gated_shared_expert(const struct settings *s, struct blueprint *b) {
    b->shared_width = setting_count(s, "shared_expert_intermediate_size", "expert_shared_feed_forward_length",
                                    (double)b->dense_width, 0);
    b->shared_gate = true;
}

void configure_dense_layers(const struct settings *s, struct blueprint *b) {
    int layers = b->description->layers, step = setting_count(s, "decoder_sparse_step", NULL, 1, 1);
    for (int layer = 0; layer < layers; layer++) {
        char dense[64]; /* GGUF has no key for this */
        snprintf(dense, sizeof dense, "blk.%d.ffn_up.weight", layer);
        b->sparse[layer] = (layer + 1) % step == 0 && !checkpoint_find(b->checkpoint, dense);
    }
    struct json_object *list = setting_json(s, "mlp_only_layers");
    bool valid = !list || json_object_is_type(list, json_type_array);
    for (size_t i = 0; list && valid && i < json_object_array_length(list); i++) {
        struct json_object *item = json_object_array_get_idx(list, i);
        valid = json_is_number(item);
        int layer = json_object_get_int(item);
        if (layer >= 0 && layer < layers) b->sparse[layer] = false;
    }
    if (!valid) setting_refuse_size(s, "mlp_only_layers", NULL, "it must be a list of layers");
}

void configure_shifted_swiglu(const struct settings *s, struct blueprint *b) {
    b->gating = (struct gating){(float)setting_positive(s, "swiglu_alpha", NULL, 1.702),
                                (float)setting_positive(s, "swiglu_limit", NULL, 7), 1, 0};
}

void configure_biased_routing(const struct settings *s, struct blueprint *b, bool normalize) {
    struct routing *routing = &b->description->routing;
    setting_choice(s, "scoring_func", NULL, (const char *const[]){"sigmoid", NULL});
    if (!setting_accept(s, NULL, "expert_gating_func", GGUF_GATING_SIGMOID) &&
        !setting_accept(s, NULL, "expert_gating_func", 0))
        setting_refuse(s, NULL, "expert_gating_func", "this family has only %d (sigmoid)", GGUF_GATING_SIGMOID);
    routing->scoring = SCORING_SIGMOID;
    routing->group_scoring = GROUP_BY_BEST_TWO;
    routing->normalize = normalize;
    b->router_bias = true;
}

void configure_swiglu_limit(const struct settings *s, struct blueprint *b, double fallback) {
    b->gating.limit = (float)setting_positive(s, "swiglu_limit", "swiglu_clamp_exp", fallback);
    if (!setting_accept(s, NULL, "swiglu_clamp_shexp", b->gating.limit))
        setting_refuse(s, NULL, "swiglu_clamp_shexp", "kmoe has one limit for the shared and the routed experts");
}

void configure_mhc(const struct settings *s, struct blueprint *b) {
    struct streams *streams = &b->description->streams;
    streams->count = setting_count(s, "hc_mult", "hyper_connection.count", REQUIRED, 1);
    streams->rounds = setting_count(s, "hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations", REQUIRED, 1);
    streams->epsilon = (float)setting_number(s, "hc_eps", "hyper_connection.epsilon", REQUIRED);
    if (streams->count > MAX_STREAMS)
        setting_refuse_size(s, "hc_mult", "hyper_connection.count", "the limit is %d", MAX_STREAMS);
    if (streams->rounds > MAX_ROUNDS)
        setting_refuse(s, "hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations", "the limit is %d", MAX_ROUNDS);
}

void configure_expert_groups(const struct settings *s, struct blueprint *b, int groups, int top_groups) {
    struct routing *r = &b->description->routing;
    groups = setting_count(s, "n_group", "expert_group_count", groups, 0);
    if (groups <= 1) return;
    top_groups = setting_count(s, "topk_group", "expert_group_used_count", top_groups, 1);
    if (s->faults->sizes_unknown) return;
    int min = r->group_scoring == GROUP_BY_BEST_TWO ? 2 : 1, size = r->experts / groups;
    if (r->experts % groups || size < min)
        setting_refuse(s, "n_group", "expert_group_count", "it must divide the %d experts into groups of %d or more",
                       r->experts, min);
    else if (top_groups > groups || top_groups * size < r->top_k)
        setting_refuse(s, "topk_group", "expert_group_used_count",
                       "it must be at most the %d groups, and enough for %d experts", groups, r->top_k);
    r->groups = groups;
    r->top_groups = top_groups;
}
