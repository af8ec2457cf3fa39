/* The backend's table of operations, and those on whole rows. */
#include "daemon/backend/cuda/cuda.h"
#include "kernels/cuda/block_draft.h"
#include "kernels/cuda/tap.h"

static void embed(struct backend *backend, const struct embed_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    int64_t width = o->weight->cols;
    for (int copy = 0; copy < o->copies; copy++) {
        struct gpu_target target = cuda_target(cuda, o->weight, o->out + copy * width, o->copies * width);
        gpu_embed(&cuda->queue, &target, (int)width, cuda->on_gpu.token, cuda->step->tokens, o->scale);
    }
}

static void project(struct backend *backend, const struct projection *p) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_matmul matmul = {
        .cols = (int)p->target[0].weight->cols, .tokens = p->tokens, .scale = p->scale, .add = p->add, .heads = 1};
    struct gpu_preparation inputs = {
        .from = {(float *)p->input, p->input_stride, 0}, .norm = cuda_matrix(cuda, p->norm, 0), .epsilon = p->epsilon};
    const struct weight *weights[MAX_TARGETS];
    for (int i = 0; i < p->count; i++) weights[i] = p->target[i].weight;
    cuda_prepare(cuda, weights, p->count, &inputs, &matmul);
    for (const struct projection_target *from = p->target; from < p->target + p->count; from++) {
        struct gpu_target *to = &matmul.target[matmul.targets++];
        *to = cuda_target(cuda, from->weight, from->out, from->stride);
        to->bias = cuda_matrix(cuda, from->bias, 0);
        if (matmul.targets < GPU_TARGETS && from + 1 < p->target + p->count) continue;
        cuda_ordered_matmul(cuda, inputs.few, matmul, p->tokens);
        matmul.targets = 0;
    }
}

static void rms_norm(struct backend *backend, const struct rms_norm_operands *job) {
    struct cuda *cuda = cuda_of(backend);
    if (job->out == cuda->prepared_rows) cuda->prepared_rows = NULL;
    int64_t groups = max64(job->groups, 1), width = job->norm->cols / groups;
    gpu_prepare(&cuda->queue, &(struct gpu_preparation){.from = {(float *)job->input, job->norm->cols, width},
                                                        .norm_stride = width,
                                                        .norm = cuda_matrix(cuda, job->norm, 0),
                                                        .epsilon = job->epsilon,
                                                        .rows = job->rows,
                                                        .heads = (int)groups,
                                                        .cols = (int)width,
                                                        .few = true,
                                                        .copy = job->out,
                                                        .copy_stride = job->out_stride,
                                                        .adds = job->add});
}

static void scale(struct backend *backend, float *values, int64_t count, const struct weight *factor) {
    struct cuda *cuda = cuda_of(backend);
    gpu_scale(&cuda->queue, values, cuda_matrix(cuda, factor, 0), count);
}

static void soft_cap(struct backend *backend, float *values, int64_t count, float cap) {
    gpu_soft_cap(&cuda_of(backend)->queue, values, cap, count);
}

static void convolve_block(struct backend *backend, const struct convolution_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    struct block_convolution job = o->convolution;
    job.base = cuda_matrix(cuda, o->bases, o->base);
    job.block_of = cuda->on_gpu.first_page;
    gpu_convolve_block(&cuda->queue, &job);
}

void cuda_project_heads(struct cuda *cuda, const struct weight *weight, struct gpu_preparation inputs,
                        struct head_rows out, int tokens) {
    int heads = (int)weight->count;
    struct gpu_matmul matmul = {.target = {cuda_target(cuda, weight, out.values, out.token_stride)},
                                .targets = 1,
                                .cols = (int)weight->cols,
                                .tokens = tokens,
                                .scale = 1,
                                .heads = heads,
                                .head_bytes = cuda_head_bytes(cuda, weight),
                                .head_stride = out.head_stride};
    cuda_prepare(cuda, &weight, 1, &inputs, &matmul);
    cuda_matmul(cuda, inputs.few, &matmul);
}

