/* EAGLE-3 drafters: Llama's or DeepSeek's dense layers, the first of which attends from a token's embedding and the
 * target's features side by side. SpecForge, speculators, NVIDIA's Model Optimizer, DeepSpec and llama.cpp each write
 * them. P-EAGLE's make all drafts but the first from a trained mask, and so in one pass. */
#include <string.h>

#include "daemon/checkpoint/families/drafter_parts.h"

#define TAPS_KEY "eagle_aux_hidden_state_layer_ids"

static const struct setting_default defaults[] = {
    {"num_hidden_layers", 1},
    {"max_position_embeddings", 2048},
    {NULL, 0},
};

/* Some have only Llama's class in their config.json, so the first layer's own norm tells. */
static bool recognises(const struct checkpoint *checkpoint) {
    for (int64_t i = 0; i < checkpoint->tensor_count; i++)
        if (name_matches(checkpoint->tensors[i].name, "midlayer.* *layers.0.hidden_norm.weight")) return true;
    return drafter_is_named(checkpoint, "eagle3");
}

/* SGLang and Model Optimizer list layers' outputs under eagle_config, and vLLM's format their inputs at the top. A
 * nested list that ends with the number of layers can only be of inputs. DeepSpec lists outputs, under a key of its
 * own. */
static void configure_taps(const struct settings *top, const struct settings *nested, struct blueprint *b) {
    struct draft_config *drafting = &b->description->drafting;
    int layers = b->target->layers;
    struct setting_integers list = setting_integers(nested, TAPS_KEY, NULL);
    bool of_inputs = list.count && setting_integer_at(list, list.count - 1) == layers;
    if (drafter_read_taps(top, b, TAPS_KEY, "target_layers", 0) ||
        drafter_read_taps(nested, b, TAPS_KEY, NULL, !of_inputs) ||
        drafter_read_taps(top, b, "target_layer_ids", NULL, 1))
        return;
    const int usual[] = {2, layers / 2, layers - 3};
    memcpy(drafting->tap_layers, usual, sizeof usual);
    drafting->tap_count = 3;
    if (usual[0] >= usual[1] || usual[1] >= usual[2])
        setting_refuse_size(top, TAPS_KEY, "target_layers",
                            "a model of %d layers has no usual ones to tap; use a drafter that was trained for it",
                            layers);
}

/* Model Optimizer has some of these under eagle_config. */
static bool read_option(const struct settings *top, const struct settings *nested, const char *key, bool fallback) {
    return setting_flag(top, key, key, setting_flag(nested, key, NULL, fallback));
}

static void configure_features(const struct settings *s, struct blueprint *b) {
    struct draft_config *drafting = &b->description->drafting;
    struct settings top = drafter_top_settings(s, b), nested = top;
    nested.config = setting_json(&top, "eagle_config");
    configure_taps(&top, &nested, b);
    if (setting_count(&top, "target_hidden_size", "target_hidden_size", (double)b->target->hidden, 1) !=
        b->target->hidden)
        setting_refuse_size(&top, "target_hidden_size", "target_hidden_size",
                            "this model's hidden size is %d; use a drafter that was trained for it",
                            (int)b->target->hidden);
    if (!setting_accept(&top, "num_target_layers", NULL, b->target->layers))
        faults_add(s->faults, "%s is for another model: it was trained for %d layers, and this model has %d",
                   b->checkpoint->path, setting_count(&top, "num_target_layers", NULL, 0, 0), b->target->layers);
    bool speculators = s->config != top.config;
    bool joint = read_option(&top, &nested, "norm_before_fc", false),
         each = read_option(&top, &nested, "fc_norm", false);
    if (joint && each) setting_refuse(&top, "fc_norm", "fc_norm", "kmoe does not run it together with norm_before_fc");
    drafting->tap_norm = joint ? TAP_NORM_JOINT : each ? TAP_NORM_EACH : TAP_NORM_NONE;
    drafting->norm_before_residual = read_option(&top, &nested, "norm_before_residual", speculators);
    drafting->norm_output = read_option(&top, &nested, "norm_output", false);

    static const struct {
        const char *key;
        bool value;
    } fixed[] = {{"use_aux_hidden_state", true},
                 {"use_input_layernorm_in_first_layer", true},
                 {"use_last_layernorm", true},
                 {"next_layer_regular", true},
                 {"use_mtp_layernorm", false}};
    for (size_t i = 0; i < sizeof fixed / sizeof *fixed; i++)
        if (!setting_accept(&nested, fixed[i].key, NULL, fixed[i].value))
            setting_refuse(&nested, fixed[i].key, NULL, "kmoe runs only EAGLE-3, where it is %s",
                           fixed[i].value ? "true" : "false");
    setting_accept(&nested, "parallel_draft_step", NULL, 1);
    setting_dismiss(&nested, "parallel_draft_heads_num_layers", NULL);
}

