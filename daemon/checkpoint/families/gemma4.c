/* Gemma 4: sliding-window and full attention with head sizes and RoPEs of their own, post-norms, GeGLU, logit
 * soft-capping, and in its MoE a dense MLP beside the experts. */
#include <json-c/json.h>
#include <stdio.h>
#include <string.h>

#include "daemon/checkpoint/families/family.h"

enum { SLIDING_ROPE, FULL_ROPE }; /* in description.ropes */
enum { USUAL_PERIOD = 6, MAX_LAYER_DIGITS = 4 };

static const struct setting_default defaults[] = {
    {"vocab_size", 262144},
    {"hidden_size", 2304},
    {"intermediate_size", 9216},
    {"num_hidden_layers", 30},
    {"num_attention_heads", 8},
    {"num_key_value_heads", 4},
    {"head_dim", 256},
    {"global_head_dim", 512},
    {"max_position_embeddings", 131072},
    {"sliding_window", 512},
    {"hidden_size_per_layer_input", 256},
    {NULL, 0},
};

static const struct tensor_form forms[] = {
    {W_POST_ATTENTION_NORM, "post_attention_layernorm.weight", PART_WHOLE, false},
    {W_FFN_NORM, "pre_feedforward_layernorm.weight", PART_WHOLE, false},
    {W_POST_FFN_NORM, "post_feedforward_layernorm.weight", PART_WHOLE, false},
    {W_EXPERTS_NORM, "pre_feedforward_layernorm_2.weight", PART_WHOLE, false},
    {W_POST_EXPERTS_NORM, "post_feedforward_layernorm_2.weight", PART_WHOLE, false},
    {W_POST_MLP_NORM, "post_feedforward_layernorm_1.weight", PART_WHOLE, false},
    {W_ROUTER, "router.proj.weight", PART_WHOLE, false},
    {W_ROUTER_NORM, "router.scale", PART_WHOLE, false},
    {W_EXPERT_SCALES, "router.per_expert_scale", PART_WHOLE, false},
    {W_LAYER_SCALE, "layer_scalar", PART_WHOLE, false},
    {W_EXPERT_GATE, "experts.gate_up_proj", PART_FIRST_HALF, false},
    {W_EXPERT_UP, "experts.gate_up_proj", PART_SECOND_HALF, false},
    {W_EXPERT_DOWN, "experts.down_proj", PART_WHOLE, false},
    {W_EXPERT_GATE, "experts.*.gate_proj.weight", PART_WHOLE, false},
    {W_EXPERT_UP, "experts.*.up_proj.weight", PART_WHOLE, false},
    {W_EXPERT_DOWN, "experts.*.down_proj.weight", PART_WHOLE, false},
    {0},
};

static void refuse_what_is_not_built(const struct settings *s, const struct blueprint *b) {
    if (setting_count(s, "hidden_size_per_layer_input", "embedding_length_per_layer_input", 0, 0))
        setting_refuse_size(s, "hidden_size_per_layer_input", "embedding_length_per_layer_input",
                            "kmoe has no per-layer embeddings, so it needs 0; use Gemma 4's 26B-A4B or 31B");
    if (setting_count(s, "num_kv_shared_layers", "attention.shared_kv_layers", 0, 0))
        setting_refuse_size(s, "num_kv_shared_layers", "attention.shared_kv_layers",
                            "kmoe's layers do not share a KV cache; use Gemma 4's 26B-A4B or 31B");
    setting_dismiss(s, "vocab_size_per_layer_input", NULL); /* these apply only with those */
    setting_dismiss(s, "use_double_wide_mlp", NULL);
    setting_choice(s, "use_bidirectional_attention", NULL, (const char *const[]){"vision", NULL});
    setting_choice(s, "hidden_activation", NULL, (const char *const[]){"gelu_pytorch_tanh", NULL});
    setting_choice(s, NULL, "rope.scaling.type", (const char *const[]){"none", NULL});
    if (b->rope_scaling)
        faults_add(s->faults, "--rope-scaling does not apply to Gemma 4, which has two RoPEs; leave it out");
}

/* The settings in one of config.json's objects. They are empty if there is none. */
static struct settings within(const struct settings *s, const char *key) {
    struct settings inner = *s;
    inner.config = setting_json(s, key);
    inner.defaults = NULL;
    if (inner.config && !json_object_is_type(inner.config, json_type_object)) {
        setting_refuse_size(s, key, NULL, "it must be an object");
        inner.config = NULL;
    }
    return inner;
}

/* transformers saves a layer's own settings under its number, which it pads with zeros. */
static struct settings settings_of_layer(const struct settings *s, int layer) {
    struct settings all = within(s, "per_layer_config");
    char key[16];
    for (int digits = 1; digits <= MAX_LAYER_DIGITS; digits++) {
        snprintf(key, sizeof key, "%0*d", digits, layer);
        if (setting_given(&all, key, NULL)) break;
    }
    return within(&all, key);
}

