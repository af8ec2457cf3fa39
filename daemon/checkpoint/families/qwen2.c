/* Dense Qwen2 and Qwen2.5: Llama's layout, with biases on Q, K and V. Small drafters for other models, such as
 * DeepSeek-V3, are made from its 0.5B. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 151936},
    {"hidden_size", 4096},
    {"intermediate_size", 22016},
    {"num_hidden_layers", 32},
    {"num_attention_heads", 32},
    {"num_key_value_heads", 32},
    {"max_position_embeddings", 32768},
    {"sliding_window", 4096},
    {"max_window_layers", 28},
    {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    configure_grouped_attention(s, b, false);
    b->attention_bias = !s->metadata;
    configure_late_windows(s, b);
}

const struct family family_qwen2 = {
    .model_type = "qwen2",
    .architecture = "qwen2",
    .defaults = defaults,
    .configure = configure,
};
