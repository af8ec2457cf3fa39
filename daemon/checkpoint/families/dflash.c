/* Block drafters with Qwen3's dense layers: DFlash, DFlash2 and DSpark, and MiniMax-M3.1's DSpark, whose layers have
 * that family's norms, RoPE and activation. */
#include <json-c/json.h>
#include <string.h>

#include "daemon/checkpoint/families/block_drafter.h"

#define MINIMAX_PREFIX "language_model.model.dspark."

enum { MAX_CONVOLUTION_TAPS = 8 };

static const struct tensor_form forms[] = {
    {W_OUTPUT_NORM, "final_norm.weight", PART_WHOLE, false},
    {W_ATTENTION_CONV_BASES, "attention_conv.base_kernel", PART_WHOLE, false},
    {W_ATTENTION_CONV, "attention_conv.kernel_projection.weight", PART_WHOLE, false},
    {W_FFN_CONV_BASES, "mlp_conv.base_kernel", PART_WHOLE, false},
    {W_FFN_CONV, "mlp_conv.kernel_projection.weight", PART_WHOLE, false},
    {0},
};

static const struct tensor_form selector_forms[] = {
    {W_MARKOV_EMBEDDING, "candidate_selector.predecessor_codebook", PART_WHOLE, false},
    {W_MARKOV_EMBEDDING, "candidate_selector.predecessor_codebook.weight", PART_WHOLE, false},
    {W_MARKOV_HEAD, "candidate_selector.successor_codebook", PART_WHOLE, false},
    {W_MARKOV_HEAD, "candidate_selector.successor_codebook.weight", PART_WHOLE, false},
    {W_SELECTOR_GATE, "candidate_selector.hidden_projection.weight", PART_WHOLE, false},
    {0},
};

static bool recognises(const struct checkpoint *checkpoint) {
    bool named = drafter_is_named(checkpoint, "dflash") || drafter_is_named(checkpoint, "dspark") ||
                 json_object_object_get(checkpoint->config, "dflash_config");
    return named && !checkpoint_find(checkpoint, "embed.weight"); /* as a whole model of DeepSeek's has */
}

/* Variants that change what the tensors mean. Others have tensors that are left over. */
static void refuse_variants(const struct settings *s, const struct blueprint *b) {
    static const char *const choices[][4] = {{"attention_mode", "gqa", "mha"}, {"projector_type", "dspark"}};
    static const struct setting_default fixed[] = {{"attention_value_scale", 1},
                                                   {"dspark_hybrid_context_fusion", 0},
                                                   {"dspark_use_dense_ffn", 1},
                                                   {"shift_label", 0}};
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
        struct settings place = block_settings_with(s, b, choices[i][0]);
        setting_choice(&place, choices[i][0], NULL, choices[i] + 1);
    }
    for (size_t i = 0; i < sizeof fixed / sizeof *fixed; i++) {
        struct settings place = block_settings_with(s, b, fixed[i].key);
        const char *gguf_key = i ? NULL : "attention.value_scale";
        if (!setting_accept(&place, fixed[i].key, gguf_key, fixed[i].value))
            setting_refuse(&place, fixed[i].key, gguf_key, "kmoe does not run that variant; use another drafter");
    }
    if (setting_given(s, "kv_lora_rank", "attention.kv_lora_rank"))
        setting_refuse_size(s, "kv_lora_rank", "attention.kv_lora_rank",
                            "kmoe runs no block drafter with MLA; use another drafter");
}

static void configure_window(const struct settings *s, struct blueprint *b) {
    int layers = b->description->layers;
    struct settings all = block_settings_with(s, b, "use_swa"), size = block_settings_with(s, b, "swa_window_size");
    setting_dismiss(s, "max_window_layers", NULL);
    bool unlisted = setting_flag(s, "use_sliding_window", NULL, false);
    configure_windows(s, b, (struct window_layers){0, unlisted ? layers : 0, 1});
    b->window = setting_count(&size, "swa_window_size", NULL, b->window, 0);
    for (int layer = 0; layer < layers; layer++) b->windowed[layer] |= setting_flag(&all, "use_swa", NULL, false);
}

/* DFlash2's */
static void configure_selector(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    struct block_drafting *block = &d->drafting.block;
    struct settings own = block_settings_with(s, b, "conv_kernel_size");
    block->convolution_taps = setting_count(&own, "conv_kernel_size", "conv_kernel_size", 0, 0);
    if (!block->convolution_taps) return;
    block->convolution_group = setting_count(&own, "conv_group_size", "conv_group_size", REQUIRED, 1);
    block->selector_rank = setting_count(&own, "selector_rank", "selector_rank", REQUIRED, 1);
    block->selector_top_k = setting_count(&own, "selector_top_k", "selector_top_k", REQUIRED, 1);
    if (block->convolution_taps > MAX_CONVOLUTION_TAPS)
        setting_refuse_size(&own, "conv_kernel_size", "conv_kernel_size", "the limit is %d", MAX_CONVOLUTION_TAPS);
    else if (d->hidden % block->convolution_group || block->convolution_group < 2 * block->convolution_taps)
        setting_refuse_size(&own, "conv_group_size", "conv_group_size",
                            "it must divide the hidden size, and be at least twice the kernel's size");
    if (block->selector_top_k > MAX_SELECTOR_TOP_K)
        setting_refuse(&own, "selector_top_k", "selector_top_k", "the limit is %d", MAX_SELECTOR_TOP_K);
}

static float read_multiplier(const struct settings *s, const struct blueprint *b, const char *key, const char *gguf_key,
                             float fallback) {
    struct settings place = block_settings_with(s, b, key);
    return (float)setting_number(&place, key, gguf_key, fallback);
}

