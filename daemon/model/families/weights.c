/* The weights that a model needs, with their shapes; and a check that the checkpoint has no others. */
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/model/families/search.h"
#include "kernels/arithmetic.h"
#include "proto/support/log.h"

enum { GLOBAL_WEIGHTS = 3, NO_LAYER = -1 };

static void add_weight(struct search *search, struct weight weight, bool required) {
    struct description *d = search->blueprint->description;
    if (!search_weight(search, &weight, required)) return;
    weight.index = d->weight_count++;
    d->weights[weight.index] = weight;
    struct weight_set *set = weight.layer == NO_LAYER ? &d->global : &d->layer[weight.layer];
    set->of[weight.role] = &d->weights[weight.index];
}

static void add_stack(struct search *search, int layer, enum role role, int64_t count, int64_t rows, int64_t cols) {
    add_weight(search, (struct weight){.role = role, .layer = layer, .count = count, .rows = rows, .cols = cols}, true);
}

static void add_matrix(struct search *search, int layer, enum role role, int64_t rows, int64_t cols) {
    add_stack(search, layer, role, 1, rows, cols);
}

static void add_vector(struct search *search, int layer, enum role role, int64_t length, bool required) {
    struct weight weight = {.role = role, .layer = layer, .vector = true, .count = 1, .rows = 1, .cols = length};
    add_weight(search, weight, required);
}

static void add_grouped_attention(struct search *search, int layer) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    int64_t queries = (int64_t)d->heads * d->key_dim, keys = (int64_t)d->kv_heads * d->key_dim;
    int64_t values = (int64_t)d->kv_heads * d->value_dim;
    add_matrix(search, layer, W_Q, queries, d->hidden);
    add_matrix(search, layer, W_K, keys, d->hidden);
    add_matrix(search, layer, W_V, values, d->hidden);
    if (b->attention_bias || b->checkpoint->kind == CHECKPOINT_GGUF) {
        add_vector(search, layer, W_Q_BIAS, queries, b->attention_bias);
        add_vector(search, layer, W_K_BIAS, keys, b->attention_bias);
        add_vector(search, layer, W_V_BIAS, values, b->attention_bias);
        add_vector(search, layer, W_O_BIAS, d->hidden, false);
    }
    if (b->head_norms != NORMS_NONE) {
        bool all = b->head_norms == NORMS_OVER_ALL_HEADS, required = b->head_norms != NORMS_IF_PRESENT;
        add_vector(search, layer, W_Q_NORM, all ? queries : d->key_dim, required);
        add_vector(search, layer, W_K_NORM, all ? keys : d->key_dim, required);
    }
    if (b->sinks) add_vector(search, layer, W_SINKS, d->heads, true);
}

static void add_latent_attention(struct search *search, int layer) {
    const struct description *d = search->blueprint->description;
    int64_t plain = d->key_dim - d->rope.dims;
    if (d->q_rank) {
        add_matrix(search, layer, W_Q_A, d->q_rank, d->hidden);
        add_vector(search, layer, W_Q_A_NORM, d->q_rank, true);
    }
    add_matrix(search, layer, W_Q, (int64_t)d->heads * d->key_dim, d->q_rank ? d->q_rank : d->hidden);
    add_matrix(search, layer, W_KV_A, d->kv_rank + d->rope.dims, d->hidden);
    add_vector(search, layer, W_KV_A_NORM, d->kv_rank, true);
    add_stack(search, layer, W_K_ABSORB, d->heads, d->kv_rank, plain);
    add_stack(search, layer, W_K_EXPAND, d->heads, plain, d->kv_rank);
    add_stack(search, layer, W_V_EXPAND, d->heads, d->value_dim, d->kv_rank);
}

