/* The backend's table of operations, and those on whole rows. */
#include "daemon/backend/cuda/cuda.h"

static void embed(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    const struct description *d = cuda->d;
    for (int64_t first = 0; first < residual_width(d); first += d->hidden) {
        struct gpu_target target = cuda_target(cuda, d->global.of[W_EMBEDDING],
                                               residual_rows(d, &backend->activations) + first, residual_width(d));
        gpu_embed(&cuda->queue, &target, (int)d->hidden, cuda->on_gpu.token, cuda->step->tokens, d->embedding_scale);
    }
}

static void prepare(struct cuda *cuda, struct gpu_preparation *inputs, struct gpu_matmul *matmul) {
    inputs->heads = matmul->heads;
    inputs->rows = matmul->tokens * matmul->heads;
    inputs->cols = matmul->cols;
    inputs->few = matmul->tokens <= GPU_FEW_TOKENS;
    inputs->to = matmul->inputs = cuda->scratch.inputs;
    matmul->float_stride = (int64_t)matmul->heads * matmul->cols;
    cuda->inputs_are_routed = false;
    gpu_prepare(&cuda->queue, inputs);
}

static void project(struct backend *backend, const struct projection *p) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_matmul matmul = {
        .cols = (int)p->target[0].weight->cols, .tokens = p->tokens, .scale = p->scale, .add = p->add, .heads = 1};
    struct gpu_preparation inputs = {
        .from = {(float *)p->input, p->input_stride, 0}, .norm = cuda_matrix(cuda, p->norm, 0), .epsilon = p->epsilon};
    prepare(cuda, &inputs, &matmul);
    for (const struct projection_target *from = p->target; from < p->target + p->count; from++) {
        struct gpu_target *to = &matmul.target[matmul.targets++];
        *to = cuda_target(cuda, from->weight, from->out, from->stride);
        to->bias = cuda_matrix(cuda, from->bias, 0);
        if (matmul.targets < GPU_TARGETS && from + 1 < p->target + p->count) continue;
        cuda_matmul(cuda, inputs.few, &matmul);
        matmul.targets = 0;
    }
}

static void rms_norm(struct backend *backend, const struct rms_norm_operands *job) {
    struct cuda *cuda = cuda_of(backend);
    if (job->out == backend->activations.moe.routed) cuda->inputs_are_routed = false;
    gpu_prepare(&cuda->queue, &(struct gpu_preparation){.from = {(float *)job->input, cuda->d->hidden, 0},
                                                        .norm = cuda_matrix(cuda, job->norm, 0),
                                                        .epsilon = job->epsilon,
                                                        .rows = job->rows,
                                                        .heads = 1,
                                                        .cols = (int)cuda->d->hidden,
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

/* The planner lays a stack's matrices out at equal distances. */
static void project_heads(struct backend *backend, const struct weight *weight, struct head_rows in,
                          struct head_rows out, int tokens) {
    struct cuda *cuda = cuda_of(backend);
    int heads = (int)weight->count;
    struct gpu_matmul matmul = {.target = {cuda_target(cuda, weight, out.values, out.token_stride)},
                                .targets = 1,
                                .cols = (int)weight->cols,
                                .tokens = tokens,
                                .scale = 1,
                                .heads = heads,
                                .head_bytes =
                                    (char *)cuda_matrix(cuda, weight, heads > 1) - (char *)cuda_matrix(cuda, weight, 0),
                                .head_stride = out.head_stride};
    struct gpu_preparation inputs = {.from = in};
    prepare(cuda, &inputs, &matmul);
    cuda_matmul(cuda, inputs.few, &matmul);
}

static struct gpu_hyper_connections streams_of(const struct cuda *cuda, int rows) {
    const struct activations *a = &cuda->backend.activations;
    return (struct gpu_hyper_connections){cuda->d->streams, rows,      (int)cuda->d->hidden,
                                          a->streams,       a->hidden, a->stream_mix};
}

static void hyper_connections_pre(struct backend *backend, const struct weight *const *mix, int rows) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_hyper_connections job = streams_of(cuda, rows);
    int parts = rows <= GPU_FEW_TOKENS ? stream_parts(mix[0]->cols) : 1;
    struct gpu_matmul matmul = cuda_exact_matmul(cuda, mix[0], rows, parts, backend->activations.stream_parts);
    matmul.inputs.floats = job.values;
    matmul.float_stride = mix[0]->cols;
    gpu_gemv(&cuda->queue, &matmul);
    gpu_hyper_connections_pre(&cuda->queue, &job,
                              &(struct gpu_stream_logits){backend->activations.stream_parts,
                                                          cuda_matrix(cuda, mix[1], 0), cuda_matrix(cuda, mix[2], 0),
                                                          parts, (int)mix[0]->rows, cuda->d->norm_epsilon});
}

static void hyper_connections_post(struct backend *backend, int rows) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_hyper_connections job = streams_of(cuda, rows);
    gpu_hyper_connections_post(&cuda->queue, &job);
}

static void keep_outputs(struct backend *backend) {
    struct cuda *cuda = cuda_of(backend);
    gpu_keep_rows(&cuda->queue, residual_rows(cuda->d, &backend->activations), (int)residual_width(cuda->d),
                  cuda->on_gpu.output_row, cuda->step->outputs);
}

static const struct layer_cache *layer_cache(struct backend *backend, int layer) {
    return &cuda_of(backend)->layer[layer].cache;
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
    .project_heads = project_heads,
    .store_kv = cuda_store_kv,
    .attend = cuda_attend,
    .store_compressed_kv = cuda_store_compressed_kv,
    .select = cuda_select,
    .finish_heads = cuda_finish_heads,
    .gated_delta_net = cuda_gated_delta_net,
    .hyper_connections_pre = hyper_connections_pre,
    .hyper_connections_post = hyper_connections_post,
    .keep_outputs = keep_outputs,
    .route = cuda_route,
    .feed_forward = cuda_feed_forward,
    .take_counts = cuda_take_counts,
    .layer_cache = layer_cache,
    .copy_bytes = copy_bytes,
};
