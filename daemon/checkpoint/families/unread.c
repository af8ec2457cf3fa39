/* Names the settings that no getter has read. */
#include <json-c/json.h>
#include <stdio.h>
#include <string.h>

#include "daemon/checkpoint/families/family.h"

/* Keys for training, for other programs, for images, or for the tokenizer, which has its own reader. Text has the same
 * position on every axis of M-RoPE, so its sections change nothing. */
static const char inert_in_config[] =
    "_* architectures auto_map model_type transformers_version torch_dtype dtype expert_dtype mamba_ssm_dtype "
    "use_cache quantization_config unsloth_* *_token_id *_token_index initializer_range *dropout *pdrop aux_loss_alpha "
    "seq_aux router_aux_loss_coef router_jitter_noise output_* pretraining_tp ep_size is_llama_config *vision* image_* "
    "video_* media_* ignore_index id2label label2id return_dict *.mrope_section *.mrope_interleaved *.finetuned "
    "*mtp* dspark_* speculators_* embed_requires_grad has_no_defaults_at_init target_model_type "
    "language_model_only transformers.js_config "
    "img_token_compression_config *projector* process_image_mode num_reward_heads "
    /* transformers 4 saves its defaults for generation in a text_config. */
    "add_cross_attention chunk_size_feed_forward diversity_penalty do_sample early_stopping *no_repeat_ngram_size "
    "is_decoder is_encoder_decoder length_penalty max_length min_length num_beam* num_return_sequences pruned_heads "
    "remove_invalid_values repetition_penalty return_dict_in_generate temperature tf_legacy_loss tie_encoder_decoder "
    "top_k top_p torchscript typical_p use_bfloat16";
static const char inert_in_gguf[] =
    "vision* image_* video_* mm.* *mrope_section* rope.mrope_interleaved rope.dimension_sections "
    "rope.scaling.finetuned embedding_length_out";

/* Converters write keys that the architecture, or another key, already decides. */
static void accept_restated(const struct settings *s, const struct blueprint *b) {
    static const int gating[] = {[SCORING_SOFTMAX] = GGUF_GATING_SOFTMAX,
                                 [SCORING_SIGMOID] = GGUF_GATING_SIGMOID,
                                 [SCORING_ROOT_OF_SOFTPLUS] = GGUF_GATING_ROOT_OF_SOFTPLUS};
    const struct description *d = b->description;
    const struct routing *routing = &d->routing;
    const struct mixer_config *m = b->mixer.rope ? &b->mixer : description_first_attention(d);
    bool latent = m->kind == MIXER_MLA;
    int leading = 0;
    while (leading < d->layers && !b->sparse[leading]) leading++;
    const struct {
        const char *key, *gguf_key;
        double value;
    } implied[] = {
        {"num_key_value_heads", "attention.head_count_kv", m->kv_heads},
        {"num_key_value_heads", "attention.head_count_kv", latent ? m->heads : m->kv_heads},
        {"qk_head_dim", "attention.key_length", m->key_dim},
        {"head_dim", NULL, latent ? m->rope->dims : m->key_dim},
        {NULL, "attention.value_length", m->value_dim},
        {NULL, "attention.key_length", (double)mixer_cache_width(m)},
        {NULL, "attention.value_length", m->kv_rank},
        {NULL, "attention.key_length_mla", (double)mixer_cache_width(m)},
        {NULL, "attention.value_length_mla", m->kv_rank},
        {"attention_bias", NULL, b->attention_bias},
        {"attn_output_gate", NULL, m->gated_heads},
        {"use_qk_norm", NULL, b->head_norms != NORMS_NONE},
        {"use_sliding_window", "attention.sliding_window", description_window(d)},
        {"rope_interleaved", NULL, m->rope->interleaved},
        {"indexer_rope_interleave", NULL, m->index.interleaved},
        {"rotary_dim", NULL, m->rope->dims},
        {"qk_rope_head_dim", NULL, m->rope->dims},
        {"partial_rotary_factor", NULL, (double)m->rope->dims / m->key_dim},
        {"rope_theta", NULL, d->ropes[m->kind == MIXER_COMPRESSED].recipe.base},
        {"compress_rope_theta", NULL, m->rope->recipe.base},
        {"initial_context_length", NULL, m->rope->recipe.original_context},
        {"first_k_dense_replace", "leading_dense_block_count", routing->experts ? leading : 0},
        {"num_experts", "expert_count", routing->experts},
        {"experts_per_token", "expert_used_count", routing->top_k},
        {"shared_intermediate_size", "expert_shared_count", b->shared_width > 0},
        {"n_group", "expert_group_count", routing->groups},
        {"topk_group", "expert_group_used_count", routing->top_groups},
        {"norm_topk_prob", "expert_weights_norm", routing->normalize},
        {"use_routing_bias", NULL, b->router_bias},
        {"routed_scaling_factor", "expert_weights_scale", routing->scale},
        {NULL, "expert_gating_func", gating[routing->scoring]},
    };
    for (size_t i = 0; i < sizeof implied / sizeof *implied; i++)
        setting_accept(s, implied[i].key, implied[i].gguf_key, implied[i].value);
}

static void name_key(const struct settings *s, const char *shown, bool inert) {
    unused_add(&s->faults->unused, inert ? UNUSED_INERT_SETTING : UNUSED_SETTING, shown);
}

/* An object that was read is searched in turn. Null and an empty list say nothing. */
static void name_members(const struct settings *s, struct json_object *object, const char *prefix) {
    if (!json_object_is_type(object, json_type_object)) return;
    json_object_object_foreach(object, key, value) {
        bool read = lh_table_lookup_entry(s->read, value);
        if (!value || (json_object_is_type(value, json_type_array) && !json_object_array_length(value))) continue;
        struct excerpt name;
        snprintf(name.text, sizeof name.text, "%s%s%s", prefix, key, read ? "." : "");
        if (read)
            name_members(s, value, value == s->config ? "" : name.text);
        else
            name_key(s, name.text, name_matches(name.text, inert_in_config));
    }
}

void name_unread_settings(const struct settings *s, const struct blueprint *b) {
    accept_restated(s, b);
    name_members(s, b->checkpoint->config, "");
    name_members(s, b->rope_scaling, "--rope-scaling.");
    size_t prefix = strlen(s->architecture);
    for (int64_t i = 0; s->metadata && i < s->metadata->count; i++) {
        const struct metadata_value *value = &s->metadata->values[i];
        struct excerpt key = excerpt_of(value->key.bytes, value->key.length);
        if (!strncmp(key.text, s->architecture, prefix) && key.text[prefix] == '.' &&
            !lh_table_lookup_entry(s->read, value))
            name_key(s, key.text, name_matches(key.text + prefix + 1, inert_in_gguf));
    }
}
