/* The backend's table of operations, and those of a layer's attention half. */
#include "daemon/backend/cuda/card.h"

static void embed(struct backend *backend) {
    struct card *card = card_of(backend);
    const struct description *d = card->d;
    struct gpu_target target = card_target(card, d->global.of[W_EMBEDDING], backend->activations.hidden, d->hidden);
    gpu_embed(&card->queue, &target, (int)d->hidden, card->on_card.token, card->step->tokens, d->embedding_scale);
}

/* Prepares the inputs, and multiplies. */
static void prepare_and_multiply(struct card *card, struct gpu_preparation *inputs, struct gpu_product *product) {
    inputs->heads = product->heads;
    inputs->rows = product->tokens * product->heads;
    inputs->cols = product->cols;
    inputs->few = product->tokens <= GPU_FEW_TOKENS;
    inputs->to = product->inputs = card->scratch.inputs;
    product->float_stride = (int64_t)product->heads * product->cols;
    card->inputs_are_routed = false;
    gpu_prepare(&card->queue, inputs);
    card_multiply(card, inputs->few, product);
}

static void project(struct backend *backend, const struct projection *p) {
    struct card *card = card_of(backend);
    struct gpu_product product = {.targets = p->count,
                                  .cols = (int)p->target[0].weight->cols,
                                  .tokens = p->tokens,
                                  .scale = p->scale,
                                  .add = p->add,
                                  .heads = 1};
    for (int i = 0; i < p->count; i++) {
        product.target[i] = card_target(card, p->target[i].weight, p->target[i].out, p->target[i].stride);
        product.target[i].bias = card_matrix(card, p->target[i].bias, 0);
    }
    struct gpu_preparation inputs = {
        .from = {(float *)p->input, p->input_stride, 0}, .norm = card_matrix(card, p->norm, 0), .epsilon = p->epsilon};
    prepare_and_multiply(card, &inputs, &product);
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
    int heads = card->d->heads;
    struct gpu_product product = {.target = {card_target(card, weight, out.values, out.token_stride)},
                                  .targets = 1,
                                  .cols = (int)weight->cols,
                                  .tokens = tokens,
                                  .scale = 1,
                                  .heads = heads,
                                  .head_bytes = (char *)card_matrix(card, weight, heads > 1) -
                                                (char *)card_matrix(card, weight, 0),
                                  .head_stride = out.head_stride};
    prepare_and_multiply(card, &(struct gpu_preparation){.from = in}, &product);
}

static struct gpu_heads heads_from(const struct card *card, int layer, int64_t token, int64_t row) {
    const struct description *d = card->d;
    struct gpu_step step = card->on_card;
    step.position += token;
    step.first_page += token;
    if (d->layer[layer].windowed) step.pages = step.window_pages;
    step.turns += token * d->rope.dims;
    return (struct gpu_heads){.heads = d->heads,
                              .kv_heads = d->kv_heads,
                              .key_dim = d->key_dim,
                              .value_dim = d->value_dim,
                              .latent_dim = d->attention == ATTENTION_MLA ? d->kv_rank : 0,
                              .rope_dims = d->rope.dims,
                              .cache_type = card->plan->capacity.cache_type,
                              .cache = card->layer[layer].cache,
                              .step = step,
                              .query = card->backend.activations.query + row * d->heads * d->key_dim};
}

/* A norm over all heads is applied here, in place. Returns any other, for each head to take. */
static const float *head_norm(struct card *card, const struct weight *norm, struct head_rows rows, int tokens) {
    if (!norm_spans_heads(card->d, norm)) return card_matrix(card, norm, 0);
    gpu_prepare(&card->queue, &(struct gpu_preparation){.from = rows,
                                                        .norm = card_matrix(card, norm, 0),
                                                        .epsilon = card->d->norm_epsilon,
                                                        .rows = tokens,
                                                        .heads = 1,
                                                        .cols = (int)norm->cols,
                                                        .few = true,
                                                        .copy = rows.values,
                                                        .copy_stride = rows.token_stride});
    return NULL;
}

static void store_keys(struct backend *backend, int layer, struct token_range range) {
    struct card *card = card_of(backend);
    const struct description *d = card->d;
    const struct weight *const *weights = d->layer[layer].of;
    bool latent = d->attention == ATTENTION_MLA;
    int64_t width = description_cache_width(d);
    struct gpu_storing job = {.heads = heads_from(card, layer, range.first, range.row),
                              .key_value = backend->activations.key_value + range.row * width,
                              .epsilon = latent ? d->latent_norm_epsilon : d->norm_epsilon,
                              .interleaved = d->rope.interleaved,
                              .tokens = range.count};
    job.query_norm = head_norm(card, weights[W_Q_NORM],
                               (struct head_rows){job.heads.query, (int64_t)d->heads * d->key_dim, 0}, range.count);
    job.key_norm = latent
                       ? card_matrix(card, weights[W_KV_A_NORM], 0)
                       : head_norm(card, weights[W_K_NORM], (struct head_rows){job.key_value, width, 0}, range.count);
    gpu_store_keys(&card->queue, &job);
}

/* Neighbouring sequences with equally many tokens share a launch. */
static void attend(struct backend *backend, int layer, struct token_range range) {
    struct card *card = card_of(backend);
    const struct description *d = card->d;
    float *results = d->attention == ATTENTION_MLA ? backend->activations.latent : backend->activations.attended;
    for (int first = range.first, end = range.first + range.count, next; first < end; first = next) {
        int tokens = step_run(card->step, first, end);
        for (next = first + tokens; next < end && step_run(card->step, next, end) == tokens;) next += tokens;
        int64_t row = range.row + first - range.first;
        gpu_attend(&card->queue, &(struct gpu_attention){.heads = heads_from(card, layer, first, row),
                                                         .runs = (next - first) / tokens,
                                                         .run_tokens = tokens,
                                                         .scale = d->attention_scale,
                                                         .out = results + row * d->heads * card->extents.head_output,
                                                         .span_rows = card->scratch.span_rows,
                                                         .span_outputs = card->scratch.span_outputs,
                                                         .span_log_sums = card->scratch.span_log_sums,
                                                         .window = d->layer[layer].windowed ? d->window : 0,
                                                         .sinks = card_matrix(card, d->layer[layer].of[W_SINKS], 0)});
    }
}

static void keep_outputs(struct backend *backend) {
    struct card *card = card_of(backend);
    gpu_keep_rows(&card->queue, backend->activations.hidden, (int)card->d->hidden, card->on_card.output_row,
                  card->step->outputs);
}

const struct backend_operations cuda_operations = {
    .destroy = cuda_destroy,
    .begin = cuda_begin,
    .embed = embed,
    .project = project,
    .normalise = normalise,
    .project_heads = project_heads,
    .store_keys = store_keys,
    .attend = attend,
    .keep_outputs = keep_outputs,
    .route = cuda_route,
    .feed_forward = cuda_feed_forward,
    .take_counts = cuda_take_counts,
};
