/* Under which prefixes a checkpoint has its weights, and a check that it has no others. */
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/model/families/search.h"
#include "kernels/arithmetic.h"
#include "proto/support/log.h"

enum { GLOBAL_WEIGHTS = 6 };

/* Of those that the settings announce, the ones that the files have. Many repositories leave them out. */
static int count_drafts(const struct search *search) {
    const struct blueprint *b = search->blueprint;
    int count = 0;
    if (b->description->streams.count) return 0; /* transformers has no draft layer for these */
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
    search->draft_prefix = gguf ? NULL : family->draft_prefix;
    if (checkpoint_find(checkpoint, "embed.weight")) search->model_prefix = "";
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

static bool is_for_images(const char *name) {
    static const char *const prefixes[] = {"vision",   "visual.", "mm_projector.", "multi_modal_projector.",
                                           "aligner.", "image_"};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        if (after(after(name, "model.") ? after(name, "model.") : name, prefixes[i])) return true;
    return strstr(name, ".bias_vl") || strstr(name, "exp_probs_b_vl");
}

/* Files may hold an index that the layer's settings pass over. */
static bool is_idle_index(const struct blueprint *b, const char *name, int64_t layer) {
    return layer >= 0 && layer < b->description->layers && b->kinds.ratio[layer] == 1 && !b->kinds.indexed[layer] &&
           strstr(name, ".indexer.");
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
        if (layer < layers && !after(name, "mtp.") && !is_for_images(name) && !is_idle_index(b, name, layer))
            faults_add(search->faults,
                       "%s: the tensor %s has no place in a %s model with these settings, so kmoe cannot run it; use "
                       "the settings and weights of one revision",
                       checkpoint->files[tensor->file].path, tensor->name, family->model_type);
    }
    if (last >= layers + b->draft_layers)
        log_warning("%s has weights for more than the %d layers that its settings give; they are left out",
                    checkpoint->path, b->description->layers);
}

/* A conversion loses what it leaves out, so it leaves out only what it knows. */
static void check_nothing_lost(const struct family *family, const struct search *search) {
    const struct blueprint *b = search->blueprint;
    const struct description *d = b->description;
    int64_t for_images = 0, for_drafts = 0, for_other_drafts = 0;
    for (int64_t i = 0; i < b->checkpoint->tensor_count; i++) {
        const struct tensor *tensor = &b->checkpoint->tensors[i];
        if (search->uses[i] != TENSOR_UNUSED || is_needless(tensor->name)) continue;
        const char *name = after(tensor->name, search->model_prefix);
        const char *number = name ? after(name, search->layer_prefix) : NULL;
        int64_t layer = number ? strtoll(number, NULL, 10) : NO_LAYER;
        if (is_idle_index(b, tensor->name, layer)) continue;
        if (is_for_images(tensor->name))
            for_images++;
        else if (d->streams.count && after(tensor->name, "mtp."))
            for_other_drafts++;
        else if (b->checkpoint->lacks_drafts && layer >= d->layers && layer < d->layers + b->draft_layers)
            for_drafts++;
        else
            faults_add(search->faults,
                       "%s: the tensor %s has no place in a %s model with these settings, so it would be lost; use the "
                       "settings and weights of one revision",
                       b->checkpoint->files[tensor->file].path, tensor->name, family->model_type);
    }
    if (for_images) log_warning("%" PRId64 " tensors for images are left out: only the text model is kept", for_images);
    if (for_other_drafts)
        log_warning("%" PRId64 " tensors for multi-token prediction are left out, as kmoe does not run this family's",
                    for_other_drafts);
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
        shapes_add_all(&search);
        if (!search.missing && !b->checkpoint->incomplete)
            (b->checkpoint->scope == CHECKPOINT_WHOLE ? check_nothing_lost : check_leftovers)(family, &search);
    } else {
        faults_add(faults, "out of memory");
    }
    free(search.uses);
}