static int head_size(const struct settings *s, int layer, bool full) {
    if (s->metadata)
        return setting_count(s, NULL, full ? "attention.key_length" : "attention.key_length_swa", REQUIRED, 2);
    struct settings own = settings_of_layer(s, layer);
    bool global = full && !setting_given(s, "per_layer_config", NULL);
    return setting_count(&own, "head_dim", NULL,
                         setting_count(s, global ? "global_head_dim" : "head_dim", NULL, REQUIRED, 2), 2);
}

static int kv_heads_in_gguf(const struct settings *s, const struct blueprint *b, int layer) {
    const char *key = "attention.head_count_kv";
    if (!setting_is_list(s, key)) return setting_count(s, NULL, key, REQUIRED, 1);
    int64_t heads = 0;
    setting_dismiss(s, NULL, key);
    metadata_integer(metadata_find(s->metadata, "gemma4.attention.head_count_kv"), layer, &heads);
    return heads >= 1 && heads <= b->mixer.heads ? (int)heads : 0;
}

static int kv_heads_in_config(const struct settings *s, int layer, bool values_from_keys) {
    struct settings own = settings_of_layer(s, layer);
    int heads = setting_count(s, "num_key_value_heads", NULL, REQUIRED, 1);
    int global = setting_count(s, "num_global_key_value_heads", NULL, heads, 1);
    if (values_from_keys && !setting_given(s, "per_layer_config", NULL)) return global;
    if (own.config && json_object_object_length(own.config) >
                          setting_given(&own, "head_dim", NULL) + setting_given(&own, "num_key_value_heads", NULL))
        setting_refuse(s, "per_layer_config", NULL,
                       "only \"head_dim\" and \"num_key_value_heads\" may differ by layer");
    return setting_count(&own, "num_key_value_heads", NULL, heads, 1);
}

/* A "proportional" RoPE has a whole head's frequencies, and rotates only the first of its pairs. */
static void rope_from_config(const struct settings *s, struct rope *rope, bool full) {
    struct settings both = within(s, "rope_parameters"),
                    own = within(&both, full ? "full_attention" : "sliding_attention");
    bool usual = !both.config;
    bool proportional =
        usual ? full : setting_choice(&own, "rope_type", NULL, (const char *const[]){"default", "proportional", NULL});
    double base = setting_positive(&own, "rope_theta", NULL, !usual ? REQUIRED : full ? 1e6 : 1e4);
    if (!rope_fill(s, rope, base) || !proportional) return;
    double share = setting_number(&own, "partial_rotary_factor", NULL, usual ? 0.25 : 1);
    float factor = (float)setting_positive(&own, "factor", NULL, 1);
    for (int i = 0; i < rope->dims / 2; i++)
        rope->frequencies[i] = i < floor(share * rope->dims / 2) ? rope->frequencies[i] / factor : 0;
}

/* GGUF leaves a pair as it is by a divisor of 1e30. */
static void rope_from_gguf(const struct settings *s, const struct blueprint *b, struct rope *rope, bool full) {
    const char *dims = full ? "rope.dimension_count" : "rope.dimension_count_swa";
    const char *values = full ? "attention.value_length" : "attention.value_length_swa";
    if (!setting_accept(s, NULL, dims, rope->dims)) setting_refuse(s, NULL, dims, "this family rotates whole heads");
    if (!setting_accept(s, NULL, values, rope->dims))
        setting_refuse_size(s, NULL, values, "values must be as wide as keys");
    if (!rope_fill(s, rope,
                   setting_positive(s, NULL, full ? "rope.freq_base" : "rope.freq_base_swa", full ? REQUIRED : 1e4)) ||
        !full)
        return;
    if (!checkpoint_find(b->checkpoint, "rope_freqs.weight") && !b->checkpoint->incomplete)
        faults_add(s->faults, "%s lacks the tensor rope_freqs.weight; convert or download it again", s->origin);
    rope_divide_by_tensor(b->checkpoint, rope, s->faults);
    for (int i = 0; i < rope->dims / 2; i++) {
        if (rope->frequencies[i] < 1e-20F) rope->frequencies[i] = 0;
        if (isfinite(rope->frequencies[i])) continue;
        faults_add(s->faults, "%s: rope_freqs.weight gives a frequency that is not finite; download it again",
                   s->origin);
        break;
    }
}

static void add_rope_of(const struct settings *s, struct blueprint *b, int layer, bool full) {
    struct rope *rope = add_rope(b, head_size(s, layer, full), false);
    rope->recipe.factor = 1;
    if (rope->dims % 2)
        faults_add(s->faults, "%s: a head has %d values, but for RoPE that must be even", s->origin, rope->dims);
    if (s->metadata)
        rope_from_gguf(s, b, rope, full);
    else
        rope_from_config(s, rope, full);
}

