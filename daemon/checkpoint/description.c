/* Comparing descriptions, and releasing one. */
#include "daemon/checkpoint/description.h"

#include <stdlib.h>

#include "daemon/checkpoint/ngram_tables.h"

/* GGUF rounds its settings to F32. */
static bool is_close(float a, float b) {
    return a == b || fabsf(a - b) <= 1e-5F * fminf(fabsf(a), fabsf(b));
}

/* The order within a head's pairs is left out: a file that has another has its rows in another too. */
static bool ropes_agree(const struct rope *a, const struct rope *b) {
    bool same = a->dims == b->dims && is_close(a->amplitude, b->amplitude);
    for (int i = 0; same && i < a->dims / 2; i++) same = is_close(a->frequencies[i], b->frequencies[i]);
    return same;
}

static bool routings_agree(const struct routing *a, const struct routing *b) {
    return a->experts == b->experts && a->top_k == b->top_k && a->groups == b->groups &&
           a->top_groups == b->top_groups && a->scoring == b->scoring && a->group_scoring == b->group_scoring &&
           a->normalize == b->normalize && is_close(a->scale, b->scale);
}

static bool gatings_agree(const struct gating *a, const struct gating *b) {
    return is_close(a->sharpness, b->sharpness) && is_close(a->limit, b->limit) && is_close(a->cubic, b->cubic);
}

static bool indexers_agree(const struct indexer_shape *a, const struct indexer_shape *b) {
    return a->top_k == b->top_k && a->block == b->block && a->tail == b->tail && a->local_blocks == b->local_blocks;
}

static bool deltas_agree(const struct delta_shape *a, const struct delta_shape *b) {
    return a->sigmoid_gate == b->sigmoid_gate && is_close(a->lower_bound, b->lower_bound);
}

static const char *mixer_difference(const struct mixer_config *a, const struct mixer_config *b) {
    if (a->window != b->window) return "sliding window";
    if (a->ratio != b->ratio || a->selects != b->selects) return "sparse attention";
    if (a->selects && !indexers_agree(&a->index, &b->index)) return "indexer";
    if (a->kv_source != b->kv_source || a->index.candidates.use != b->index.candidates.use) return "shared KV cache";
    if (a->index.candidates.top_k != b->index.candidates.top_k || a->index.candidates.size != b->index.candidates.size)
        return "candidate blocks";
    if (!deltas_agree(&a->delta, &b->delta)) return "linear attention";
    if (!ropes_agree(a->rope, b->rope)) return "rope";
    bool same = a->kind == b->kind && a->heads == b->heads && is_close(a->scale, b->scale) &&
                a->values_from_keys == b->values_from_keys && a->value_norm == b->value_norm;
    return same ? NULL : "attention";
}

const char *description_difference(const struct description *a, const struct description *b) {
    if (a->layers != b->layers) return "number of layers";
    for (int layer = 0; layer < a->layers; layer++) {
        const char *difference = mixer_difference(layer_mixer(a, layer), layer_mixer(b, layer));
        if (difference) return difference;
        if (!gatings_agree(&a->layer[layer].gating, &b->layer[layer].gating)) return "activation";
    }
    if (a->streams.rounds != b->streams.rounds || !is_close(a->streams.epsilon, b->streams.epsilon))
        return "residual mixing";
    if (!ngram_hashes_agree(a->ngram, b->ngram, a->vocabulary < b->vocabulary ? a->vocabulary : b->vocabulary))
        return "n-gram hash";
    if (!routings_agree(&a->routing, &b->routing)) return "routing";
    if (!is_close(a->logit_cap, b->logit_cap)) return "logit soft-capping";
    if (!is_close(a->norm_epsilon, b->norm_epsilon)) return "epsilon of the norms";
    bool same = is_close(a->embedding_scale, b->embedding_scale) && is_close(a->residual_scale, b->residual_scale) &&
                is_close(a->logit_scale, b->logit_scale);
    return same ? NULL : "multipliers";
}

/* It owns no arrays. */
static void free_drafter(struct description *d) {
    if (!d->drafter) return;
    free(d->drafter->drafting.ids);
    free(d->drafter->drafting.mask_row);
    free(d->drafter->name);
    free(d->drafter);
    d->drafter = NULL;
}

/* Its weights come last. Its RoPEs stay in the table. */
void description_drop_drafter(struct description *d) {
    for (struct weight *w = &d->weights[d->weight_count - 1]; w->drafts || w->layer >= d->layers; w--) {
        const struct weight **of = w->layer < 0 ? d->global.of : d->layer[w->layer].of;
        if (of[w->role] == w) of[w->role] = NULL;
        free(w->sources);
        free(w->name);
        d->weight_count--;
    }
    d->mtp_layers = 0;
    free_drafter(d);
}

void description_free(struct description *description) {
    free_drafter(description);
    free(description->drafting.ids);
    free(description->drafting.mask_row);
    for (int i = 0; i < description->weight_count; i++) {
        free(description->weights[i].sources);
        free(description->weights[i].name);
    }
    free(description->weights);
    free(description->layer);
    for (int i = 0; i < description->rope_count; i++) free(description->ropes[i].frequencies);
    ngram_tables_free(description->ngram);
    free(description->ropes);
    free(description->name);
    *description = (struct description){0};
}
