/* MiniMax-M3 and M3.1: block-sparse GQA with a selection for each KV head (MSA), centred norms, gpt-oss's clamped
 * SwiGLU, and a shared expert. M3's first layers attend to all keys, and M3.1 has an indexer in every layer. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"vocab_size", 200064},
    {"hidden_size", 6144},
    {"intermediate_size", 3072},
    {"dense_intermediate_size", 12288},
    {"shared_intermediate_size", 3072},
    {"num_hidden_layers", 60},
    {"num_attention_heads", 64},
    {"num_key_value_heads", 4},
    {"head_dim", 128},
    {"max_position_embeddings", 524288},
    {"rope_theta", 5e6},
    {"num_local_experts", 128},
    {"num_experts_per_tok", 4},
    {"routed_scaling_factor", 2},
    {"index_n_heads", 4},
    {"index_head_dim", 128},
    {"index_block_size", 128},
    {"index_topk_blocks", 16},
    {"index_local_blocks", 1},
    {NULL, 0},
};

/* The publisher's names, and then transformers'. */
static const struct tensor_form forms[] = {
    {W_INDEX_Q, "self_attn.index_q_proj.weight", PART_WHOLE, false},
    {W_INDEX_K, "self_attn.index_k_proj.weight", PART_WHOLE, false},
    {W_INDEX_Q_NORM, "self_attn.index_q_norm.weight", PART_WHOLE, false},
    {W_INDEX_NORM, "self_attn.index_k_norm.weight", PART_WHOLE, false},
    {W_GATE, "mlp.gate_proj.weight", PART_WHOLE, false},
    {W_UP, "mlp.up_proj.weight", PART_WHOLE, false},
    {W_GATE, "block_sparse_moe.shared_experts.gate_proj.weight", PART_SHARED, false},
    {W_UP, "block_sparse_moe.shared_experts.up_proj.weight", PART_SHARED, false},
    {W_DOWN, "block_sparse_moe.shared_experts.down_proj.weight", PART_SHARED, false},
    {W_INDEX_Q, "self_attn.indexer.q_proj.weight", PART_WHOLE, false},
    {W_INDEX_K, "self_attn.indexer.k_proj.weight", PART_WHOLE, false},
    {W_INDEX_Q_NORM, "self_attn.indexer.q_norm.weight", PART_WHOLE, false},
    {W_GATE, "mlp.gate_up_proj.weight", PART_FIRST_HALF, false},
    {W_UP, "mlp.gate_up_proj.weight", PART_SECOND_HALF, false},
    {W_GATE, "mlp.shared_experts.gate_up_proj.weight", PART_FIRST_HALF, false},
    {W_UP, "mlp.shared_experts.gate_up_proj.weight", PART_SECOND_HALF, false},
    BLOCK_SPARSE_FORMS,
    {0},
};

/* One of the indexer's sizes, as the publisher's sparse_attention_config, transformers and GGUF name it. */
struct sparse_key {
    const char *published, *flat, *gguf;
};

static const struct sparse_key heads_key = {"sparse_num_index_heads", "index_n_heads", "attention.indexer.head_count"},
                               dim_key = {"sparse_index_dim", "index_head_dim", "attention.indexer.key_length"},
                               top_key = {"sparse_topk_blocks", "index_topk_blocks", "attention.indexer.top_k"},
                               block_key = {"sparse_block_size", "index_block_size", "attention.indexer.block_size"},
                               local_key = {"sparse_local_block", "index_local_blocks",
                                            "attention.indexer.local_blocks"};

/* The publisher's name wins, as in transformers. */
static int read_size(const struct settings *s, const struct settings *sparse, struct sparse_key key, int min, int max,
                     const char *reason) {
    bool published = setting_given(sparse, key.published, NULL);
    const char *name = published ? key.published : key.flat;
    setting_dismiss(s, key.flat, NULL);
    int size = setting_count(published ? sparse : s, name, key.gguf, REQUIRED, 0);
    if (size >= min && size <= max) return size;
    if (!s->faults->sizes_unknown)
        setting_refuse_size(published ? sparse : s, name, key.gguf, "it must be from %d to %d%s", min, max, reason);
    return min;
}

/* Returns whether any layer has an indexer. In the first GGUF files with one, those are the layers with experts. */
static bool choose_indexed(const struct settings *s, const struct settings *sparse, struct blueprint *b) {
    static const char *const kinds[] = {"full_attention", "indexed_attention", "minimax_m3_sparse", NULL};
    int layers = b->description->layers, *indexed = b->kinds.indexed;
    bool any = false;
    setting_dismiss(sparse, "sparse_attention_freq", NULL);
    bool listed = setting_layer_choices(s, "layer_types", kinds, layers, indexed) ||
                  setting_layer_counts(sparse, "sparse_attention_freq", "attention.indexer.types", layers, indexed);
    for (int layer = 0; layer < layers; layer++) {
        b->kinds.ratio[layer] = indexed[layer] = listed ? indexed[layer] > 0 : s->metadata && b->sparse[layer];
        any |= indexed[layer];
    }
    return any;
}

