/* Qwen2-MoE and Qwen1.5-MoE: GQA with biases, and softmax routing beside one wide shared expert that has a gate. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 151936},
    {"hidden_size", 2048},
    {"intermediate_size", 5632},
    {"num_hidden_layers", 24},
    {"num_attention_heads", 16},
    {"num_key_value_heads", 16},
    {"max_position_embeddings", 32768},
    {"qkv_bias", 1},
    {"sliding_window", 4096},
    {"max_window_layers", 28},
    {"moe_intermediate_size", 1408},
    {"shared_expert_intermediate_size", 5632},
    {"num_experts", 60},
    {"num_experts_per_tok", 4},
    {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    configure_grouped_attention(s, b, false);
    b->attention_bias = setting_flag(s, "qkv_bias", NULL, false);
    configure_optional_windows(s, b, (struct window_layers){0, setting_count(s, "max_window_layers", NULL, 0, 0), 2});

    configure_experts(s, b, "num_experts", "moe_intermediate_size");
    configure_gated_shared_expert(s, b);
    b->description->routing.normalize = read_normalize(s, false);
    configure_dense_layers(s, b);
}

const struct family family_qwen2_moe = {
    .model_type = "qwen2_moe",
    .architecture = "qwen2moe",
    .defaults = defaults,
    .forms = qwen_forms,
    .configure = configure,
};
