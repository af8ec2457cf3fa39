/* DSpark with Gemma 4's dense layers of full attention. Its config.json is that family's, and its GGUF has DFlash's
 * keys. */
#include "daemon/checkpoint/families/block_drafter.h"

static bool recognises(const struct checkpoint *checkpoint) {
    return drafter_is_named(checkpoint, "gemma4dspark") ||
           (drafter_is_named(checkpoint, "dflash") && checkpoint_find(checkpoint, "blk.0.post_ffw_norm.weight"));
}

static void configure_from_gguf(const struct settings *s, struct blueprint *b) {
    configure_grouped_attention(s, b, false);
    configure_windows(s, b, (struct window_layers){0, 0, 1});
    b->mixer.scale = (float)setting_positive(s, NULL, "attention.scale", 1);
    b->mixer.values_from_keys = !checkpoint_find(b->checkpoint, "blk.0.attn_v.weight");
    b->mixer.value_norm = b->post_attention_norm = b->post_ffn_norm = b->layer_scale = true;
    b->head_norms = NORMS_FOR_EACH_HEAD;
    b->gating = GEGLU;
    setting_choice(s, NULL, "hidden_activation", (const char *const[]){"gelu_pytorch_tanh", "gelu", NULL});
    b->description->embedding_scale = (float)setting_positive(s, NULL, "embedding_scale", REQUIRED);
    b->description->logit_cap = (float)setting_number(s, NULL, "final_logit_softcapping", 0);
}

static void configure(const struct settings *s, struct blueprint *b) {
    struct settings own = *s;
    own.defaults = family_gemma4.defaults;
    configure_blocks(s, b, 1);
    if (s->metadata)
        configure_from_gguf(s, b);
    else
        family_gemma4.configure(&own, b);
    b->has_target_settings = true;
}

static void configure_layer(const struct settings *s, struct blueprint *b, int layer) {
    struct settings own = *s;
    own.defaults = family_gemma4.defaults;
    if (!s->metadata) family_gemma4.configure_layer(&own, b, layer);
    b->description->layer[layer].mixer.bidirectional = true;
}

static void add_weights(struct search *search) {
    if (search->blueprint->checkpoint->kind != CHECKPOINT_GGUF) search->forms[0] = family_gemma4.forms;
    add_dflash_weights(search);
}

const struct family family_dspark_gemma4 = {
    .model_type = "dflash",
    .architecture = "dflash",
    .configure = configure,
    .configure_layer = configure_layer,
    .recognises = recognises,
    .add_weights = add_weights,
};