static void add_layer(struct search *search, int layer) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    d->layer[layer].windowed = d->window && b->windowed[layer];
    add_vector(search, layer, W_ATTENTION_NORM, d->hidden, true);
    (d->attention == ATTENTION_MLA ? add_latent_attention : add_grouped_attention)(search, layer);
    add_matrix(search, layer, W_O, d->hidden, (int64_t)d->heads * d->value_dim);

    add_vector(search, layer, W_FFN_NORM, d->hidden, true);
    int64_t width = b->sparse[layer] ? b->shared_width : max64(b->dense_width, 1), experts = d->routing.experts;
    if (width) {
        add_matrix(search, layer, W_GATE, width, d->hidden);
        add_matrix(search, layer, W_UP, width, d->hidden);
        add_matrix(search, layer, W_DOWN, d->hidden, width);
    }
    if (!b->sparse[layer]) return;
    add_matrix(search, layer, W_ROUTER, experts, d->hidden);
    if (b->router_bias || b->checkpoint->kind == CHECKPOINT_GGUF)
        add_vector(search, layer, W_ROUTER_BIAS, experts, b->router_bias && b->checkpoint->kind != CHECKPOINT_GGUF);
    add_stack(search, layer, W_EXPERT_GATE, experts, b->expert_width, d->hidden);
    add_stack(search, layer, W_EXPERT_UP, experts, b->expert_width, d->hidden);
    add_stack(search, layer, W_EXPERT_DOWN, experts, d->hidden, b->expert_width);
    if (b->shared_gate && width) add_matrix(search, layer, W_SHARED_GATE, 1, d->hidden);
    if (!b->expert_biases) return;
    add_vector(search, layer, W_LOGIT_BIAS, experts, true);
    for (enum role role = W_EXPERT_GATE_BIAS; role <= W_EXPERT_DOWN_BIAS; role++)
        add_weight(search,
                   (struct weight){.role = role,
                                   .layer = layer,
                                   .vector = true,
                                   .count = experts,
                                   .rows = 1,
                                   .cols = role == W_EXPERT_DOWN_BIAS ? d->hidden : b->expert_width},
                   true);
}

static void add_draft_layer(struct search *search, int layer) {
    const struct description *d = search->blueprint->description;
    struct weight copy = {.layer = layer, .count = 1, .rows = d->vocabulary, .cols = d->hidden};
    search->blueprint->sparse[layer] = d->routing.experts > 0;
    add_layer(search, layer);
    add_vector(search, layer, W_DRAFT_EMBEDDING_NORM, d->hidden, true);
    add_vector(search, layer, W_DRAFT_HIDDEN_NORM, d->hidden, true);
    add_matrix(search, layer, W_DRAFT_PROJECTION, d->hidden, 2 * d->hidden);
    add_vector(search, layer, W_DRAFT_OUTPUT_NORM, d->hidden, false);
    if (search->blueprint->checkpoint->scope != CHECKPOINT_WHOLE) return;
    copy.role = W_DRAFT_EMBEDDING;
    add_weight(search, copy, false);
    copy.role = W_DRAFT_HEAD;
    add_weight(search, copy, false);
}

/* Of those that the settings announce, the ones that the files have. Many repositories leave them out. */
static int count_drafts(const struct search *search) {
    const struct blueprint *b = search->blueprint;
    int count = 0;
    if (!scope_has_drafts(b->checkpoint->scope) || b->checkpoint->lacks_drafts) return 0;
    while (count < b->draft_layers &&
           search_has(search, &(struct weight){.role = W_DRAFT_PROJECTION, .layer = b->description->layers + count}))
        count++;
    return b->checkpoint->scope == CHECKPOINT_WHOLE ? count : count > 0;
}

/* A language model within a larger one has its names under one of two further prefixes. */
static void choose_prefixes(const struct family *family, struct search *search) {
    const struct checkpoint *checkpoint = search->blueprint->checkpoint;
    bool gguf = checkpoint->kind == CHECKPOINT_GGUF;
    search->forms[0] = gguf ? NULL : family->forms;
    search->forms[1] = gguf ? gguf_forms : hugging_face_forms;
    search->model_prefix = gguf ? "" : "model.";
    search->layer_prefix = gguf ? "blk." : "layers.";
    search->head_prefix = "";
    if (checkpoint_find(checkpoint, "model.language_model.embed_tokens.weight"))
        search->model_prefix = "model.language_model.";
    if (checkpoint_find(checkpoint, "language_model.model.embed_tokens.weight")) {
        search->model_prefix = "language_model.model.";
        search->head_prefix = "language_model.";
    }
}

/* What follows `prefix`; NULL if `text` does not begin with it. */
static const char *after(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* The rope's tables follow from the settings, and kmoe finds the scales of activations and of the cache as it runs. */
static bool is_needless(const char *name) {
    static const char *const patterns[] = {"*rotary_emb.*", "rope_freqs.weight", "*.input_scale", "*activation_scale",
                                           "*.[kv]_scale"};
    for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++)
        if (fnmatch(patterns[i], name, 0) == 0) return true;
    return false;
}

