/* GLM-4.7-Flash: DeepSeek-V3's layers, with a list of the dense ones. Its GGUF files are DeepSeek-V3's. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 154880},          {"hidden_size", 2048},
    {"intermediate_size", 10240},    {"num_hidden_layers", 47},
    {"num_attention_heads", 20},     {"max_position_embeddings", 202752},
    {"rms_norm_eps", 1e-5},          {"q_lora_rank", 768},
    {"kv_lora_rank", 512},           {"qk_nope_head_dim", 192},
    {"qk_rope_head_dim", 64},        {"v_head_dim", 256},
    {"n_routed_experts", 64},        {"n_shared_experts", 1},
    {"moe_intermediate_size", 1536}, {"num_experts_per_tok", 4},
    {"first_k_dense_replace", 1},    {"norm_topk_prob", 1},
    {"routed_scaling_factor", 1.8},  {"rope_interleave", 1},
    {"num_nextn_predict_layers", 1}, {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    family_deepseek_v3.configure(s, b);
    setting_layer_kinds(s, "mlp_layer_types", "dense", "sparse", b->description->layers, b->sparse);
}

const struct family family_glm4_moe_lite = {
    .model_type = "glm4_moe_lite",
    .architecture = "deepseek2",
    .ollama_architecture = "glm4moelite",
    .defaults = defaults,
    .configure = configure,
};
