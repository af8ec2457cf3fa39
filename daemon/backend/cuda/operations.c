/* The backend's table of operations, and those on whole rows. */
#include "daemon/backend/cuda/card.h"

static void embed(struct backend *backend) {
    struct card *card = card_of(backend);
    const struct description *d = card->d;
    for (int64_t first = 0; first < residual_width(d); first += d->hidden) {
        struct gpu_target target = card_target(card, d->global.of[W_EMBEDDING],
                                               residual_rows(d, &backend->activations) + first, residual_width(d));
        gpu_embed(&card->queue, &target, (int)d->hidden, card->on_card.token, card->step->tokens, d->embedding_scale);
    }
}

static void prepare(struct card *card, struct gpu_preparation *inputs, struct gpu_product *product) {
    inputs->heads = product->heads;
    inputs->rows = product->tokens * product->heads;
    inputs->cols = product->cols;
    inputs->few = product->tokens <= GPU_FEW_TOKENS;
    inputs->to = product->inputs = card->scratch.inputs;
    product->float_stride = (int64_t)product->heads * product->cols;
    card->inputs_are_routed = false;
    gpu_prepare(&card->queue, inputs);
}

static void project(struct backend *backend, const struct projection *p) {
    struct card *card = card_of(backend);
    struct gpu_product product = {
        .cols = (int)p->target[0].weight->cols, .tokens = p->tokens, .scale = p->scale, .add = p->add, .heads = 1};
    struct gpu_preparation inputs = {
        .from = {(float *)p->input, p->input_stride, 0}, .norm = card_matrix(card, p->norm, 0), .epsilon = p->epsilon};
    prepare(card, &inputs, &product);
    for (const struct projection_target *from = p->target; from < p->target + p->count; from++) {
        struct gpu_target *to = &product.target[product.targets++];
        *to = card_target(card, from->weight, from->out, from->stride);
        to->bias = card_matrix(card, from->bias, 0);
        if (product.targets < GPU_TARGETS && from + 1 < p->target + p->count) continue;
        card_multiply(card, inputs.few, &product);
        product.targets = 0;
    }
}

static void normalise(struct backend *backend, const struct normalisation *job) {
    struct card *card = card_of(backend);
    gpu_prepare(&card->queue, &(struct gpu_preparation){.from = {(float *)job->input, card->d->hidden, 0},
                                                        .norm = card_matrix(card, job->norm, 0),
                                                        .epsilon = job->epsilon,
                                                        .rows = job->rows,
                                                        .heads = 1,
                                                        .cols = (int)card->d->hidden,
                                                        .few = true,
                                                        .copy = job->out,
                                                        .copy_stride = job->out_stride});
}

/* The planner lays a stack's matrices out at equal distances. */
static void project_heads(struct backend *backend, const struct weight *weight, struct head_rows in,
                          struct head_rows out, int tokens) {
    struct card *card = card_of(backend);
    int heads = (int)weight->count;
    struct gpu_product product = {.target = {card_target(card, weight, out.values, out.token_stride)},
                                  .targets = 1,
                                  .cols = (int)weight->cols,
                                  .tokens = tokens,
                                  .scale = 1,
                                  .heads = heads,
                                  .head_bytes = (char *)card_matrix(card, weight, heads > 1) -
                                                (char *)card_matrix(card, weight, 0),
                                  .head_stride = out.head_stride};
    struct gpu_preparation inputs = {.from = in};
    prepare(card, &inputs, &product);
    card_multiply(card, inputs.few, &product);
}

static struct gpu_streams streams_of(const struct card *card, int rows) {
    const struct activations *a = &card->backend.activations;
    return (struct gpu_streams){card->d->streams, rows, (int)card->d->hidden, a->streams, a->hidden, a->stream_mix};
}

static void read_streams(struct backend *backend, const struct weight *const *mix, int rows) {
    struct card *card = card_of(backend);
    struct gpu_streams job = streams_of(card, rows);
    int parts = rows <= GPU_FEW_TOKENS ? stream_parts(mix[0]->cols) : 1;
    struct gpu_product product = card_exact_product(card, mix[0], rows, parts, backend->activations.stream_parts);
    product.inputs.floats = job.values;
    product.float_stride = mix[0]->cols;
    gpu_multiply_few(&card->queue, &product);
    gpu_read_streams(&card->queue, &job,
                     &(struct gpu_stream_logits){backend->activations.stream_parts, card_matrix(card, mix[1], 0),
                                                 card_matrix(card, mix[2], 0), parts, (int)mix[0]->rows,
                                                 card->d->norm_epsilon});
}

static void write_streams(struct backend *backend, int rows) {
    struct card *card = card_of(backend);
    struct gpu_streams job = streams_of(card, rows);
    gpu_write_streams(&card->queue, &job);
}

static void keep_outputs(struct backend *backend) {
    struct card *card = card_of(backend);
    gpu_keep_rows(&card->queue, residual_rows(card->d, &backend->activations), (int)residual_width(card->d),
                  card->on_card.output_row, card->step->outputs);
}

static const struct layer_cache *layer_cache(struct backend *backend, int layer) {
    return &card_of(backend)->layer[layer].cache;
}

static void copy_bytes(struct backend *backend, const void *from, void *to, int64_t bytes) {
    struct card *card = card_of(backend);
    gpu_note(&card->queue, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, card->queue.stream));
}

const struct backend_operations cuda_operations = {
    .destroy = cuda_destroy,
    .begin = cuda_begin,
    .embed = embed,
    .project = project,
    .normalise = normalise,
    .project_heads = project_heads,
    .store_keys = cuda_store_keys,
    .attend = cuda_attend,
    .attend_listed = cuda_attend_listed,
    .store_entries = cuda_store_entries,
    .select = cuda_select,
    .finish_heads = cuda_finish_heads,
    .recur = cuda_recur,
    .read_streams = read_streams,
    .write_streams = write_streams,
    .keep_outputs = keep_outputs,
    .route = cuda_route,
    .feed_forward = cuda_feed_forward,
    .take_counts = cuda_take_counts,
    .layer_cache = layer_cache,
    .copy_bytes = copy_bytes,
};
