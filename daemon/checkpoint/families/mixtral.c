/* Mixtral: Llama's attention, and a softmax over the chosen experts. GGUF calls it Llama. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 32000},
    {"hidden_size", 4096},
    {"intermediate_size", 14336},
    {"num_hidden_layers", 32},
    {"num_attention_heads", 32},
    {"num_key_value_heads", 8},
    {"max_position_embeddings", 131072},
    {"rms_norm_eps", 1e-5},
    {"rope_theta", 1e6},
    {"num_local_experts", 8},
    {"num_experts_per_tok", 2},
    {NULL, 0},
};

static bool claims(const struct settings *s, const struct checkpoint *checkpoint) {
    (void)checkpoint;
    return setting_number(s, NULL, "expert_count", 0) > 0;
}

static void configure(const struct settings *s, struct blueprint *b) {
    configure_grouped_attention(s, b, s->metadata != NULL); /* reordered in GGUF, as Llama is */
    configure_windows(s, b, (struct window_layers){0, b->description->layers, 1});
    configure_experts(s, b, "num_local_experts", "intermediate_size");
    b->description->routing.normalize = true;
}

const struct family family_mixtral = {
    .model_type = "mixtral",
    .architecture = "llama",
    .claims = claims,
    .defaults = defaults,
    .forms = block_sparse_forms,
    .configure = configure,
};
