/* GLM-4.5 to 4.7: GQA with RoPE on a part of each head, and DeepSeek-V3's routing and shared experts. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 151552},
    {"hidden_size", 4096},
    {"intermediate_size", 10944},
    {"num_hidden_layers", 46},
    {"num_attention_heads", 96},
    {"num_key_value_heads", 8},
    {"max_position_embeddings", 131072},
    {"rms_norm_eps", 1e-5},
    {"partial_rotary_factor", 0.5},
    {"n_routed_experts", 128},
    {"n_shared_experts", 1},
    {"moe_intermediate_size", 1408},
    {"num_experts_per_tok", 8},
    {"first_k_dense_replace", 1},
    {"norm_topk_prob", 1},
    {"num_nextn_predict_layers", 1},
    {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    b->partial_rope = true;
    configure_grouped_attention(s, b, false);
    /* GGUF has no key for this. */
    if (setting_flag(s, "use_qk_norm", NULL, s->metadata != NULL))
        b->head_norms = s->metadata ? NORMS_IF_PRESENT : NORMS_FOR_EACH_HEAD;
    configure_shared_experts(s, b);
    configure_biased_routing(s, b, read_normalize(s, false));
    configure_expert_groups(s, b, 1, 1);
}

const struct family family_glm4_moe = {
    .model_type = "glm4_moe",
    .architecture = "glm4moe",
    .defaults = defaults,
    .configure = configure,
};