/* Gemma's embedding module scales its rows. A sequential head was trained on logits as the drafter's settings have
 * them, and any other drafter's are sampled as the model's are. */
static void configure_multipliers(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    const struct description *target = b->target;
    bool sequential = markov_rank(b->checkpoint) || d->drafting.block.selector_rank;
    float usual = strstr(target->family, "gemma") ? target->embedding_scale : 1;
    d->embedding_scale = read_multiplier(s, b, "input_embedding_scale", "embedding_scale", usual);
    d->logit_scale = read_multiplier(s, b, "output_multiplier", "logit_scale", sequential ? 1 : target->logit_scale);
    d->logit_cap =
        read_multiplier(s, b, "final_logit_softcapping", "final_logit_softcapping", sequential ? 0 : target->logit_cap);
}

static void configure(const struct settings *s, struct blueprint *b) {
    refuse_variants(s, b);
    configure_blocks(s, b, 1);
    configure_selector(s, b);
    if (b->description->drafting.block.selector_rank) b->description->family = "dflash2";
    configure_multipliers(s, b);
    b->partial_rope = true;
    b->head_norms = NORMS_FOR_EACH_HEAD;
    bool halves = setting_flag(s, "rope_is_neox_style", NULL, setting_flag(s, "is_neox_style", NULL, true));
    configure_grouped_attention(s, b, !halves);
    configure_window(s, b);
    if (setting_choice(s, "hidden_act", "hidden_activation", (const char *const[]){"silu", "swigluoai", NULL}))
        configure_shifted_swiglu(s, b);
    b->centred_norms = setting_flag(s, "use_gemma_norm", NULL, false);
    b->dense_width = setting_count(s, "dspark_ffn_hidden_size", NULL, (double)b->dense_width, 0);
    b->has_target_settings = setting_given(s, "dspark_ffn_hidden_size", NULL);
}

/* Where the settings do not say, layers that are listed as sliding are causal as in vLLM, but for DSpark's own, which
 * never are. */
static void configure_layer(const struct settings *s, struct blueprint *b, int layer) {
    struct layer *own = &b->description->layer[layer];
    const char *key = "sliding_window_non_causal";
    struct settings place = block_settings_with(s, b, key);
    bool dspark = markov_rank(b->checkpoint) && !drafter_is_speculators(b);
    struct settings all = block_settings_with(s, b, "use_swa");
    bool listed = own->mixer.window && !setting_flag(&all, "use_swa", NULL, false);
    bool causal = !setting_flag(&place, key, NULL, dspark) && listed;
    place = block_settings_with(s, b, "causal");
    causal = setting_flag(&place, "causal", "attention.causal", causal);
    place = block_settings_with(s, b, "is_causal");
    own->mixer.bidirectional = !setting_flag(&place, "is_causal", NULL, causal);
    if (b->description->drafting.block.convolution_taps) own->residual = RESIDUAL_CONVOLVED;
}

/* The block's norm comes before its first convolution, and so is no longer the block's own. */
static void add_convolutions(struct search *search, int layer, struct mix_roles of_block) {
    const struct description *d = search->blueprint->description;
    const struct block_drafting *block = &d->drafting.block;
    const struct weight **of = d->layer[layer].of;
    struct convolution_roles roles = convolution_roles_of(of_block);
    if (of[of_block.norm]) d->weights[of[of_block.norm]->index].role = roles.norm;
    of[roles.norm] = of[of_block.norm];
    of[of_block.norm] = NULL;
    int64_t taps = block->convolution_taps;
    add_matrix(search, layer, roles.projection, 2 * taps * d->hidden / block->convolution_group, d->hidden);
    add_weight(search,
               (struct weight){
                   .role = roles.bases, .layer = layer, .vector = true, .count = 2, .rows = taps, .cols = d->hidden},
               true);
}

static void add_selector(struct search *search) {
    const struct description *d = search->blueprint->description;
    int64_t rank = d->drafting.block.selector_rank;
    if (!check_head_rank(search, rank)) return;
    if (search->blueprint->checkpoint->kind != CHECKPOINT_GGUF) search->forms[0] = selector_forms;
    add_matrix(search, NO_LAYER, W_MARKOV_EMBEDDING, d->vocabulary, rank);
    add_matrix(search, NO_LAYER, W_MARKOV_HEAD, d->vocabulary, rank);
    add_matrix(search, NO_LAYER, W_SELECTOR_GATE, rank, d->hidden);
}

void add_dflash_weights(struct search *search) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    if (checkpoint_find(b->checkpoint, MINIMAX_PREFIX "hidden_norm.weight")) {
        search->model_prefix = MINIMAX_PREFIX;
        search->layer_suffix = "decoder_layer.";
    }
    add_draft_vocabulary(search);
    read_mask_embedding(search);
    add_context_weights(search);
    for (int layer = 0; layer < d->layers; layer++) {
        add_layer(search, layer);
        if (d->layer[layer].residual != RESIDUAL_CONVOLVED) continue;
        add_convolutions(search, layer, ATTENTION_MIX_ROLES);
        add_convolutions(search, layer, FFN_MIX_ROLES);
    }
    add_vector(search, NO_LAYER, W_OUTPUT_NORM, d->hidden, true);
    (d->drafting.block.selector_rank ? add_selector : add_markov_heads)(search);
}

const struct family family_dflash = {
    .model_type = "dflash",
    .architecture = "dflash",
    .activation = "swigluoai",
    .forms = forms,
    .configure = configure,
    .configure_layer = configure_layer,
    .recognises = recognises,
    .add_weights = add_dflash_weights,
};
