/* DeepSeek-V3.2: DeepSeek-V3, where an indexer in each layer selects the keys that a token attends to. */
#include "daemon/checkpoint/families/deepseek_chat.h"
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 129280},
    {"hidden_size", 7168},
    {"intermediate_size", 18432},
    {"num_hidden_layers", 61},
    {"num_attention_heads", 128},
    {"max_position_embeddings", 163840},
    {"q_lora_rank", 1536},
    {"qk_nope_head_dim", 128},
    {"v_head_dim", 128},
    {"n_group", 8},
    {"topk_group", 4},
    {"kv_lora_rank", 512},
    {"qk_rope_head_dim", 64},
    {"n_routed_experts", 256},
    {"n_shared_experts", 1},
    {"moe_intermediate_size", 2048},
    {"num_experts_per_tok", 8},
    {"first_k_dense_replace", 3},
    {"norm_topk_prob", 1},
    {"routed_scaling_factor", 2.5},
    {"rope_interleave", 1},
    {"num_nextn_predict_layers", 1},
    {"index_topk", 2048},
    {"index_head_dim", 128},
    {"index_n_heads", 64},
    {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    family_glm4_moe_lite.configure(s, b);
    configure_indexer(s, b, false);
    for (int layer = 0; layer < b->description->layers + b->mtp_layers; layer++)
        b->kinds.indexed[layer] = b->kinds.ratio[layer] = 1;
}

const struct family family_deepseek_v32 = {
    .model_type = "deepseek_v32",
    .architecture = "deepseek32",
    .defaults = defaults,
    .chat_template = DEEPSEEK_V32_CHAT,
    .configure = configure,
};
