/* Attention and the delta rule on a card. */
#include "daemon/backend/cuda/card.h"

static struct gpu_heads heads_from(const struct card *card, int layer, int64_t token, int64_t row) {
    const struct description *d = card->d;
    struct gpu_step step = card_step_from(card, token);
    if (d->layer[layer].windowed) step.pages = step.window_pages;
    step.turns += layer_turns(d, layer);
    return (struct gpu_heads){.heads = d->heads,
                              .kv_heads = d->kv_heads,
                              .key_dim = d->key_dim,
                              .value_dim = d->value_dim,
                              .latent_dim = d->attention == ATTENTION_MLA ? d->kv_rank : 0,
                              .rope_dims = d->rope.dims,
                              .cache_type = card->plan->capacity.cache_type,
                              .cache = card->layer[layer].cache.keys,
                              .step = step,
                              .query = card->backend.activations.query + row * d->heads * description_query_width(d),
                              .gate_dim = description_query_width(d) - d->key_dim,
                              .compressed = d->attention == ATTENTION_COMPRESSED,
                              .other_turns = (int)description_turn_floats(d) - d->rope.dims};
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

void cuda_store_keys(struct backend *backend, int layer, struct token_range range) {
    struct card *card = card_of(backend);
    const struct description *d = card->d;
    const struct weight *const *weights = d->layer[layer].of;
    bool latent = d->attention != ATTENTION_GQA;
    int64_t width = description_cache_width(d);
    struct gpu_storing job = {.heads = heads_from(card, layer, range.first, range.row),
                              .key_value = backend->activations.key_value + range.row * width,
                              .epsilon = d->norm_epsilon,
                              .interleaved = d->rope.interleaved,
                              .tokens = range.count};
    job.query_norm = head_norm(card, weights[W_Q_NORM],
                               (struct head_rows){job.heads.query, (int64_t)d->heads * d->key_dim, 0}, range.count);
    job.key_norm = latent
                       ? card_matrix(card, weights[W_KV_A_NORM], 0)
                       : head_norm(card, weights[W_K_NORM], (struct head_rows){job.key_value, width, 0}, range.count);
    gpu_store_keys(&card->queue, &job);
}

/* It lacks its runs. */
static struct gpu_attention attention_from(const struct card *card, int layer, int64_t token, int64_t row) {
    const struct description *d = card->d;
    const struct activations *a = &card->backend.activations;
    float *results = d->attention == ATTENTION_MLA ? a->latent : a->attended;
    return (struct gpu_attention){.heads = heads_from(card, layer, token, row),
                                  .scale = d->attention_scale,
                                  .out = results + row * d->heads * card->extents.head_output,
                                  .span_rows = card->scratch.span_rows,
                                  .span_outputs = card->scratch.span_outputs,
                                  .span_log_sums = card->scratch.span_log_sums,
                                  .sinks = card_matrix(card, d->layer[layer].of[W_SINKS], 0)};
}

void cuda_attend(struct backend *backend, int layer, struct token_range range) {
    struct card *card = card_of(backend);
    for (int first = range.first, end = range.first + range.count; first < end;) {
        struct gpu_attention job = attention_from(card, layer, first, range.row + first - range.first);
        job.runs = card_equal_runs(card, first, end);
        job.run_tokens = step_run(card->step, first, end);
        job.window = card->d->layer[layer].windowed ? card->d->window : 0;
        gpu_attend(&card->queue, &job);
        first += job.runs * job.run_tokens;
    }
}

void cuda_attend_listed(struct backend *backend, int layer, struct token_range range) {
    struct card *card = card_of(backend);
    struct gpu_attention job = attention_from(card, layer, range.first, range.row);
    job.heads.step.pages = card->on_card.pages;
    job.runs = range.count;
    job.run_tokens = 1;
    job.lists = layer_key_lists(card->d, layer, &card->layer[layer].cache, job.heads.cache_type);
    job.selected = backend->activations.selected + (int64_t)range.first * card->d->index.top_k;
    gpu_attend(&card->queue, &job);
}

void cuda_finish_heads(struct backend *backend, int layer, struct token_range range) {
    struct card *card = card_of(backend);
    struct gpu_attention attention = attention_from(card, layer, range.first, range.row);
    gpu_finish_heads(&card->queue, &attention.heads, attention.out, range.count);
}

void cuda_recur(struct backend *backend, int layer, struct token_range slice) {
    struct card *card = card_of(backend);
    const struct delta_shape *shape = &card->d->delta;
    const struct weight *const *of = card->d->layer[layer].of;
    for (int first = slice.first, end = slice.first + slice.count; first < end;) {
        int64_t row = first - slice.first;
        struct gpu_recurrence job = {.shape = *shape,
                                     .step = card_step_from(card, first),
                                     .runs = card_equal_runs(card, first, end),
                                     .run_tokens = step_run(card->step, first, end),
                                     .rows = backend->activations.delta_rows + row * delta_row_floats(shape),
                                     .taps = card_matrix(card, of[W_DELTA_TAPS], 0),
                                     .decay_bias = card_matrix(card, of[W_DELTA_DECAY_BIAS], 0),
                                     .decay_scale = card_matrix(card, of[W_DELTA_DECAY_SCALE], 0),
                                     .norm = card_matrix(card, of[W_DELTA_NORM], 0),
                                     .epsilon = card->d->norm_epsilon,
                                     .states = card->layer[layer].cache.states,
                                     .out = backend->activations.attended + row * of[W_O]->cols};
        gpu_recur(&card->queue, &job);
        first += job.runs * job.run_tokens;
    }
}
