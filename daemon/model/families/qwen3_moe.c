/* Qwen3-MoE: Qwen3's attention, and softmax routing with no shared expert. */
#include <json-c/json.h>
#include <stdio.h>

#include "daemon/model/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 151936},
    {"hidden_size", 2048},
    {"intermediate_size", 6144},
    {"num_hidden_layers", 24},
    {"num_attention_heads", 32},
    {"num_key_value_heads", 4},
    {"max_position_embeddings", 32768},
    {"moe_intermediate_size", 768},
    {"num_experts", 128},
    {"num_experts_per_tok", 8},
    {NULL, 0},
};

static void mark_dense_layers(const struct settings *s, struct blueprint *b) {
    int layers = b->description->layers, step = setting_count(s, "decoder_sparse_step", NULL, 1, 1);
    for (int layer = 0; layer < layers; layer++) {
        char dense[64]; /* GGUF has no key for this */
        snprintf(dense, sizeof dense, "blk.%d.ffn_up.weight", layer);
        b->sparse[layer] = (layer + 1) % step == 0 && !checkpoint_find(b->checkpoint, dense);
    }
    struct json_object *list = json_object_object_get(s->config, "mlp_only_layers");
    bool valid = !list || json_object_is_type(list, json_type_array);
    for (size_t i = 0; list && valid && i < json_object_array_length(list); i++) {
        struct json_object *item = json_object_array_get_idx(list, i);
        valid = json_object_is_type(item, json_type_int) || json_object_is_type(item, json_type_double);
        int layer = json_object_get_int(item);
        if (layer >= 0 && layer < layers) b->sparse[layer] = false;
    }
    if (!valid) setting_refuse(s, "mlp_only_layers", NULL, "it must be a list of layers");
}

static void configure(const struct settings *s, struct blueprint *b) {
    configure_grouped_attention(s, b, false);
    b->head_norms = true;
    const char *count_key = setting_given(s, "num_local_experts", NULL) ? "num_local_experts" : "num_experts";
    configure_experts(s, b, count_key, "moe_intermediate_size");
    /* GGUF leaves the key out, as every published model normalises. */
    b->description->routing.normalize = setting_flag(s, "norm_topk_prob", "expert_weights_norm", s->metadata != NULL);
    mark_dense_layers(s, b);
}

const struct family family_qwen3_moe = {
    .model_type = "qwen3_moe",
    .architecture = "qwen3moe",
    .defaults = defaults,
    .configure = configure,
};