/* The tensors give the sizes. Other keys are for training, or are copies of the target's, whose experts no drafter has.
 */
static void dismiss_idle_settings(const struct settings *s, const struct blueprint *b) {
    static const char *const keys[] = {"draft_vocab_size",
                                       "truncated_vocab_size",
                                       "num_aux_hidden_states",
                                       "draft_num_hidden_layers",
                                       "ttt_length",
                                       "bias",
                                       "parallel_drafting",
                                       "num_depths",
                                       "down_sample_ratio",
                                       "down_sample_ratio_min",
                                       "step_loss_decay",
                                       "target_model_name_or_path",
                                       "decoder_sparse_step",
                                       "first_k_dense_replace",
                                       "moe_layer_freq",
                                       "moe_intermediate_size",
                                       "n_routed_experts",
                                       "n_shared_experts",
                                       "num_experts_per_tok",
                                       "n_group",
                                       "topk_group",
                                       "topk_method",
                                       "norm_topk_prob",
                                       "routed_scaling_factor",
                                       "scoring_func"};
    struct settings top = drafter_top_settings(s, b);
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) setting_dismiss(&top, keys[i], NULL);
}

static void configure(const struct settings *s, struct blueprint *b) {
    b->description->drafting.method = DRAFT_EAGLE3;
    configure_features(s, b);
    dismiss_idle_settings(s, b);
    if (checkpoint_find(b->checkpoint, "mask_hidden")) {
        struct settings top = drafter_top_settings(s, b);
        drafter_read_mask_token(&top, b, setting_given(&top, "mask_token_id", NULL) ? "mask_token_id" : "ptd_token_id");
    }
    if (setting_given(s, "kv_lora_rank", NULL)) {
        configure_latent_attention(s, b, setting_flag(s, "rope_interleave", NULL, true));
        return;
    }
    /* As for Llama, conversion to GGUF makes neighbours of RoPE's pairs. */
    configure_grouped_attention(s, b, s->metadata != NULL);
    b->head_norms = NORMS_IF_PRESENT;
    struct window_layers all = {0, b->description->layers, 1};
    if (setting_given(s, "layer_types", "attention.sliding_window") && !setting_given(s, "use_sliding_window", NULL))
        configure_windows(s, b, all);
    else
        configure_optional_windows(s, b, all);
}

static void configure_layer(const struct settings *s, struct blueprint *b, int layer) {
    (void)s;
    b->description->layer[layer].mixer.joins_features = layer == 0;
}

static void add_weights(struct search *search) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    add_draft_vocabulary(search);
    add_taps(search);
    read_mask_features(search);
    if (checkpoint_find(b->checkpoint, "midlayer.hidden_norm.weight")) search->first_layer_prefix = "midlayer.";
    add_vector(search, 0, W_FEATURE_NORM, d->hidden, true);
    for (int layer = 0; layer < d->layers; layer++) add_layer(search, layer);
    add_vector(search, NO_LAYER, W_OUTPUT_NORM, d->hidden, true);
}

const struct family family_eagle3 = {
    .model_type = "eagle3",
    .architecture = "eagle3",
    .defaults = defaults,
    .configure = configure,
    .configure_layer = configure_layer,
    .recognises = recognises,
    .add_weights = add_weights,
};
