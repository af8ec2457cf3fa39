/* Dense Qwen3.5: Qwen3-Next's attention. For text alone, its RoPE over several axes is the plain one. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 248320},
    {"hidden_size", 4096},
    {"intermediate_size", 12288},
    {"num_hidden_layers", 32},
    {"num_key_value_heads", 4},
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
    {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    configure_hybrid_attention(s, b, s->metadata != NULL);
}

const struct family family_qwen3_5 = {
    .model_type = "qwen3_5_text",
    .architecture = "qwen35",
    .defaults = defaults,
    .forms = qwen_forms,
    .mtp_prefix = "mtp.layers.",
    .configure = configure,
};