static void configure_sparse_attention(const struct settings *s, struct blueprint *b) {
    struct mixer_config *m = &b->mixer;
    struct settings sparse = *s;
    sparse.config = setting_json(s, "sparse_attention_config");
    if (!choose_indexed(s, &sparse, b)) return;
    if (s->metadata && !setting_given(s, NULL, top_key.gguf)) {
        setting_refuse_size(s, NULL, top_key.gguf,
                            "the model needs its indexer; download a newer file, or convert it again");
        return;
    }
    m->index = (struct indexer_shape){.tail = TAIL_SCORED, .per_head = true};
    m->index.heads = read_size(s, &sparse, heads_key, m->kv_heads, m->kv_heads, ", since each selects for one KV head");
    m->index.dim =
        read_size(s, &sparse, dim_key, m->rope->dims, MAX_SETTING_COUNT / m->kv_heads, ", to hold RoPE's values");
    m->index.top_k = read_size(s, &sparse, top_key, 1, MAX_SETTING_COUNT, "");
    m->index.block = read_size(s, &sparse, block_key, 1, MAX_SETTING_COUNT / m->index.top_k, "");
    m->index.local_blocks = read_size(s, &sparse, local_key, 0, m->index.top_k, ", since they are among the top k");
    setting_choice(&sparse, "sparse_score_type", NULL, (const char *const[]){"max", NULL});
    setting_dismiss(&sparse, "sparse_disable_index_value", NULL); /* where it is 0, tensors are left over */
    if (!setting_accept(&sparse, "use_sparse_attention", NULL, 1))
        setting_refuse(&sparse, "use_sparse_attention", NULL, "some layers are listed as sparse");
    if (!setting_accept(&sparse, "sparse_init_block", NULL, 0))
        setting_refuse(&sparse, "sparse_init_block", NULL, "kmoe pins only the last blocks, so it must be 0");
}

static void configure_feed_forward(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    configure_experts(s, b, "num_local_experts", "intermediate_size");
    configure_biased_routing(s, b, true);
    d->routing.scale = (float)setting_positive(s, "routed_scaling_factor", "expert_weights_scale", 1);
    b->dense_width = setting_count(s, "dense_intermediate_size", "feed_forward_length", REQUIRED, 1);
    b->shared_width = s->metadata ? b->expert_width * setting_count(s, NULL, "expert_shared_count", REQUIRED, 0)
                                  : setting_count(s, "shared_intermediate_size", NULL, REQUIRED, 0);
    setting_accept(s, "n_shared_experts", NULL, (double)b->shared_width / (double)b->expert_width);
    configure_shifted_swiglu(s, b);

    setting_dismiss(s, "moe_layer_freq", NULL);
    if (setting_layer_kinds(s, "mlp_layer_types", "dense", "sparse", d->layers, b->sparse)) return;
    int dense = setting_count(s, NULL, "leading_dense_block_count", 0, 0),
        *flags = b->kinds.indexed; /* unused so far */
    bool listed = setting_layer_counts(s, "moe_layer_freq", NULL, d->layers, flags);
    for (int layer = 0; layer < d->layers; layer++) b->sparse[layer] = listed ? flags[layer] : layer >= dense;
}

static void configure(const struct settings *s, struct blueprint *b) {
    b->partial_rope = b->centred_norms = true;
    b->head_norms = NORMS_FOR_EACH_HEAD;
    configure_grouped_attention(s, b, false);
    setting_choice(s, "qk_norm_type", NULL, (const char *const[]){"per_head", NULL});
    if (!setting_accept(s, "use_gemma_norm", NULL, 1))
        setting_refuse(s, "use_gemma_norm", NULL, "this family's norms multiply by 1 + weight");
    if (!setting_accept(s, "attention_output_gate", NULL, 0))
        setting_refuse(s, "attention_output_gate", NULL, "this family's attention has no gate");
    configure_feed_forward(s, b);
    configure_sparse_attention(s, b);
}

const struct family family_minimax_m3 = {
    .model_type = "minimax_m3_vl_text",
    .architecture = "minimax-m3",
    .activation = "swigluoai",
    .defaults = defaults,
    .forms = forms,
    .configure = configure,
};
