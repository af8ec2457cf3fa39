/* A drafter with a description of its own: checking it against the model, and joining it to the model's description. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/draft/draft.h"
#include "daemon/checkpoint/families/drafter_parts.h"
#include "daemon/checkpoint/families/families.h"
#include "daemon/checkpoint/index.h"
#include "daemon/checkpoint/role_table.h"
#include "daemon/checkpoint/vocabulary/vocabulary.h"

static bool has_other_streams(const struct description *d, const struct description *own) {
    const struct streams *a = &d->streams, *b = &own->streams;
    return a->count && b->count && (a->count != b->count || a->rank != b->rank || a->single_pass != b->single_pass);
}

static bool check_fit(const struct checkpoint *model, const struct description *d, const struct checkpoint *draft,
                      const struct description *own, struct error *error) {
    enum token_agreement tokens = vocabulary_compare(model, draft);
    if (tokens == TOKENS_DIFFER)
        return fail(error, "%s is for another model: it has other tokens; use a drafter with this model's tokenizer",
                    draft->path);
    if (own->drafting.method == DRAFT_MODEL && tokens == TOKENS_UNKNOWN &&
        !vocabulary_sizes_agree(own->vocabulary, d->vocabulary))
        return fail(error,
                    "%s is for another model: its vocabulary size is %" PRId64 ", and this model's is %" PRId64
                    "; use a drafter with this model's tokenizer",
                    draft->path, own->vocabulary, d->vocabulary);
    /* Compressed attention finds its window only in the pool that the model's own windows have. */
    if (own->ngram || (own->drafting.method == DRAFT_MODEL && layer_mixer(own, 0)->kind == MIXER_COMPRESSED))
        return fail(error, "%s has %s, which a drafter may not; use a smaller model", draft->path,
                    own->ngram ? "n-gram tables" : "compressed attention");
    return !has_other_streams(d, own) ||
           fail(error, "%s has other residual streams than the model; use a drafter with the same, or with one",
                draft->path);
}

/* Appends the file to the model's, unless it is there by now. `places` has 1 + its number there, or 0. */
static bool move_file(struct checkpoint *model, const struct checkpoint *draft, int *places, int *file,
                      struct error *error) {
    if (!places[*file]) {
        if (!index_copy_file(model, &draft->files[*file], error)) return false;
        places[*file] = model->file_count;
    }
    *file = places[*file] - 1;
    return true;
}

static bool move_source(struct checkpoint *model, const struct checkpoint *draft, int *places, struct source *s,
                        struct error *error) {
    int *files[] = {&s->file,
                    s->scales.type ? &s->scales.file : NULL,
                    s->global.type ? &s->global.file : NULL,
                    s->integers.zeros.offset ? &s->integers.zeros.file : NULL,
                    s->integers.g_idx.offset ? &s->integers.g_idx.file : NULL,
                    s->integers.row_g_idx.offset ? &s->integers.row_g_idx.file : NULL};
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        if (files[i] && !move_file(model, draft, places, files[i], error)) return false;
    return true;
}

static bool move_files(struct checkpoint *model, const struct checkpoint *draft, struct description *own,
                       struct error *error) {
    int *places = calloc(draft->file_count, sizeof *places);
    bool ok = (places && (model->draft_path = strdup(draft->path))) || fail_memory(error);
    for (const struct weight *w = own->weights; ok && w < own->weights + own->weight_count; w++)
        for (int64_t i = 0; ok && i < w->count; i++) ok = move_source(model, draft, places, &w->sources[i], error);
    free(places);
    return ok;
}

static void move_layers(struct description *d, struct description *own) {
    int offset = (int)description_cos_sin_floats(d);
    struct rope *ropes = d->ropes + d->rope_count;
    for (int i = 0; i < own->rope_count; i++) {
        ropes[i] = own->ropes[i];
        ropes[i].offset += offset;
    }
    for (int i = 0; i < own->layers; i++) {
        struct layer *layer = &d->layer[d->layers + i];
        struct mixer_config *m = &layer->mixer;
        *layer = own->layer[i];
        layer->drafts = true;
        if (m->rope) m->rope = ropes + (m->rope - own->ropes);
        if (m->entry_rope) m->entry_rope = ropes + (m->entry_rope - own->ropes);
        if (m->shares_entries) m->kv_source += d->layers;
    }
    d->rope_count += own->rope_count;
    free(own->ropes);
    free(own->layer);
    own->ropes = d->ropes;
    own->rope_count = d->rope_count;
    own->layer = d->layer;
    own->layers += d->layers;
}

static void move_weights(struct description *d, struct description *own) {
    for (int i = 0; i < own->weight_count; i++) {
        struct weight *weight = &d->weights[d->weight_count];
        *weight = own->weights[i];
        weight->index = d->weight_count++;
        weight->drafts = true;
        if (weight->layer >= 0 && !role_has(weight->role, ROLE_TAP)) weight->layer += d->layers;
    }
    free(own->weights);
    own->weights = NULL;
    own->weight_count = 0;
}

/* The array of weights has moved. */
static void bind_weights(struct description *d) {
    struct description *own = d->drafter;
    for (const struct weight *w = d->weights; w < d->weights + d->weight_count; w++) {
        struct description *owner = w->drafts && !role_has(w->role, ROLE_TAP) ? own : d;
        (w->layer < 0 ? owner->global.of : d->layer[w->layer].of)[w->role] = w;
    }
    if (own->drafting.method == DRAFT_MODEL) return;
    if (!own->global.of[W_EMBEDDING]) own->global.of[W_EMBEDDING] = d->global.of[W_EMBEDDING];
    if (!own->global.of[W_HEAD]) own->global.of[W_HEAD] = head_weight(d);
}

/* Takes `own`, on success. */
static bool join(struct description *d, struct description *own, struct error *error) {
    struct layer *layers = realloc(d->layer, (size_t)(d->layers + own->layers) * sizeof *layers);
    if (layers) d->layer = layers;
    struct weight *weights =
        layers ? realloc(d->weights, (size_t)(d->weight_count + own->weight_count) * sizeof *weights) : NULL;
    if (!weights) return fail_memory(error);
    d->weights = weights;
    d->drafter = own;
    move_layers(d, own);
    move_weights(d, own);
    bind_weights(d);
    return true;
}

bool drafter_join(struct checkpoint *model, struct description *d, const struct checkpoint *draft,
                  struct error *error) {
    struct faults faults = {.quiet = true};
    struct description *own = calloc(1, sizeof *own);
    if (!own) return fail_memory(error);
    family_describe_drafter(draft, d, own, &faults);
    if (faults.count) *error = faults.first;
    if (!faults.count && check_fit(model, d, draft, own, error) && move_files(model, draft, own, error) &&
        join(d, own, error)) {
        unused_log(&faults.unused, draft->path, false);
        return true;
    }
    description_free(own);
    free(own);
    return false;
}
