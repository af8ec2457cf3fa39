/* DeepSeek-V2, Coder-V2 and V2-Lite: latent attention, and softmax routing. V2-Lite has no query latent and no groups.
 */
#include "daemon/checkpoint/families/family.h"
#include "proto/support/log.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 102400},
    {"hidden_size", 4096},
    {"intermediate_size", 11008},
    {"num_hidden_layers", 32},
    {"num_attention_heads", 32},
    {"max_position_embeddings", 2048},
    {"q_lora_rank", 1536},
    {"kv_lora_rank", 512},
    {"qk_nope_head_dim", 128},
    {"qk_rope_head_dim", 64},
    {"v_head_dim", 128},
    {"n_routed_experts", 64},
    {"n_shared_experts", 2},
    {"moe_intermediate_size", 1407},
    {NULL, 0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    configure_latent_attention(s, b, true);
    configure_shared_experts(s, b);
    setting_choice(s, "scoring_func", NULL, (const char *const[]){"softmax", NULL});
    if (setting_count(s, NULL, "expert_gating_func", 0, 0) > 1)
        setting_refuse(s, NULL, "expert_gating_func", "kmoe implements only 1 (softmax) and 2 (sigmoid)");
    d->routing.normalize = setting_flag(s, NULL, "expert_weights_norm", false);
    if (setting_flag(s, "norm_topk_prob", NULL, false))
        log_warning("%s: \"norm_topk_prob\" has no effect in deepseek_v2, as in transformers", s->origin);

    /* Older GGUF files do not record the groups. DeepSeek-V2's shape tells that it has them. */
    bool published = s->metadata && d->hidden == 5120 && d->routing.experts == 160;
    if (setting_choice(s, "topk_method", NULL, (const char *const[]){"greedy", "group_limited_greedy", NULL}) ||
        s->metadata)
        configure_expert_groups(s, b, published ? 8 : 1, published ? 3 : 1);
}

const struct family family_deepseek_v2 = {
    .model_type = "deepseek_v2",
    .architecture = "deepseek2",
    .defaults = defaults,
    .configure = configure,
};
