/* DeepSeek-V4: compressed attention, hyper-connections, and routing by a table in the first layers. */
#include "daemon/checkpoint/families/deepseek_v4.h"

#include "daemon/checkpoint/families/deepseek_chat.h"

enum { USUAL_SPARSE_RATIO = 4, USUAL_DENSE_RATIO = 128, MAX_RATIO = 4096 };
enum { KIND_WINDOW, KIND_SPARSE, KIND_DENSE };
/* In the order in which they are added. */
enum { ROPE_OF_SPARSE_ENTRY = ROPE_OF_FIRST_ENTRY, ROPE_OF_DENSE_ENTRY };

static const struct setting_default defaults[] = {
    {"vocab_size", 129280},
    {"hidden_size", 4096},
    {"intermediate_size", 0},
    {"num_hidden_layers", 43},
    {"num_attention_heads", 64},
    {"head_dim", 512},
    {"q_lora_rank", 1024},
    {"max_position_embeddings", 1048576},
    {"compress_rope_theta", 160000},
    {"partial_rotary_factor", 0.125},
    {"sliding_window", 128},
    {"o_groups", 8},
    {"o_lora_rank", 1024},
    {"index_n_heads", 64},
    {"index_head_dim", 128},
    {"index_topk", 512},
    {"hc_mult", 4},
    {"hc_sinkhorn_iters", 20},
    {"hc_eps", 1e-6},
    {"n_routed_experts", 256},
    {"n_shared_experts", 1},
    {"moe_intermediate_size", 2048},
    {"num_experts_per_tok", 6},
    {"routed_scaling_factor", 1.5},
    {"num_hash_layers", 3},
    {"swiglu_limit", 10},
    {NULL, 0},
};

/* The publisher's names, and then transformers'. */
const struct tensor_form deepseek_v4_forms[] = {
    {W_EMBEDDING, "embed.weight", PART_WHOLE, false},
    {W_HEAD, "head.weight", PART_WHOLE, false},
    {W_OUTPUT_MIX, "hc_head_fn", PART_WHOLE, false},
    {W_OUTPUT_MIX, "hc_head.hc_fn", PART_WHOLE, false},
    {W_OUTPUT_MIX_BIAS, "hc_head_base", PART_WHOLE, false},
    {W_OUTPUT_MIX_BIAS, "hc_head.hc_base", PART_WHOLE, false},
    {W_OUTPUT_MIX_SCALE, "hc_head_scale", PART_WHOLE, false},
    {W_OUTPUT_MIX_SCALE, "hc_head.hc_scale", PART_WHOLE, false},
    {W_ATTENTION_NORM, "attn_norm.weight", PART_WHOLE, false},
    {W_Q, "attn.wq_b.weight", PART_WHOLE, false},
    {W_Q_A, "attn.wq_a.weight", PART_WHOLE, false},
    {W_Q_A_NORM, "attn.q_norm.weight", PART_WHOLE, false},
    {W_Q_A_NORM, "self_attn.q_a_norm.weight", PART_WHOLE, false},
    {W_KV_A, "attn.wkv.weight", PART_WHOLE, false},
    {W_KV_A, "self_attn.kv_proj.weight", PART_WHOLE, false},
    {W_KV_A_NORM, "attn.kv_norm.weight", PART_WHOLE, false},
    {W_KV_A_NORM, "attn.norm.weight", PART_WHOLE, false},
    {W_KV_A_NORM, "self_attn.kv_norm.weight", PART_WHOLE, false},
    {W_SINKS, "attn.attn_sink", PART_WHOLE, false},
    {W_SINKS, "self_attn.sinks", PART_WHOLE, false},
    {W_O_GROUPS, "attn.wo_a.weight", PART_WHOLE, false},
    {W_O_GROUPS, "self_attn.o_a_proj.weight", PART_WHOLE, false},
    {W_O, "attn.wo_b.weight", PART_WHOLE, false},
    {W_O, "self_attn.o_b_proj.weight", PART_WHOLE, false},
    {W_POOL_VALUES, "attn.compressor.wkv.weight", PART_WHOLE, false},
    {W_POOL_VALUES, "self_attn.compressor.kv_proj.weight", PART_WHOLE, false},
    {W_POOL_GATES, "attn.compressor.wgate.weight", PART_WHOLE, false},
    {W_POOL_GATES, "self_attn.compressor.gate_proj.weight", PART_WHOLE, false},
    {W_POOL_BIAS, "attn.compressor.ape", PART_WHOLE, false},
    {W_POOL_BIAS, "self_attn.compressor.position_bias", PART_WHOLE, false},
    {W_POOL_NORM, "attn.compressor.norm.weight", PART_WHOLE, false},
    {W_POOL_NORM, "self_attn.compressor.kv_norm.weight", PART_WHOLE, false},
    {W_INDEX_K, "attn.indexer.compressor.wkv.weight", PART_WHOLE, false},
    {W_INDEX_K, "self_attn.compressor.indexer.kv_proj.weight", PART_WHOLE, false},
    {W_INDEX_K, "attn.indexer.wk.weight", PART_WHOLE, false},
    {W_INDEX_GATES, "attn.indexer.compressor.wgate.weight", PART_WHOLE, false},
    {W_INDEX_GATES, "self_attn.compressor.indexer.gate_proj.weight", PART_WHOLE, false},
    {W_INDEX_BIAS, "attn.indexer.compressor.ape", PART_WHOLE, false},
    {W_INDEX_BIAS, "self_attn.compressor.indexer.position_bias", PART_WHOLE, false},
    {W_INDEX_NORM, "attn.indexer.compressor.norm.weight", PART_WHOLE, false},
    {W_INDEX_NORM, "self_attn.compressor.indexer.kv_norm.weight", PART_WHOLE, false},
    {W_INDEX_NORM, "attn.indexer.k_norm.weight", PART_WHOLE, false},
    {W_INDEX_Q, "attn.indexer.wq_b.weight", PART_WHOLE, false},
    {W_INDEX_Q, "self_attn.compressor.indexer.q_b_proj.weight", PART_WHOLE, false},
    {W_INDEX_WEIGHTS, "attn.indexer.weights_proj.weight", PART_WHOLE, false},
    {W_INDEX_WEIGHTS, "self_attn.compressor.indexer.scorer.weights_proj.weight", PART_WHOLE, false},
    {W_FFN_NORM, "ffn_norm.weight", PART_WHOLE, false},
    {W_GATE, "ffn.shared_experts.w1.weight", PART_SHARED, false},
    {W_UP, "ffn.shared_experts.w3.weight", PART_SHARED, false},
    {W_DOWN, "ffn.shared_experts.w2.weight", PART_SHARED, false},
    {W_ROUTER, "ffn.gate.weight", PART_WHOLE, false},
    {W_ROUTER_BIAS, "ffn.gate.bias", PART_WHOLE, false},
    {W_ROUTER_TABLE, "ffn.gate.tid2eid", PART_WHOLE, false},
    {W_ROUTER_TABLE, "mlp.gate.tid2eid", PART_WHOLE, false},
    {W_EXPERT_GATE, "ffn.experts.*.w1.weight", PART_WHOLE, false},
    {W_EXPERT_UP, "ffn.experts.*.w3.weight", PART_WHOLE, false},
    {W_EXPERT_DOWN, "ffn.experts.*.w2.weight", PART_WHOLE, false},
    {0},
};

