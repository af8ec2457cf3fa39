/* Compressed KV entries and sparse attention's indexer, on a GPU. */
#include "daemon/backend/cuda/cuda.h"

void cuda_store_compressed_kv(struct backend *backend, const struct compressed_kv_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_step step = cuda_step_from(cuda, o->slice.first);
    struct gpu_entries job = {.compressor = o->compressor,
                              .norm = cuda_matrix(cuda, o->norm, 0),
                              .norm_bias = cuda_matrix(cuda, o->norm_bias, 0),
                              .epsilon = o->epsilon,
                              .first_rotated = o->first_rotated,
                              .rope_dims = o->rope->dims,
                              .interleaved = o->interleaved,
                              .cos_sin = step.cos_sin + o->rope->offset,
                              .cos_sin_stride = description_cos_sin_floats(cuda->d),
                              .pages = step.pages,
                              .type = o->type,
                              .cache = o->pages};
    job.compressor.bias = cuda_matrix(cuda, o->position_bias, 0);
    job.compressor.tokens = o->slice.count;
    job.compressor.position = step.position;
    job.compressor.first_page = step.first_page;
    job.compressor.state_from = step.state_from;
    job.compressor.state_to = step.state_to;
    gpu_store_compressed_kv(&cuda->queue, &job);
}

void cuda_select(struct backend *backend, const struct select_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    for (int64_t done = 0; done < o->range.count; done += cuda->extents.score_rows) {
        int64_t token = o->range.first + done, row = o->range.row + done;
        struct gpu_selection job = {.step = cuda_step_from(cuda, token),
                                    .tokens = (int)min64(cuda->extents.score_rows, o->range.count - done),
                                    .heads = o->shape.heads,
                                    .dim = o->shape.dim,
                                    .ratio = o->ratio,
                                    .top_k = o->shape.top_k,
                                    .queries = o->queries + row * o->shape.heads * o->shape.dim,
                                    .weights = o->weights + row * o->weight_stride,
                                    .weight_stride = o->weight_stride,
                                    .cos_sin_stride = description_cos_sin_floats(cuda->d),
                                    .first_rotated = o->first_rotated,
                                    .rope_dims = o->rope->dims,
                                    .interleaved = o->shape.interleaved,
                                    .keys = o->keys,
                                    .scores = cuda->scratch.scores,
                                    .score_stride = cuda->extents.score_stride,
                                    .selected = o->selected + token * o->shape.top_k};
        job.step.cos_sin += o->rope->offset;
        gpu_indexer_top_k(&cuda->queue, &job);
    }
}
