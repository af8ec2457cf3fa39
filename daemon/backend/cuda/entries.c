/* A layer's entries and its index on a card. */
#include "daemon/backend/cuda/card.h"

static void store(struct card *card, int layer, struct token_range slice, bool index) {
    const struct description *d = card->d;
    const struct weight *const *of = d->layer[layer].of;
    const struct layer_cache *cache = &card->layer[layer].cache;
    struct gpu_step step = card_step_from(card, slice.first);
    struct gpu_entries job = {
        .pooling = layer_pooling(d, layer, index, cache, &card->extents, card->backend.activations.entry_inputs),
        .norm = card_matrix(card, of[index ? W_INDEX_NORM : W_POOL_NORM], 0),
        .norm_bias = card_matrix(card, of[W_INDEX_NORM_BIAS], 0),
        .epsilon = d->attention == ATTENTION_MLA ? INDEX_NORM_EPSILON : d->norm_epsilon,
        .first_turned = index ? index_first_turned(d) : first_turned(d),
        .rope_dims = d->rope.dims,
        .interleaved = index ? d->index.interleaved : d->rope.interleaved,
        .turns = step.turns + layer_entry_turns(d, layer),
        .turn_stride = description_turn_floats(d),
        .pages = step.pages,
        .type = index ? CACHE_F16 : card->plan->capacity.cache_type,
        .cache = index ? cache->index : cache->entries};
    job.pooling.bias = card_matrix(card, of[index ? W_INDEX_BIAS : W_POOL_BIAS], 0);
    job.pooling.tokens = slice.count;
    job.pooling.position = step.position;
    job.pooling.first_page = step.first_page;
    job.pooling.state_from = step.state_from;
    job.pooling.state_to = step.state_to;
    gpu_store_entries(&card->queue, &job);
}

void cuda_store_entries(struct backend *backend, int layer, struct token_range slice) {
    struct card *card = card_of(backend);
    if (card->d->layer[layer].of[W_POOL_VALUES]) store(card, layer, slice, false);
    if (card->d->layer[layer].of[W_INDEX_K]) store(card, layer, slice, true);
}

void cuda_select(struct backend *backend, int layer, struct token_range range) {
    struct card *card = card_of(backend);
    const struct description *d = card->d;
    const struct activations *a = &backend->activations;
    for (int64_t done = 0; done < range.count; done += card->extents.score_rows)
        gpu_select(&card->queue, &(struct gpu_selection){
                                     .step = card_step_from(card, range.first + done),
                                     .tokens = (int)min64(card->extents.score_rows, range.count - done),
                                     .heads = d->index.heads,
                                     .dim = d->index.dim,
                                     .ratio = d->layer[layer].ratio,
                                     .top_k = d->index.top_k,
                                     .queries = a->index_query + (range.row + done) * d->index.heads * d->index.dim,
                                     .weights = a->index_weights + (range.row + done) * card->extents.index_heads,
                                     .weight_stride = card->extents.index_heads,
                                     .turn_stride = description_turn_floats(d),
                                     .first_turned = index_first_turned(d),
                                     .rope_dims = d->rope.dims,
                                     .interleaved = d->index.interleaved,
                                     .keys = card->layer[layer].cache.index,
                                     .scores = a->scores,
                                     .score_stride = card->extents.score_stride,
                                     .selected = a->selected + (range.first + done) * d->index.top_k});
}
