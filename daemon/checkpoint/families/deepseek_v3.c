/* DeepSeek-V3, R1, V3.1 and Moonlight: latent attention, and sigmoid routing with a bias, in groups. */
#include <string.h>

#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 129280},
    {"hidden_size", 7168},
    {"intermediate_size", 18432},
    {"num_hidden_layers", 61},
    {"num_attention_heads", 128},
    {"max_position_embeddings", 4096},
    {"q_lora_rank", 1536},
    {"kv_lora_rank", 512},
    {"qk_nope_head_dim", 128},
    {"qk_rope_head_dim", 64},
    {"v_head_dim", 128},
    {"n_routed_experts", 256},
    {"n_shared_experts", 1},
    {"moe_intermediate_size", 2048},
    {"num_experts_per_tok", 8},
    {"n_group", 8},
    {"topk_group", 4},
    {"first_k_dense_replace", 3},
    {"norm_topk_prob", 1},
    {"routed_scaling_factor", 2.5},
    {"rope_interleave", 1},
    {"num_nextn_predict_layers", 1},
    {NULL, 0},
};

/* GLM-4.7-Flash's files name no gating function. Only sigmoid routers have the bias. */
static bool claims(const struct settings *s, const struct checkpoint *checkpoint) {
    double gating = setting_number(s, NULL, "expert_gating_func", 0);
    for (int64_t i = 0; gating == 0 && i < checkpoint->tensor_count; i++)
        if (strstr(checkpoint->tensors[i].name, ".exp_probs_b.")) return true;
    return gating == GGUF_GATING_SIGMOID;
}

static void configure(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    /* Kimi K2's GGUF files of 2025 do not record its beta_fast. */
    bool kimi = s->metadata && d->hidden == 7168 && d->vocabulary == 163840;
    if (kimi) b->usual_beta_fast = 1;
    configure_latent_attention(s, b, setting_flag(s, "rope_interleave", NULL, s->metadata != NULL));
    configure_shared_experts(s, b);
    setting_choice(s, "topk_method", NULL, (const char *const[]){"noaux_tc", NULL});
    configure_biased_routing(s, b, read_normalize(s, false));

    /* Older GGUF files do not record the groups. DeepSeek-V3's shape tells that it has them. */
    bool published = s->metadata && !kimi && d->hidden == 7168 && d->routing.experts == 256;
    configure_expert_groups(s, b, published ? 8 : 1, published ? 4 : 1);
}

const struct family family_deepseek_v3 = {
    .model_type = "deepseek_v3",
    .architecture = "deepseek2",
    .claims = claims,
    .defaults = defaults,
    .configure = configure,
};