static void project_heads(struct backend *backend, const struct weight *weight, struct head_rows in,
                          struct head_rows out, int tokens) {
    cuda_project_heads(cuda_of(backend), weight, (struct gpu_preparation){.from = in}, out, tokens);
}

static struct gpu_hyper_connections streams_of(const struct hyper_connection_operands *o) {
    return (struct gpu_hyper_connections){o->streams, o->rows, (int)o->width, o->values,
                                          o->hidden,  o->mix,  o->first_block};
}

static void hyper_connections_pre(struct backend *backend, const struct hyper_connection_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_hyper_connections job = streams_of(o);
    if (!o->matrix) {
        gpu_hyper_connections_pre(&cuda->queue, &job, &(struct gpu_stream_logits){0});
        return;
    }
    int parts = o->rows <= GPU_FEW_TOKENS ? stream_parts(o->matrix->cols) : 1;
    struct gpu_matmul matmul = cuda_exact_matmul(cuda, o->matrix, o->rows, parts, o->parts);
    matmul.inputs.floats = o->values;
    matmul.float_stride = o->matrix->cols;
    gpu_gemv(&cuda->queue, &matmul);
    gpu_hyper_connections_pre(&cuda->queue, &job,
                              &(struct gpu_stream_logits){o->parts, cuda_matrix(cuda, o->bias, 0),
                                                          cuda_matrix(cuda, o->scales, 0), parts, (int)o->matrix->rows,
                                                          o->epsilon});
}

static void hyper_connections_post(struct backend *backend, const struct hyper_connection_operands *o) {
    struct gpu_hyper_connections job = streams_of(o);
    gpu_hyper_connections_post(&cuda_of(backend)->queue, &job);
}

static void read_tap(struct backend *backend, const struct tap_rows *tap, const struct weight *norm) {
    struct cuda *cuda = cuda_of(backend);
    gpu_read_tap(&cuda->queue, tap, cuda_matrix(cuda, norm, 0));
}

static void keep_outputs(struct backend *backend, float *rows, int64_t width) {
    struct cuda *cuda = cuda_of(backend);
    gpu_keep_rows(&cuda->queue, rows, (int)width, cuda->on_gpu.output_row, cuda->step->outputs);
}

/* Every device's thread calls this, so it leaves the queue alone. */
static const struct layer_cache *layer_cache(struct backend *backend, int layer) {
    return &((const struct cuda *)backend)->layer[layer].cache;
}

static void copy_bytes(struct backend *backend, const void *from, void *to, int64_t bytes) {
    struct cuda *cuda = cuda_of(backend);
    gpu_note(&cuda->queue, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, cuda->queue.stream));
}

const struct backend_operations cuda_operations = {
    .destroy = cuda_destroy,
    .begin = cuda_begin,
    .embed = embed,
    .project = project,
    .rms_norm = rms_norm,
    .scale = scale,
    .soft_cap = soft_cap,
    .convolve_block = convolve_block,
    .project_heads = project_heads,
    .store_kv = cuda_store_kv,
    .attend = cuda_attend,
    .attend_expanded = cuda_attend_expanded,
    .store_compressed_kv = cuda_store_compressed_kv,
    .select = cuda_select,
    .finish_heads = cuda_finish_heads,
    .gated_delta_net = cuda_gated_delta_net,
    .hyper_connections_pre = hyper_connections_pre,
    .hyper_connections_post = hyper_connections_post,
    .gated_residual_read = cuda_gated_residual_read,
    .gated_residual_write = cuda_gated_residual_write,
    .add_ngrams = cuda_add_ngrams,
    .read_tap = read_tap,
    .keep_outputs = keep_outputs,
    .route = cuda_route,
    .feed_forward = cuda_feed_forward,
    .take_counts = cuda_take_counts,
    .layer_cache = layer_cache,
    .copy_bytes = copy_bytes,
};
