/* Granite MoE: Llama's attention, a softmax over the chosen experts, and four multipliers. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 32000},        {"hidden_size", 4096},
    {"intermediate_size", 11008}, {"num_hidden_layers", 32},
    {"num_attention_heads", 32},  {"max_position_embeddings", 2048},
    {"num_local_experts", 8},     {"num_experts_per_tok", 2},
    {"attention_multiplier", 1},  {NULL, 0},
};

static const struct tensor_form forms[] = {
    {W_ROUTER, "block_sparse_moe.router.layer.weight", PART_WHOLE, false},
    {W_EXPERT_GATE, "block_sparse_moe.input_linear.weight", PART_FIRST_HALF, false},
    {W_EXPERT_UP, "block_sparse_moe.input_linear.weight", PART_SECOND_HALF, false},
    {W_EXPERT_DOWN, "block_sparse_moe.output_linear.weight", PART_WHOLE, false},
    {W_ROUTER, "block_sparse_moe.router.weight", PART_WHOLE, false},
    {W_EXPERT_GATE, "block_sparse_moe.experts.gate_up_proj", PART_FIRST_HALF, false},
    {W_EXPERT_UP, "block_sparse_moe.experts.gate_up_proj", PART_SECOND_HALF, false},
    {W_EXPERT_DOWN, "block_sparse_moe.experts.down_proj", PART_WHOLE, false},
    {0},
};

static void configure(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    configure_grouped_attention(s, b, s->metadata != NULL); /* reordered in GGUF, as Llama is */
    configure_experts(s, b, "num_local_experts", "intermediate_size");
    d->routing.normalize = true;
    b->mixer.scale = (float)setting_positive(s, "attention_multiplier", "attention.scale", b->mixer.scale);
    d->embedding_scale = (float)setting_positive(s, "embedding_multiplier", "embedding_scale", 1);
    d->residual_scale = (float)setting_positive(s, "residual_multiplier", "residual_scale", 1);
    d->logit_scale = (float)(1 / setting_positive(s, "logits_scaling", "logit_scale", 1));
}

const struct family family_granite_moe = {
    .model_type = "granitemoe",
    .architecture = "granitemoe",
    .defaults = defaults,
    .forms = forms,
    .configure = configure,
};
