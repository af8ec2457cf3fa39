/* GLM-5: DeepSeek-V3.2's layers. From GLM-5.2 on, most of them take the selection of an earlier one. */
#include <json-c/json.h>
#include <string.h>

#include "daemon/checkpoint/families/family.h"

enum { GLM_5_2_CONTEXT = 1 << 20 };

static const struct setting_default defaults[] = {
    {"vocab_size", 154880},
    {"hidden_size", 6144},
    {"intermediate_size", 12288},
    {"num_hidden_layers", 78},
    {"num_attention_heads", 64},
    {"max_position_embeddings", 202752},
    {"rms_norm_eps", 1e-5},
    {"q_lora_rank", 2048},
    {"qk_nope_head_dim", 192},
    {"v_head_dim", 256},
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
    {"index_n_heads", 32},
    {NULL, 0},
};

static void choose_indexed(const struct settings *s, int layers, int64_t context, int *indexed) {
    static const char *const kinds[] = {"shared", "full", NULL};
    setting_dismiss(s, "index_topk_freq", NULL); /* a list spells these out */
    setting_dismiss(s, "index_skip_topk_offset", NULL);
    if (setting_layer_choices(s, "indexer_types", kinds, layers, indexed) ||
        setting_layer_counts(s, NULL, "attention.indexer.types", layers, indexed))
        return;
    if (setting_given(s, "index_topk_pattern", NULL)) {
        const char *pattern = json_object_get_string(setting_json(s, "index_topk_pattern"));
        if (strspn(pattern, "FS") < (size_t)layers) {
            setting_layer_choices(s, "index_topk_pattern", kinds, layers, indexed);
            return;
        }
        for (int layer = 0; layer < layers; layer++) indexed[layer] = pattern[layer] == 'F';
        return;
    }
    /* GLM-5.2's first GGUF files do not list them. Its context tells it from GLM-5. */
    bool published = s->metadata && context >= GLM_5_2_CONTEXT;
    int period = setting_count(s, "index_topk_freq", NULL, published ? 4 : 1, 0);
    int offset = setting_count(s, "index_skip_topk_offset", NULL, published ? 3 : 2, 0);
    for (int layer = 0; layer < layers; layer++)
        indexed[layer] = period < 2 || layer < offset || (layer - offset + 1) % period == 0;
}

static void configure(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    int64_t context = d->context;
    family_deepseek_v32.configure(s, b);
    d->index.interleaved = true;
    choose_indexed(s, d->layers, context, b->kinds.indexed);
    if (!b->kinds.indexed[0] && !s->faults->sizes_unknown)
        setting_refuse_size(s, "indexer_types", "attention.indexer.types",
                            "the first layer needs an indexer of its own");
}

const struct family family_glm_moe_dsa = {
    .model_type = "glm_moe_dsa",
    .architecture = "glm-dsa",
    .defaults = defaults,
    .configure = configure,
};