static int read_ratio(const struct settings *s, const char *kind, const char *older_key, int usual) {
    struct settings rates = *s;
    rates.config = setting_json(s, "compress_rates");
    int ratio = setting_count(s, older_key, NULL, setting_count(&rates, kind, NULL, usual, 1), 1);
    if (ratio > MAX_RATIO) setting_refuse_size(s, "compress_rates", NULL, "the limit is %d", MAX_RATIO);
    return ratio;
}

/* Leaves each layer's kind in `kinds`. In a list of ratios, the usual ones stand for the kinds. */
static void read_kinds(const struct settings *s, int layers, int *kinds) {
    static const char *const names[] = {"sliding_attention", "compressed_sparse_attention",
                                        "heavily_compressed_attention", NULL};
    setting_dismiss(s, "compress_ratios", NULL);
    if (setting_layer_choices(s, "layer_types", names, layers, kinds)) return;
    bool listed = setting_layer_counts(s, "compress_ratios", "attention.compress_ratios", layers, kinds), known = true;
    for (int layer = 0; layer < layers; layer++) {
        int ratio = listed ? kinds[layer] : layer > 2 && layer % 2 ? USUAL_SPARSE_RATIO : USUAL_DENSE_RATIO;
        kinds[layer] = ratio == USUAL_SPARSE_RATIO ? KIND_SPARSE : ratio ? KIND_DENSE : KIND_WINDOW;
        known &= kinds[layer] != KIND_DENSE || ratio == USUAL_DENSE_RATIO;
    }
    if (!known || (s->metadata && !listed))
        setting_refuse_size(s, "compress_ratios", "attention.compress_ratios",
                            "it must have 0, %d or %d for each layer", USUAL_SPARSE_RATIO, USUAL_DENSE_RATIO);
}

