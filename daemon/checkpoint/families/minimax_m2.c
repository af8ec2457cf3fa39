/* MiniMax-M2: GQA with one norm over all heads and RoPE on a part of each, and sigmoid routing with a bias. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 200064},      {"hidden_size", 3072},
    {"intermediate_size", 1536}, {"num_hidden_layers", 62},
    {"num_attention_heads", 48}, {"num_key_value_heads", 8},
    {"head_dim", 128},           {"max_position_embeddings", 196608},
    {"rope_theta", 5e6},         {"num_local_experts", 256},
    {"num_experts_per_tok", 8},  {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    b->partial_rope = true;
    configure_grouped_attention(s, b, false);
    b->head_norms = NORMS_OVER_ALL_HEADS;
    configure_experts(s, b, "num_local_experts", "intermediate_size");
    configure_biased_routing(s, b, true);
}

const struct family family_minimax_m2 = {
    .model_type = "minimax_m2",
    .architecture = "minimax-m2",
    .defaults = defaults,
    .forms = block_sparse_forms,
    .configure = configure,
};
