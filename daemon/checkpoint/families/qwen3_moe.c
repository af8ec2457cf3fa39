/* Qwen3-MoE: Qwen3's attention, and softmax routing with no shared expert. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 151936},
    {"hidden_size", 2048},
    {"intermediate_size", 6144},
    {"num_hidden_layers", 24},
    {"num_attention_heads", 32},
    {"num_key_value_heads", 4},
    {"max_position_embeddings", 32768},
    {"sliding_window", 4096},
    {"moe_intermediate_size", 768},
    {"num_experts", 128},
    {"num_experts_per_tok", 8},
    {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    configure_grouped_attention(s, b, false);
    b->head_norms = NORMS_FOR_EACH_HEAD;
    configure_optional_windows(s, b, (struct window_layers){0, b->description->layers, 1});
    configure_experts(s, b, "num_experts", "moe_intermediate_size");
    /* GGUF leaves the key out, as every published model normalises. */
    b->description->routing.normalize = read_normalize(s, s->metadata != NULL);
    configure_dense_layers(s, b);
}

const struct family family_qwen3_moe = {
    .model_type = "qwen3_moe",
    .architecture = "qwen3moe",
    .defaults = defaults,
    .configure = configure,
};
