/* A layer's entries and its index on a GPU. */
#include "daemon/backend/cuda/cuda.h"

static void store(struct cuda *cuda, int layer, struct token_range slice, bool index) {
    const struct description *d = cuda->d;
    const struct mixer_config *m = layer_mixer(cuda->d, layer);
    const struct weight *const *of = d->layer[layer].of;
    const struct layer_cache *cache = &cuda->layer[layer].cache;
    struct gpu_step step = cuda_step_from(cuda, slice.first);
    struct gpu_entries job = {
        .compressor = layer_pooling(d, layer, index, cache, &cuda->extents, cuda->backend.activations.entry_inputs),
        .norm = cuda_matrix(cuda, of[index ? W_INDEX_NORM : W_POOL_NORM], 0),
        .norm_bias = cuda_matrix(cuda, of[W_INDEX_NORM_BIAS], 0),
        .epsilon = m->kind == MIXER_MLA ? INDEX_NORM_EPSILON : d->norm_epsilon,
        .first_rotated = index ? indexer_first_rotated(d, m) : first_rotated(m),
        .rope_dims = m->rope->dims,
        .interleaved = index ? d->index.interleaved : m->rope->interleaved,
        .cos_sin = step.cos_sin + m->entry_rope->offset,
        .cos_sin_stride = description_cos_sin_floats(d),
        .pages = step.pages,
        .type = index ? CACHE_F16 : cuda->plan->capacity.cache_type,
        .cache = index ? cache->index : cache->entries};
    job.compressor.bias = cuda_matrix(cuda, of[index ? W_INDEX_BIAS : W_POOL_BIAS], 0);
    job.compressor.tokens = slice.count;
    job.compressor.position = step.position;
    job.compressor.first_page = step.first_page;
    job.compressor.state_from = step.state_from;
    job.compressor.state_to = step.state_to;
    gpu_store_compressed_kv(&cuda->queue, &job);
}

void cuda_store_compressed_kv(struct backend *backend, int layer, struct token_range slice) {
    struct cuda *cuda = cuda_of(backend);
    if (cuda->d->layer[layer].of[W_POOL_VALUES]) store(cuda, layer, slice, false);
    if (cuda->d->layer[layer].of[W_INDEX_K]) store(cuda, layer, slice, true);
}

void cuda_select(struct backend *backend, int layer, struct token_range range) {
    struct cuda *cuda = cuda_of(backend);
    const struct description *d = cuda->d;
    const struct mixer_config *m = layer_mixer(cuda->d, layer);
    const struct activations *a = &backend->activations;
    for (int64_t done = 0; done < range.count; done += cuda->extents.score_rows) {
        struct gpu_step step = cuda_step_from(cuda, range.first + done);
        step.cos_sin += m->rope->offset;
        gpu_indexer_top_k(
            &cuda->queue,
            &(struct gpu_selection){.step = step,
                                    .tokens = (int)min64(cuda->extents.score_rows, range.count - done),
                                    .heads = d->index.heads,
                                    .dim = d->index.dim,
                                    .ratio = m->ratio,
                                    .top_k = d->index.top_k,
                                    .queries = a->index_query + (range.row + done) * d->index.heads * d->index.dim,
                                    .weights = a->index_weights + (range.row + done) * cuda->extents.index_heads,
                                    .weight_stride = cuda->extents.index_heads,
                                    .cos_sin_stride = description_cos_sin_floats(d),
                                    .first_rotated = indexer_first_rotated(d, m),
                                    .rope_dims = m->rope->dims,
                                    .interleaved = d->index.interleaved,
                                    .keys = cuda->layer[layer].cache.index,
                                    .scores = a->scores,
                                    .score_stride = cuda->extents.score_stride,
                                    .selected = a->selected + (range.first + done) * d->index.top_k});
    }
}
