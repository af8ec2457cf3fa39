/* Llama 2 and 3, and the dense models that share their layout, such as SmolLM2. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 32000},
    {"hidden_size", 4096},
    {"intermediate_size", 11008},
    {"num_hidden_layers", 32},
    {"num_attention_heads", 32},
    {"max_position_embeddings", 2048},
    {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    /* Conversion to GGUF reorders the rows of queries and keys so that RoPE's pairs are neighbours. */
    configure_grouped_attention(s, b, s->metadata != NULL);
}

const struct family family_llama = {
    .model_type = "llama",
    .architecture = "llama",
    .defaults = defaults,
    .configure = configure,
};
