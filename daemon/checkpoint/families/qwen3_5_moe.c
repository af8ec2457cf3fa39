/* Qwen3.5-MoE: dense Qwen3.5's attention, and Qwen3-Next's experts in every layer. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 248320},
    {"hidden_size", 2048},
    {"intermediate_size", 0},
    {"num_hidden_layers", 40},
    {"num_key_value_heads", 2},
    {"num_attention_heads", 16},
    {"head_dim", 256},
    {"max_position_embeddings", 32768},
    {"partial_rotary_factor", 0.25},
    {"linear_conv_kernel_dim", 4},
    {"linear_key_head_dim", 128},
    {"linear_value_head_dim", 128},
    {"linear_num_key_heads", 16},
    {"linear_num_value_heads", 32},
    {"num_nextn_predict_layers", 1},
    {"moe_intermediate_size", 512},
    {"shared_expert_intermediate_size", 512},
    {"num_experts", 256},
    {"num_experts_per_tok", 8},
    {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    family_qwen3_5.configure(s, b);
    configure_experts(s, b, "num_experts", "moe_intermediate_size");
    configure_gated_shared_expert(s, b);
    b->description->routing.normalize = !s->metadata || read_normalize(s, true);
}

const struct family family_qwen3_5_moe = {
    .model_type = "qwen3_5_moe_text",
    .architecture = "qwen35moe",
    .defaults = defaults,
    .forms = qwen_forms,
    .mtp_prefix = "mtp.layers.",
    .configure = configure,
};
