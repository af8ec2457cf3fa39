/* Compressed KV entries and sparse attention's indexer, on a GPU. */
#include "daemon/backend/cuda/cuda.h"
#include "daemon/backend/select_batch.h"

void cuda_store_compressed_kv(struct backend *backend, const struct compressed_kv_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_step step = cuda_step_from(cuda, o->slice.first);
    struct gpu_entries job = {.compressor = o->compressor,
                              .norm = cuda_matrix(cuda, o->norm, 0),
                              .norm_bias = cuda_matrix(cuda, o->norm_bias, 0),
                              .norm_first = o->norm_first,
                              .unrotated = o->unrotated,
                              .unrotated_stride = o->unrotated_stride,
                              .epsilon = o->epsilon,
                              .first_rotated = o->first_rotated,
                              .rope_dims = o->rope->dims,
                              .interleaved = o->interleaved,
                              .cos_sin = step.cos_sin + o->rope->offset,
                              .cos_sin_stride = description_cos_sin_floats(cuda->d),
                              .type = o->type,
                              .cache = o->pages};
    job.compressor.bias = cuda_matrix(cuda, o->position_bias, 0);
    job.compressor.tokens = o->slice.count;
    job.compressor.position = step.position;
    job.compressor.first_page = step.first_page;
    job.compressor.state_from = step.state_from;
    job.compressor.state_to = step.state_to;
    job.compressor.pages = step.pages;
    job.compressor.page_map = step.page_map;
    gpu_store_compressed_kv(&cuda->queue, &job);
}

/* The scratch has scores for a graph's tokens. */
void cuda_select(struct backend *backend, const struct select_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    int64_t lists = indexer_lists(&o->shape);
    for (int done = 0; done < o->range.count;) {
        struct select_batch batch = cuda_is_ragged(cuda, o->range)
                                        ? (struct select_batch){o->range, false}
                                        : select_batch_at(cuda->step, o, done, cuda->extents.score_rows);
        int64_t token = batch.range.first, row = batch.range.row;
        struct gpu_selection job = {.step = cuda_step_from(cuda, token),
                                    .shape = o->shape,
                                    .tokens = batch.range.count,
                                    .ratio = o->ratio,
                                    .shared = batch.shared,
                                    .queries = o->queries + row * o->shape.heads * o->shape.dim,
                                    .weights = o->weights ? o->weights + row * o->weight_stride : NULL,
                                    .weight_stride = o->weight_stride,
                                    .query_norm = cuda_matrix(cuda, o->query_norm, 0),
                                    .epsilon = o->epsilon,
                                    .cos_sin_stride = description_cos_sin_floats(cuda->d),
                                    .first_rotated = o->first_rotated,
                                    .rope_dims = o->rope->dims,
                                    .keys = o->keys,
                                    .scores = cuda->scratch.scores,
                                    .score_stride = cuda->extents.score_stride / lists,
                                    .candidates =
                                        o->candidates ? o->candidates + token * o->shape.candidates.top_k : NULL,
                                    .selected = o->selected + token * lists * o->shape.top_k};
        job.step.cos_sin += o->rope->offset;
        gpu_indexer_top_k(&cuda->queue, &job);
        done += batch.range.count;
    }
}
