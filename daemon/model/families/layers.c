/* The settings of each kind of attention and feed-forward layer. */
#include "daemon/model/families/family.h"

/* The norms of the latents ignore rms_norm_eps. */
#define LATENT_NORM_EPSILON 1e-6F

static void refuse_windows(const struct settings *s, const struct description *d) {
    if (setting_flag(s, "use_sliding_window", NULL, false) && !setting_is_null(s, "sliding_window") &&
        setting_count(s, "max_window_layers", NULL, 0, 0) < d->layers)
        setting_refuse(s, "use_sliding_window", NULL, "kmoe does not implement sliding-window attention");
    double window = setting_number(s, NULL, "attention.sliding_window", 0);
    if (window > 0 && window < (double)d->context)
        setting_refuse(s, NULL, "attention.sliding_window", "kmoe does not implement sliding-window attention");
}

static void check_heads(const struct settings *s, const struct description *d) {
    if ((int64_t)d->heads * (d->key_dim + d->value_dim) > LIMIT_SETTING_COUNT)
        setting_refuse(s, "num_attention_heads", "attention.head_count",
                       "so many heads of %d values are over the limit", d->key_dim);
}

void configure_grouped_attention(const struct settings *s, struct blueprint *b, bool interleaved) {
    struct description *d = b->description;
    d->attention = ATTENTION_GQA;
    d->kv_heads = setting_count(s, "num_key_value_heads", "attention.head_count_kv", d->heads, 1);
    if (d->heads % d->kv_heads && s->faults->count == 0)
        setting_refuse(s, "num_key_value_heads", "attention.head_count_kv", "it must divide the %d heads", d->heads);
    int64_t even_share = d->hidden / d->heads;
    d->key_dim = setting_count(s, "head_dim", "attention.key_length", (double)even_share, 2);
    d->value_dim = setting_count(s, NULL, "attention.value_length", d->key_dim, 1);
    d->attention_scale = (float)(1 / sqrt(d->key_dim));
    b->attention_bias = setting_flag(s, "attention_bias", NULL, false);
    check_heads(s, d);
    refuse_windows(s, d);

    d->rope.dims = setting_count(s, NULL, "rope.dimension_count", d->key_dim, 2);
    d->rope.interleaved = interleaved;
    if (d->rope.dims % 2 || d->rope.dims > d->key_dim)
        setting_refuse(s, "head_dim", "rope.dimension_count", "rope needs an even number of a head's %d values",
                       d->key_dim);
    configure_rope(s, b);
}

/* Newer GGUF files give the latent's sizes as key_length and value_length, and the heads' under *_mla. */
void configure_latent_attention(const struct settings *s, struct blueprint *b, bool interleaved) {
    struct description *d = b->description;
    d->attention = ATTENTION_MLA;
    d->kv_heads = 1;
    d->latent_norm_epsilon = LATENT_NORM_EPSILON;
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

void configure_experts(const struct settings *s, struct blueprint *b, const char *count_key, const char *width_key) {
    struct routing *routing = &b->description->routing;
    routing->experts = setting_count(s, count_key, "expert_count", REQUIRED, 1);
    routing->top_k = setting_count(s, "num_experts_per_tok", "expert_used_count", REQUIRED, 1);
    if (routing->top_k > routing->experts && s->faults->count == 0)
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
        setting_refuse(s, "moe_layer_freq", NULL, "every layer after the dense ones must have experts");
}

void configure_expert_groups(const struct settings *s, struct blueprint *b, int groups, int top_groups) {
    struct routing *r = &b->description->routing;
    groups = setting_count(s, "n_group", "expert_group_count", groups, 0);
    if (groups <= 1) return;
    top_groups = setting_count(s, "topk_group", "expert_group_used_count", top_groups, 1);
    if (s->faults->count) return;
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
