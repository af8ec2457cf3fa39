/* Under which prefixes a checkpoint has its weights, and a check that it has no others. */
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/families/stored.h"

enum { GLOBAL_WEIGHTS = ROLE_COUNT + 2 * MAX_TAPS };

static bool has_mtp_layer(const struct search *search, int layer) {
    return has_weight(search, layer, W_MTP_PROJECTION) || has_weight(search, layer, W_MTP_HIDDEN_PROJECTION);
}

/* transformers does not define DeepSeek-V4's. */
static bool implements_mtp(const struct blueprint *b) {
    return !b->description->streams.count || b->mtp_with_streams;
}

/* Of those that the settings announce, the ones that the files have. Many repositories leave them out. */
static int count_drafts(const struct search *search) {
    const struct blueprint *b = search->blueprint;
    int count = 0;
    if (!implements_mtp(b)) return 0;
    if (!scope_has_mtp(b->checkpoint->scope) || b->checkpoint->lacks_drafts) return 0;
    while (count < b->mtp_layers && has_mtp_layer(search, b->description->layers + count)) count++;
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
    search->mtp_prefix = gguf ? NULL : family->mtp_prefix;
    if (checkpoint_find(checkpoint, "embed.weight")) search->model_prefix = "";
    if (family->recognises && !checkpoint_find(checkpoint, "model.norm.weight")) search->model_prefix = "";
    if (stored_find(checkpoint, "model.language_model.embed_tokens.weight"))
        search->model_prefix = "model.language_model.";
    if (stored_find(checkpoint, "language_model.model.embed_tokens.weight")) {
        search->model_prefix = "language_model.model.";
        search->head_prefix = "language_model.";
    }
}

/* What follows `prefix`; NULL if `text` does not begin with it. */
static const char *after(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* RoPE's tables follow from the settings, and kmoe finds the scales of activations and of the KV cache as it runs. */
static const char derived[] = "*rotary_emb.* rope_freqs.weight *[._]input_scale *.output_scale *activation_scale "
                              "*.[qkv]_scale *.kv_scale *.prob_scale *input_global_scale *.input_zero_point "
                              "*.[kv]_zero_point *_proj.[kv]_bias";
static const char for_images[] = "vision* embed_vision.* visual.* mm_projector.* multi_modal_projector.* aligner.* "
                                 "patch_merge_mlp.* image_* v.* mm.* *.bias_vl* *exp_probs_b_vl*";

/* Files may hold an indexer that the layer's settings pass over. */
static bool is_idle_index(const struct blueprint *b, const char *name, int64_t layer) {
    return layer >= 0 && layer < b->description->layers && b->mixer.kind == MIXER_MLA && b->kinds.ratio[layer] &&
           !b->kinds.indexed[layer] && strstr(name, ".indexer");
}

/* Why a tensor may be left out. UNUSED_KINDS if it may not: the model would compute something else than its family
 * does, or a conversion would lose it. `has_drafts` tells whether layers past the last are MTP layers. */
static enum unused_kind classify(const struct search *search, const char *name, bool has_drafts) {
    const struct blueprint *b = search->blueprint;
    const char *own = after(name, search->model_prefix), *number = own ? after(own, search->layer_prefix) : NULL;
    const char *plain = after(name, "model.") ? after(name, "model.") : name;
    int64_t layer = number ? strtoll(number, NULL, 10) : NO_LAYER;
    bool converts = b->checkpoint->scope == CHECKPOINT_WHOLE;
    if (name_matches(name, derived)) return UNUSED_DERIVED;
    if (name_matches(plain, for_images)) return UNUSED_VISION;
    if (is_idle_index(b, name, layer)) return UNUSED_INDEXER;
    if (after(own ? own : plain, "mtp.") || (has_drafts && layer >= b->description->layers))
        return !converts || !implements_mtp(b) || b->checkpoint->lacks_drafts ? UNUSED_MTP : UNUSED_KINDS;
    return converts || own || strstr(name, "lm_head.") ? UNUSED_KINDS : UNUSED_TENSOR;
}

static void check_leftovers(const struct family *family, const struct search *search) {
    const struct blueprint *b = search->blueprint;
    const struct checkpoint *checkpoint = b->checkpoint;
    bool announced = checkpoint->folder ? checkpoint->lacks_drafts : b->mtp_layers > 0;
    bool has_drafts = !search->mtp_prefix && (announced || has_mtp_layer(search, b->description->layers));
    for (int64_t i = 0; i < checkpoint->tensor_count; i++) {
        const struct tensor *tensor = &checkpoint->tensors[i];
        if (search->uses[i] != TENSOR_UNUSED) continue;
        if (!b->rope_scaling && !checkpoint->folder && strcmp(tensor->name, "rope_freqs.weight") == 0)
            continue; /* rope.c's */
        enum unused_kind kind = classify(search, tensor->name, has_drafts);
        if (kind == UNUSED_KINDS && stored_is_filler_bias(checkpoint, tensor)) kind = UNUSED_BIAS;
        if (kind != UNUSED_KINDS)
            unused_add(&search->faults->unused, kind, tensor->name);
        else
            faults_add(search->faults,
                       "%s: the tensor %s has no place in a %s model with these settings, so %s; use the settings and "
                       "weights of one revision",
                       checkpoint->files[tensor->file].path, tensor->name, family->model_type,
                       checkpoint->scope == CHECKPOINT_WHOLE ? "it would be lost" : "kmoe cannot run it");
    }
}

void describe_weights(const struct family *family, const struct blueprint *b, struct faults *faults) {
    struct description *d = b->description;
    struct search search = {.blueprint = b, .faults = faults};
    choose_prefixes(family, &search);
    search.uses = calloc(b->checkpoint->tensor_count, sizeof *search.uses);
    d->mtp_layers = count_drafts(&search);
    int all_layers = description_all_layers(d);
    d->weights = calloc(GLOBAL_WEIGHTS + (size_t)all_layers * ROLE_COUNT, sizeof *d->weights);
    if (search.uses && d->weights) {
        (family->add_weights ? family->add_weights : shapes_add_all)(&search);
        if (!search.missing && !b->checkpoint->incomplete) check_leftovers(family, &search);
    } else {
        faults_add(faults, "out of memory");
    }
    free(search.uses);
}