static void configure_entries(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    int sparse = read_ratio(s, "compressed_sparse_attention", "compress_rate_csa", USUAL_SPARSE_RATIO);
    int dense = read_ratio(s, "heavily_compressed_attention", "compress_rate_hca", USUAL_DENSE_RATIO);
    add_entry_rope(s, b, sparse);
    add_entry_rope(s, b, dense);
    read_kinds(s, d->layers, b->kinds.ratio);
    for (int layer = 0; layer < d->layers; layer++) {
        int kind = b->kinds.ratio[layer];
        b->windowed[layer] = true;
        b->kinds.indexed[layer] = kind == KIND_SPARSE;
        if (kind == KIND_SPARSE) b->kinds.ratio[layer] = sparse;
        if (kind == KIND_DENSE) b->kinds.ratio[layer] = dense;
    }
}

int configure_deepseek_v4_heads(const struct settings *s, struct blueprint *b) {
    struct mixer_config *m = &b->mixer;
    m->kind = MIXER_COMPRESSED;
    m->kv_heads = 1;
    m->key_dim = m->value_dim = setting_count(s, "head_dim", "attention.key_length", REQUIRED, 2);
    m->q_rank = setting_count(s, "q_lora_rank", "attention.q_lora_rank", REQUIRED, 1);
    b->window = setting_count(s, "sliding_window", "attention.sliding_window", REQUIRED, 1);
    m->output_groups = setting_count(s, "o_groups", "attention.output_group_count", REQUIRED, 1);
    m->output_rank = setting_count(s, "o_lora_rank", "attention.output_lora_rank", REQUIRED, 1);
    m->scale = (float)(1 / sqrt(m->key_dim));
    if (m->heads % m->output_groups && !s->faults->sizes_unknown)
        setting_refuse_size(s, "o_groups", "attention.output_group_count", "it must divide the %d heads", m->heads);

    b->partial_rope = true;
    const char *older_key = setting_given(s, "partial_rotary_factor", NULL) ? NULL : "qk_rope_head_dim";
    return setting_count(s, older_key, "rope.dimension_count", rope_dims_of(s, b, m->key_dim), 2);
}

void configure_deepseek_v4_attention(const struct settings *s, struct blueprint *b) {
    configure_head_rope(s, b, "qk_rope_head_dim", configure_deepseek_v4_heads(s, b), true);
    add_plain_rope(s, b);
    configure_indexer(s, b, true);
}

void configure_deepseek_v4_experts(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    configure_shared_experts(s, b);
    b->shared_width = b->expert_width;
    bool sigmoid = setting_choice(s, "scoring_func", NULL, (const char *const[]){"sqrtsoftplus", "sigmoid", NULL});
    if (setting_count(s, NULL, "expert_gating_func", GGUF_GATING_ROOT_OF_SOFTPLUS, 0) != GGUF_GATING_ROOT_OF_SOFTPLUS)
        setting_refuse(s, NULL, "expert_gating_func", "this family has only %d", GGUF_GATING_ROOT_OF_SOFTPLUS);
    d->routing.scoring = sigmoid ? SCORING_SIGMOID : SCORING_ROOT_OF_SOFTPLUS;
    setting_choice(s, "topk_method", NULL, (const char *const[]){"noaux_tc", NULL});
    d->routing.normalize = setting_flag(s, NULL, "expert_weights_norm", true);
    b->router_bias = b->packs_fp4 = true;
    configure_swiglu_limit(s, b, REQUIRED);
}

void configure_deepseek_v4_routing(const struct settings *s, struct blueprint *b) {
    static const char *const kinds[] = {"moe", "hash_moe", NULL};
    const struct description *d = b->description;
    configure_deepseek_v4_experts(s, b);
    if (setting_layer_choices(s, "mlp_layer_types", kinds, d->layers, b->kinds.tabled)) return;
    int tabled = setting_count(s, "num_hash_layers", "hash_layer_count", REQUIRED, 0);
    for (int layer = 0; layer < d->layers; layer++) b->kinds.tabled[layer] = layer < tabled;
}

static void configure(const struct settings *s, struct blueprint *b) {
    configure_deepseek_v4_attention(s, b);
    configure_entries(s, b);
    configure_deepseek_v4_routing(s, b);
    configure_mhc(s, b);
}

static void configure_layer(const struct settings *s, struct blueprint *b, int layer) {
    (void)s;
    const struct rope *ropes = b->description->ropes;
    struct mixer_config *m = &b->description->layer[layer].mixer;
    m->rope = &ropes[m->ratio ? ROPE_OF_COMPRESSING : ROPE_OF_WINDOW];
    m->entry_rope = &ropes[m->selects ? ROPE_OF_SPARSE_ENTRY : ROPE_OF_DENSE_ENTRY];
}

const struct family family_deepseek_v4 = {
    .model_type = "deepseek_v4",
    .architecture = "deepseek4",
    .defaults = defaults,
    .forms = deepseek_v4_forms,
    .chat_template = DEEPSEEK_V4_CHAT,
    .configure = configure,
    .configure_layer = configure_layer,
};