/* As in transformers, the last layer has no window, whatever layer_types says. */
static void configure_attention(const struct settings *s, struct blueprint *b) {
    int last = b->description->layers - 1;
    b->mixer.kind = MIXER_GQA;
    b->mixer.scale = 1;
    b->mixer.value_norm = b->post_attention_norm = true;
    b->head_norms = NORMS_FOR_EACH_HEAD;
    b->attention_bias = setting_flag(s, "attention_bias", NULL, false);
    setting_dismiss(s, "global_head_dim", NULL); /* per_layer_config replaces it */
    add_rope_of(s, b, -1, false);
    add_rope_of(s, b, last, true);
    for (int layer = 0; layer <= last; layer++) b->windowed[layer] = (layer + 1) % USUAL_PERIOD;
    configure_windows(s, b, (struct window_layers){0, 0, 1});
    b->window = setting_count(s, "sliding_window", "attention.sliding_window", REQUIRED, 1);
    if (!s->metadata) b->windowed[last] = false;
}

static void configure_moe(const struct settings *s, struct blueprint *b) {
    struct routing *routing = &b->description->routing;
    routing->experts = setting_count(s, "num_experts", "expert_count", REQUIRED, 1);
    routing->top_k = setting_count(s, "top_k_experts", "expert_used_count", REQUIRED, 1);
    if (routing->top_k > routing->experts && !s->faults->sizes_unknown)
        setting_refuse(s, "top_k_experts", "expert_used_count", "there are only %d experts", routing->experts);
    routing->normalize = true;
    b->expert_width = setting_count(s, "moe_intermediate_size", "expert_feed_forward_length", REQUIRED, 1);
    b->shared_width = setting_count(s, "intermediate_size", "feed_forward_length", REQUIRED, 1);
    b->parallel_mlp = b->router_norm = b->expert_scales = true;
    for (int layer = 0; layer < b->description->layers; layer++) b->sparse[layer] = true;
}

static void configure(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    refuse_what_is_not_built(s, b);
    configure_attention(s, b);
    b->mtp_layers = 0; /* its MTP is a model apart */
    b->post_ffn_norm = b->layer_scale = true;
    b->tied |= setting_flag(s, "tie_word_embeddings", NULL, true);
    b->gating = GEGLU;
    d->embedding_scale = sqrtf((float)d->hidden);
    d->logit_cap = (float)setting_number(s, "final_logit_softcapping", "final_logit_softcapping", 0);
    if (s->metadata ? setting_count(s, NULL, "expert_count", 0, 0) : setting_flag(s, "enable_moe_block", NULL, false))
        configure_moe(s, b);
}

static bool has_tensor(const struct blueprint *b, int layer, const char *name) {
    char full[64];
    snprintf(full, sizeof full, "blk.%d.%s.weight", layer, name);
    return checkpoint_find(b->checkpoint, full);
}

static void configure_layer(const struct settings *s, struct blueprint *b, int layer) {
    struct mixer_config *m = &b->description->layer[layer].mixer;
    bool full = !b->windowed[layer];
    m->rope = &b->description->ropes[full ? FULL_ROPE : SLIDING_ROPE];
    m->key_dim = m->value_dim = m->rope->dims;
    m->kv_heads = 1;
    if (s->faults->sizes_unknown) return;
    bool lacks_values = s->metadata ? !has_tensor(b, layer, "attn_v") && !has_tensor(b, layer, "attn_qkv")
                                    : setting_flag(s, "attention_k_eq_v", NULL, false);
    m->values_from_keys = full && lacks_values;
    int kv_heads = s->metadata ? kv_heads_in_gguf(s, b, layer) : kv_heads_in_config(s, layer, m->values_from_keys);
    if (!kv_heads || m->heads % kv_heads)
        setting_refuse_size(s, "num_attention_heads", "attention.head_count",
                            "it must be a multiple of layer %d's KV heads", layer);
    else if (head_size(s, layer, full) != m->key_dim)
        setting_refuse_size(s, "per_layer_config", NULL, "layers of one type must have one head_dim");
    else if ((int64_t)2 * m->heads * m->key_dim > MAX_SETTING_COUNT)
        setting_refuse_size(s, "num_attention_heads", "attention.head_count",
                            "so many heads of %d values are over the limit", m->key_dim);
    else
        m->kv_heads = kv_heads;
}

const struct family family_gemma4 = {
    .model_type = "gemma4_text",
    .architecture = "gemma4",
    .defaults = defaults,
    .forms = forms,
    .configure = configure,
    .configure_layer = configure_layer,
};
