/* Attention and Gated DeltaNet on a GPU. */
#include "daemon/backend/cuda/cuda.h"

static struct gpu_heads heads_from(const struct cuda *cuda, int layer, int64_t token, int64_t row) {
    const struct description *d = cuda->d;
    const struct mixer_config *m = layer_mixer(cuda->d, layer);
    struct gpu_step step = cuda_step_from(cuda, token);
    if (m->window) step.pages = step.window_pages;
    step.cos_sin += m->rope->offset;
    return (struct gpu_heads){.heads = m->heads,
                              .kv_heads = m->kv_heads,
                              .key_dim = m->key_dim,
                              .value_dim = m->value_dim,
                              .latent_dim = m->kind == MIXER_MLA ? m->kv_rank : 0,
                              .rope_dims = m->rope->dims,
                              .cache_type = cuda->plan->capacity.cache_type,
                              .cache = cuda->layer[layer].cache.keys,
                              .step = step,
                              .query = cuda->backend.activations.query + row * m->heads * mixer_query_width(m),
                              .gate_dim = mixer_query_width(m) - m->key_dim,
                              .compressed = m->kind == MIXER_COMPRESSED,
                              .cos_sin_stride = (int)description_cos_sin_floats(d) - m->rope->dims};
}

/* A norm over all heads is applied here, in place. Returns any other, for each head to take. */
static const float *head_norm(struct cuda *cuda, const struct mixer_config *m, const struct weight *norm,
                              struct head_rows rows, int tokens) {
    if (!norm_spans_heads(m, norm)) return cuda_matrix(cuda, norm, 0);
    gpu_prepare(&cuda->queue, &(struct gpu_preparation){.from = rows,
                                                        .norm = cuda_matrix(cuda, norm, 0),
                                                        .epsilon = cuda->d->norm_epsilon,
                                                        .rows = tokens,
                                                        .heads = 1,
                                                        .cols = (int)norm->cols,
                                                        .few = true,
                                                        .copy = rows.values,
                                                        .copy_stride = rows.token_stride});
    return NULL;
}

void cuda_store_keys(struct backend *backend, int layer, struct token_range range) {
    struct cuda *cuda = cuda_of(backend);
    const struct description *d = cuda->d;
    const struct mixer_config *m = layer_mixer(cuda->d, layer);
    const struct weight *const *weights = d->layer[layer].of;
    bool latent = m->kind != MIXER_GQA;
    int64_t width = mixer_cache_width(m);
    struct gpu_storing job = {.heads = heads_from(cuda, layer, range.first, range.row),
                              .key_value = backend->activations.key_value + range.row * width,
                              .epsilon = d->norm_epsilon,
                              .interleaved = m->rope->interleaved,
                              .tokens = range.count,
                              .values_from_keys = m->values_from_keys,
                              .value_norm = m->value_norm};
    job.query_norm = head_norm(cuda, m, weights[W_Q_NORM],
                               (struct head_rows){job.heads.query, (int64_t)m->heads * m->key_dim, 0}, range.count);
    job.key_norm =
        latent ? cuda_matrix(cuda, weights[W_KV_A_NORM], 0)
               : head_norm(cuda, m, weights[W_K_NORM], (struct head_rows){job.key_value, width, 0}, range.count);
    gpu_store_keys(&cuda->queue, &job);
}

/* It lacks its runs. */
static struct gpu_attention attention_from(const struct cuda *cuda, int layer, int64_t token, int64_t row) {
    const struct description *d = cuda->d;
    const struct mixer_config *m = layer_mixer(cuda->d, layer);
    const struct activations *a = &cuda->backend.activations;
    float *results = m->kind == MIXER_MLA ? a->latent : a->attended;
    return (struct gpu_attention){.heads = heads_from(cuda, layer, token, row),
                                  .scale = m->scale,
                                  .out = results + row * m->heads * mixer_head_output(m),
                                  .span_rows = cuda->scratch.span_rows,
                                  .span_outputs = cuda->scratch.span_outputs,
                                  .span_log_sums = cuda->scratch.span_log_sums,
                                  .sinks = cuda_matrix(cuda, d->layer[layer].of[W_SINKS], 0)};
}

void cuda_attend(struct backend *backend, int layer, struct token_range range) {
    struct cuda *cuda = cuda_of(backend);
    const struct mixer_config *m = layer_mixer(cuda->d, layer);
    for (int first = range.first, end = range.first + range.count; first < end;) {
        struct gpu_attention job = attention_from(cuda, layer, first, range.row + first - range.first);
        job.runs = cuda_equal_runs(cuda, first, end);
        job.run_tokens = step_run(cuda->step, first, end);
        job.window = m->window;
        gpu_attend(&cuda->queue, &job);
        first += job.runs * job.run_tokens;
    }
}

void cuda_attend_sparse(struct backend *backend, int layer, struct token_range range) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_attention job = attention_from(cuda, layer, range.first, range.row);
    job.heads.step.pages = cuda->on_gpu.pages;
    job.runs = range.count;
    job.run_tokens = 1;
    job.lists = layer_key_lists(cuda->d, layer, &cuda->layer[layer].cache);
    job.selected = backend->activations.selected + (int64_t)range.first * cuda->d->index.top_k;
    gpu_attend(&cuda->queue, &job);
}

void cuda_finish_heads(struct backend *backend, int layer, struct token_range range) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_attention attention = attention_from(cuda, layer, range.first, range.row);
    gpu_finish_heads(&cuda->queue, &attention.heads, attention.out, range.count);
}

void cuda_gated_delta_net(struct backend *backend, int layer, struct token_range slice) {
    struct cuda *cuda = cuda_of(backend);
    const struct delta_shape *shape = &cuda->d->delta;
    const struct weight *const *of = cuda->d->layer[layer].of;
    for (int first = slice.first, end = slice.first + slice.count; first < end;) {
        int64_t row = first - slice.first;
        struct gpu_gdn_operands job = {.shape = *shape,
                                       .step = cuda_step_from(cuda, first),
                                       .runs = cuda_equal_runs(cuda, first, end),
                                       .run_tokens = step_run(cuda->step, first, end),
                                       .rows = backend->activations.delta_rows + row * delta_row_floats(shape),
                                       .taps = cuda_matrix(cuda, of[W_DELTA_TAPS], 0),
                                       .decay_bias = cuda_matrix(cuda, of[W_DELTA_DECAY_BIAS], 0),
                                       .decay_scale = cuda_matrix(cuda, of[W_DELTA_DECAY_SCALE], 0),
                                       .norm = cuda_matrix(cuda, of[W_DELTA_NORM], 0),
                                       .epsilon = cuda->d->norm_epsilon,
                                       .states = cuda->layer[layer].cache.states,
                                       .out = backend->activations.attended + row * of[W_O]->cols};
        gpu_gated_delta_net(&cuda->queue, &job);
        first += job.runs * job.run_tokens;
    }
}
