/* The settings of each kind of attention and feed-forward layer. */
#include <json-c/json.h>
#include <stdio.h>
#include <string.h>

#include "daemon/model/families/family.h"

static void check_heads(const struct settings *s, const struct description *d) {
    if ((int64_t)d->heads * (d->key_dim + d->value_dim) > LIMIT_SETTING_COUNT)
        setting_refuse_size(s, "num_attention_heads", "attention.head_count",
                            "so many heads of %d values are over the limit", d->key_dim);
}

void configure_grouped_attention(const struct settings *s, struct blueprint *b, bool interleaved) {
    struct description *d = b->description;
    d->attention = ATTENTION_GQA;
    d->kv_heads = setting_count(s, "num_key_value_heads", "attention.head_count_kv", d->heads, 1);
    if (d->heads % d->kv_heads && !s->faults->sizes_unknown)
        setting_refuse_size(s, "num_key_value_heads", "attention.head_count_kv", "it must divide the %d heads",
                            d->heads);
    int64_t even_share = d->hidden / d->heads;
    d->key_dim = setting_count(s, "head_dim", "attention.key_length", (double)even_share, 2);
    d->value_dim = setting_count(s, NULL, "attention.value_length", d->key_dim, 1);
    d->attention_scale = (float)(1 / sqrt(d->key_dim));
    b->attention_bias = setting_flag(s, "attention_bias", NULL, false);
    check_heads(s, d);

    d->rope.dims = setting_count(s, NULL, "rope.dimension_count", rope_dims_of(s, b, d->key_dim), 2);
    d->rope.interleaved = interleaved;
    if (d->rope.dims % 2 || d->rope.dims > d->key_dim)
        setting_refuse(s, "head_dim", "rope.dimension_count", "rope needs an even number of a head's %d values",
                       d->key_dim);
    configure_rope(s, b);
}

void configure_windows(const struct settings *s, struct blueprint *b, struct window_layers usual) {
    struct description *d = b->description;
    int window = setting_count(s, "sliding_window", "attention.sliding_window", 0, 0);
    if (!setting_layer_kinds(s, "layer_types", "full_attention", "sliding_attention", d->layers, b->windowed))
        for (int layer = usual.first; layer < usual.end && layer < d->layers; layer += usual.step)
            b->windowed[layer] = true;
    for (int layer = 0; layer < d->layers; layer++)
        if (b->windowed[layer]) d->window = window;
}

/* Newer GGUF files give the latent's sizes as key_length and value_length, and the heads' under *_mla. */
void configure_latent_attention(const struct settings *s, struct blueprint *b, bool interleaved) {
    struct description *d = b->description;
    d->attention = ATTENTION_MLA;
    d->kv_heads = 1;
    d->latent_norm_epsilon = d->norm_epsilon; /* as in vLLM, SGLang and llama.cpp; transformers fixes 1e-6 */
    d->q_rank = setting_count(s, "q_lora_rank", "attention.q_lora_rank", 0, 0);
    d->kv_rank = setting_count(s, "kv_lora_rank", "attention.kv_lora_rank", REQUIRED, 1);
    d->rope.dims = setting_count(s, "qk_rope_head_dim", "rope.dimension_count", REQUIRED, 2);
    d->rope.interleaved = interleaved;
    if (d->rope.dims % 2) setting_refuse(s, "qk_rope_head_dim", "rope.dimension_count", "it must be even");

    bool newer = setting_given(s, NULL, "attention.key_length_mla");
    d->key_dim = s->metadata ? setting_count(s, NULL, newer ? "attention.key_length_mla" : "attention.key_length",
                                             REQUIRED, d->rope.dims + 1)
                             : setting_count(s, "qk_nope_head_dim", NULL, REQUIRED, 1) + d->rope.dims;
    d->value_dim =
        setting_count(s, "v_head_dim", newer ? "attention.value_length_mla" : "attention.value_length", REQUIRED, 1);
    check_heads(s, d);
    if (setting_flag(s, "attention_bias", NULL, false))
        setting_refuse(s, "attention_bias", NULL, "kmoe's latent attention has no biases");
    if (setting_number(s, NULL, "attention.temperature_scale", 0) != 0)
        setting_refuse(s, NULL, "attention.temperature_scale", "kmoe does not scale attention by position");
    d->attention_scale = (float)(configure_rope(s, b) / sqrt(d->key_dim));
}

void configure_index(const struct settings *s, struct blueprint *b, bool interleaved) {
    struct description *d = b->description;
    d->index.top_k = setting_count(s, "index_topk", "attention.indexer.top_k", REQUIRED, 1);
    d->index.heads = setting_count(s, "index_n_heads", "attention.indexer.head_count", REQUIRED, 1);
    d->index.dim = setting_count(s, "index_head_dim", "attention.indexer.key_length", REQUIRED, d->rope.dims);
    d->index.interleaved = interleaved;
    if ((int64_t)d->index.heads * d->index.dim > LIMIT_SETTING_COUNT)
        setting_refuse_size(s, "index_n_heads", "attention.indexer.head_count",
                            "so many heads of %d values are over the limit", d->index.dim);
    if (!d->q_rank)
        setting_refuse_size(s, "q_lora_rank", "attention.q_lora_rank", "the indexer's queries come from it");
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
    b->expert_width = setting_count(s, width_key, "expert_feed_forward_length", (double)b->dense_width, 1);
    for (int layer = 0; layer < b->description->layers; layer++) b->sparse[layer] = true;
}

void configure_shared_experts(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    configure_experts(s, b, "n_routed_experts", "moe_intermediate_size");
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
    struct json_object *list = json_object_object_get(s->config, "mlp_only_layers");
    bool valid = !list || json_object_is_type(list, json_type_array);
    for (size_t i = 0; list && valid && i < json_object_array_length(list); i++) {
        struct json_object *item = json_object_array_get_idx(list, i);
        valid = json_object_is_type(item, json_type_int) || json_object_is_type(item, json_type_double);
        int layer = json_object_get_int(item);
        if (layer >= 0 && layer < layers) b->sparse[layer] = false;
    }
    if (!valid) setting_refuse_size(s, "mlp_only_layers", NULL, "it must be a list of layers");
}

void configure_biased_routing(const struct settings *s, struct blueprint *b, bool normalize) {
    struct routing *routing = &b->description->routing;
    setting_choice(s, "scoring_func", NULL, (const char *const[]){"sigmoid", NULL});
    routing->scoring = SCORING_SIGMOID;
    routing->group_scoring = GROUP_BY_BEST_TWO;
    routing->normalize = normalize;
    b->router_bias = true;
}

void configure_expert_groups(const struct settings *s, struct blueprint *b, int groups, int top_groups) {
    struct routing *r = &b->description->routing;
    groups = setting_count(s, "n_group", "expert_group_count", groups, 0);
    if (groups <= 1) return;
    top_groups = setting_count(s, "topk_group", "expert_group_used_count", top_groups, 1);
    if (s->faults->sizes_unknown) return;
    int least = r->group_scoring == GROUP_BY_BEST_TWO ? 2 : 1, size = r->experts / groups;
    if (r->experts % groups || size < least)
        setting_refuse(s, "n_group", "expert_group_count", "it must divide the %d experts into groups of %d or more",
                       r->experts, least);
    else if (top_groups > groups || top_groups * size < r->top_k)
        setting_refuse(s, "topk_group", "expert_group_used_count",
                       "it must be at most the %d groups, and enough for %d experts", groups, r->top_k);
    r->groups = groups;
    r->top_groups = top_groups;
}
