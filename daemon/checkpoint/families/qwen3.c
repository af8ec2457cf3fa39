/* Dense Qwen3: Llama's layout, with a norm on each head's query and key. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 151936},
    {"hidden_size", 4096},
    {"intermediate_size", 22016},
    {"num_hidden_layers", 32},
    {"num_attention_heads", 32},
    {"num_key_value_heads", 32},
    {"head_dim", 128},
    {"max_position_embeddings", 32768},
    {"sliding_window", 4096},
    {"max_window_layers", 28},
    {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    configure_grouped_attention(s, b, false);
    b->head_norms = NORMS_FOR_EACH_HEAD;
    configure_late_windows(s, b);
}

const struct family family_qwen3 = {
    .model_type = "qwen3",
    .architecture = "qwen3",
    .defaults = defaults,
    .configure = configure,
};
