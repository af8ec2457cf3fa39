/* DeepSeek's own DSpark: layers of DeepSeek-V4 or V4.1 that have only a sliding window. In the publisher's folder they
 * are the stages mtp.0, mtp.1 and so on, among the model's tensors. llama.cpp writes them to a file of their own. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/families/block_drafter.h"
#include "daemon/checkpoint/families/deepseek_v4.h"

static const struct tensor_form forms[] = {
    {W_TAP, "main_proj.weight", PART_WHOLE, false},
    {W_CONTEXT_NORM, "main_norm.weight", PART_WHOLE, false},
    {W_MARKOV_EMBEDDING, "markov_head.embed.weight", PART_WHOLE, false},
    {W_MARKOV_HEAD, "markov_head.head.weight", PART_WHOLE, false},
    {0},
};

static bool recognises(const struct checkpoint *checkpoint) {
    return checkpoint_find(checkpoint, "mtp.0.main_proj.weight") ||
           metadata_find(&checkpoint->metadata, "dflash.hyper_connection.count");
}

/* num_nextn_predict_layers is 1 in V4's settings, whatever the number of stages. */
static int count_stages(const struct checkpoint *checkpoint, int max) {
    for (int stages = 1;; stages++) {
        char name[64];
        snprintf(name, sizeof name, "mtp.%d.attn_norm.weight", stages);
        if (stages == max || !checkpoint_find(checkpoint, name)) return stages;
    }
}

static void configure_experts_of_stages(const struct settings *s, struct blueprint *b) {
    struct routing *routing = &b->description->routing;
    configure_deepseek_v4_experts(s, b);
    routing->experts = setting_count(s, "dspark_n_routed_experts", NULL, routing->experts, 1);
    routing->top_k = setting_count(s, "dspark_num_experts_per_tok", NULL, routing->top_k, 1);
    if (routing->top_k > routing->experts)
        setting_refuse(s, "dspark_num_experts_per_tok", NULL, "there are only %d experts", routing->experts);
}

/* V4's settings name the layers whose outputs it reads, and V4.1's those whose inputs. */
static void configure(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    bool v41 = s->metadata ? setting_flag(s, NULL, "hyper_connection.single_pass", false)
                           : strstr(setting_text(s, "model_type", NULL, "").text, "v41") != NULL;
    if (!s->metadata) d->layers = count_stages(b->checkpoint, d->layers);
    b->mtp_layers = 0;
    b->has_target_settings = true;
    configure_blocks(s, b, !v41);
    d->drafting.block.confidence_before_norm = true;

    struct rope *rope = add_rope(b, configure_deepseek_v4_heads(s, b), true);
    if (rope->dims % 2 || rope->dims > b->mixer.key_dim)
        setting_refuse(s, "qk_rope_head_dim", "rope.dimension_count", "RoPE needs an even number of a head's %d values",
                       b->mixer.key_dim);
    rope_fill(s, rope, setting_positive(s, "rope_theta", "rope.freq_base", 10000));
    b->mixer.rope = b->mixer.entry_rope = rope;
    b->mixer.bidirectional = true;
    b->mixer.plain_queries = v41;
    b->window += d->drafting.block.rows; /* all rows see the window before the block, and the block */
    for (int layer = 0; layer < d->layers; layer++) b->windowed[layer] = true;

    configure_experts_of_stages(s, b);
    if (v41) d->routing.normalize = read_normalize(s, true) && d->routing.top_k > 1;
    configure_mhc(s, b);
    d->streams.single_pass = v41;
}

/* The first stage has the projection of the features, and the last the heads. */
static void add_weights(struct search *search) {
    const struct checkpoint *checkpoint = search->blueprint->checkpoint;
    const struct description *d = search->blueprint->description;
    bool staged = checkpoint->kind != CHECKPOINT_GGUF;
    char last[32];
    snprintf(last, sizeof last, "mtp.%d.", d->layers - 1);
    for (int64_t i = 0; staged && i < checkpoint->tensor_count; i++)
        if (!name_matches(checkpoint->tensors[i].name, "mtp.*")) search->uses[i] = TENSOR_USED; /* the model's */

    if (staged) search->model_prefix = search->head_prefix = "mtp.0.";
    add_draft_vocabulary(search);
    add_context_weights(search);
    if (staged) search->model_prefix = last;
    add_markov_heads(search);
    if (staged) search->forms[0] = deepseek_v4_forms;
    add_output_norm(search);
    search->model_prefix = "";
    if (staged) search->layer_prefix = "mtp.";
    for (int layer = 0; layer < d->layers; layer++) add_layer(search, layer);
}

const struct family family_dspark_deepseek = {
    .model_type = "dspark",
    .architecture = "dflash",
    .forms = forms,
    .configure = configure,
    .shares_folder = true,
    .recognises = recognises,
    .add_weights = add_weights,
};
