/* Gated residual streams on a GPU, in five launches before a block and one after it. */
#include "kernels/cuda/gated_residual.h"

#include "daemon/backend/cuda/cuda.h"
#include "kernels/formats/layout.h"

static struct gpu_gated_residual streams_of(const struct gated_residual_operands *o) {
    return (struct gpu_gated_residual){.streams = o->streams,
                                       .rows = o->rows,
                                       .width = (int)o->width,
                                       .values = o->values,
                                       .hidden = o->hidden,
                                       .injections = o->injections};
}

/* The matrix has too few rows to occupy a GPU, so each stream's columns are a head, unless that would cut a block or
 * part them from a trailer. Returns the number of heads, whose results are [rows][heads][rank] in `low_rank`. */
static int project_down(struct cuda *cuda, const struct gated_residual_operands *o) {
    const struct weight *down = o->down;
    int heads = o->width % layout_values(down->type) || weight_trailer_bytes(down) ? 1 : o->streams;
    struct gpu_matmul matmul = cuda_exact_matmul(cuda, down, o->rows, heads, o->low_rank);
    matmul.head_bytes = panel_bytes(down->type, matmul.cols);
    matmul.scale = 1 / (float)o->streams;
    struct gpu_preparation inputs = {.from = {o->values, down->cols, o->width},
                                     .norm = cuda_matrix(cuda, o->norm, 0),
                                     .norm_stride = o->width,
                                     .norm_factors = o->factors,
                                     .epsilon = o->epsilon};
    if (heads != o->streams) {
        inputs.rows = o->rows * o->streams;
        inputs.heads = o->streams;
        inputs.copy_stride = inputs.cols = (int)o->width;
        inputs.few = true;
        inputs.copy = cuda->scratch.stream_gates;
        gpu_prepare(&cuda->queue, &inputs);
        inputs = (struct gpu_preparation){.from = {cuda->scratch.stream_gates, down->cols, 0}};
    }
    cuda_prepare(cuda, &down, 1, &inputs, &matmul);
    cuda_matmul(cuda, inputs.few, &matmul);
    return heads;
}

void cuda_gated_residual_read(struct backend *backend, const struct gated_residual_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    int parts = project_down(cuda, o);
    struct gpu_preparation low_rank = {.from = {o->low_rank, parts * o->down->rows, 0}, .silu_parts = parts};
    cuda_project_heads(cuda, o->up, low_rank, (struct head_rows){cuda->scratch.stream_gates, o->down->cols, o->width},
                       o->rows);
    struct gpu_gated_residual job = streams_of(o);
    job.norm = cuda_matrix(cuda, o->norm, 0);
    job.inject = cuda_matrix(cuda, o->inject, 0);
    job.factors = o->factors;
    job.gates = cuda->scratch.stream_gates;
    gpu_gated_residual_read(&cuda->queue, &job);
}

void cuda_gated_residual_write(struct backend *backend, const struct gated_residual_operands *o) {
    struct gpu_gated_residual job = streams_of(o);
    gpu_gated_residual_write(&cuda_of(backend)->queue, &job);
}