/* A tensor that the forward pass would leave out means that the model computes something else than its family does. */
static void check_leftovers(const struct family *family, const struct search *search) {
    const struct blueprint *b = search->blueprint;
    const struct checkpoint *checkpoint = b->checkpoint;
    int64_t layers = b->description->layers, last = 0;
    for (int64_t i = 0; i < checkpoint->tensor_count; i++) {
        const struct tensor *tensor = &checkpoint->tensors[i];
        const char *name = after(tensor->name, search->model_prefix);
        if (!name)
            name = after(tensor->name, search->head_prefix) && strstr(tensor->name, "lm_head.") ? tensor->name : NULL;
        if (search->uses[i] != TENSOR_UNUSED || !name || is_needless(name)) continue;
        const char *number = after(name, search->layer_prefix);
        int64_t layer = number ? strtoll(number, NULL, 10) : NO_LAYER;
        last = max64(last, layer);
        if (layer < layers)
            faults_add(search->faults,
                       "%s: the tensor %s has no place in a %s model with these settings, so kmoe cannot run it; use "
                       "the settings and weights of one revision",
                       checkpoint->files[tensor->file].path, tensor->name, family->model_type);
    }
    if (last >= layers + b->draft_layers)
        log_warning("%s has weights for more than the %d layers that its settings give; they are left out",
                    checkpoint->path, b->description->layers);
}

static bool is_for_images(const char *name) {
    static const char *const prefixes[] = {"vision_", "visual.", "mm_projector.", "multi_modal_projector."};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        if (after(after(name, "model.") ? after(name, "model.") : name, prefixes[i])) return true;
    return false;
}

/* A conversion loses what it leaves out, so it leaves out only what it knows. */
static void check_nothing_lost(const struct family *family, const struct search *search) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    int64_t for_images = 0, for_drafts = 0;
    for (int64_t i = 0; i < b->checkpoint->tensor_count; i++) {
        const struct tensor *tensor = &b->checkpoint->tensors[i];
        if (search->uses[i] != TENSOR_UNUSED || is_needless(tensor->name)) continue;
        const char *name = after(tensor->name, search->model_prefix);
        const char *number = name ? after(name, search->layer_prefix) : NULL;
        int64_t layer = number ? strtoll(number, NULL, 10) : NO_LAYER;
        if (is_for_images(tensor->name))
            for_images++;
        else if (b->checkpoint->lacks_drafts && layer >= d->layers && layer < d->layers + b->draft_layers)
            for_drafts++;
        else
            faults_add(search->faults,
                       "%s: the tensor %s has no place in a %s model with these settings, so it would be lost; use the "
                       "settings and weights of one revision",
                       b->checkpoint->files[tensor->file].path, tensor->name, family->model_type);
    }
    if (for_images) log_warning("%" PRId64 " tensors for images are left out: only the text model is kept", for_images);
    if (for_drafts)
        log_warning("%" PRId64
                    " tensors for multi-token prediction are left out, as a shard with the others is missing",
                    for_drafts);
}

void describe_weights(const struct family *family, const struct blueprint *b, struct faults *faults) {
    struct description *d = b->description;
    struct search search = {.blueprint = b, .faults = faults};
    choose_prefixes(family, &search);
    search.uses = calloc(b->checkpoint->tensor_count, sizeof *search.uses);
    d->draft_layers = count_drafts(&search);
    int all_layers = description_all_layers(d);
    d->weights = calloc(GLOBAL_WEIGHTS + (size_t)all_layers * ROLE_COUNT, sizeof *d->weights);
    d->layer = calloc(all_layers, sizeof *d->layer);
    if (search.uses && d->weights && d->layer) {
        add_matrix(&search, NO_LAYER, W_EMBEDDING, d->vocabulary, d->hidden);
        for (int layer = 0; layer < d->layers; layer++) add_layer(&search, layer);
        add_vector(&search, NO_LAYER, W_OUTPUT_NORM, d->hidden, true);
        /* As in transformers, a head in the file counts even where the settings tie it to the embedding. */
        struct weight head = {.role = W_HEAD, .layer = NO_LAYER, .count = 1, .rows = d->vocabulary, .cols = d->hidden};
        add_weight(&search, head, !b->tied);
        for (int layer = d->layers; layer < all_layers; layer++) add_draft_layer(&search, layer);
        if (!search.missing && !b->checkpoint->incomplete)
            (b->checkpoint->scope == CHECKPOINT_WHOLE ? check_nothing_lost : check_leftovers)(family, &search);
    } else {
        faults_add(faults, "out of memory");
    }
    free(search.uses);
}
