/* Attention, the write to the KV cache, and Gated DeltaNet on a GPU. */
#include "daemon/backend/cuda/cuda.h"
#include "kernels/cuda/block_draft.h"

/* The KV cache, with the step from `token` on. It lacks the queries. */
static struct gpu_heads cached_heads(const struct cuda *cuda, const struct layer_cache *cache, int64_t token) {
    struct gpu_step step = cuda_step_from(cuda, token);
    if (cache->in_window_pool) step.pages = step.window_pages, step.page_map.places = NULL;
    return (struct gpu_heads){.kv_heads = cache->kv_heads,
                              .key_dim = cache->key_dim,
                              .value_dim = cache->value_dim,
                              .cache_type = cache->type,
                              .cache = cache->keys,
                              .step = step,
                              .compressed = !cache->page.value};
}

static void use_rope(const struct cuda *cuda, const struct rope *rope, struct gpu_heads *heads) {
    heads->step.cos_sin += rope->offset;
    heads->rope_dims = rope->dims;
    heads->cos_sin_gap = (int)description_cos_sin_floats(cuda->d) - rope->dims;
}

/* An RMSNorm over all heads is queued here, in place. The kernel that stores the heads applies any other. */
static struct gpu_head_operand heads_to_store(struct cuda *cuda, const struct store_kv_operands *o,
                                              const struct head_operand *h) {
    struct gpu_head_operand heads = {h->rows,         h->heads, h->width, h->normed, cuda_matrix(cuda, h->norm, 0),
                                     h->first_rotated};
    if (h->heads) heads.rows.values += o->range.row * h->rows.token_stride;
    if (!norm_spans_heads(h)) return heads;
    gpu_prepare(&cuda->queue, &(struct gpu_preparation){.from = heads.rows,
                                                        .norm = heads.norm,
                                                        .epsilon = o->epsilon,
                                                        .rows = o->range.count,
                                                        .heads = 1,
                                                        .cols = (int)h->norm->cols,
                                                        .few = true,
                                                        .copy = heads.rows.values,
                                                        .copy_stride = heads.rows.token_stride});
    heads.norm = NULL;
    heads.normed = 0;
    return heads;
}

void cuda_store_kv(struct backend *backend, const struct store_kv_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_storing job = {.heads = cached_heads(cuda, o->cache, o->range.first),
                              .epsilon = o->epsilon,
                              .interleaved = o->rope->interleaved,
                              .tokens = o->range.count};
    use_rope(cuda, o->rope, &job.heads);
    job.queries = heads_to_store(cuda, o, &o->queries);
    job.keys = heads_to_store(cuda, o, &o->keys);
    job.values = heads_to_store(cuda, o, &o->values);
    gpu_store_kv(&cuda->queue, &job);
}

/* It lacks its runs. A head's result has `values` values. */
static struct gpu_attention attention_from(const struct cuda *cuda, const struct attention_operands *o, int64_t token,
                                           int64_t values) {
    int64_t first_head = (o->range.row + token - o->range.first) * o->heads;
    struct gpu_heads heads = cached_heads(cuda, o->cache, token);
    heads.heads = o->heads;
    heads.query = o->queries + first_head * o->query_width;
    if (o->absorbed) {
        heads.latent_dim = o->cache->value_dim;
        heads.rope_dims = o->cache->key_dim - o->cache->value_dim;
        heads.key_dim = o->query_width;
    }
    heads.gate_dim = o->query_width - heads.key_dim;
    return (struct gpu_attention){.heads = heads,
                                  .scale = o->scale,
                                  .out = o->out + first_head * values,
                                  .span_rows = min64(cuda->scratch.span_rows, cuda->scratch.span_floats / values),
                                  .span_outputs = cuda->scratch.span_outputs,
                                  .span_log_sums = cuda->scratch.span_log_sums,
                                  .sinks = cuda_matrix(cuda, o->sinks, 0)};
}

static void attend_dense(struct cuda *cuda, const struct attention_operands *o) {
    for (int first = o->range.first, end = first + o->range.count; first < end;) {
        struct gpu_attention job = attention_from(cuda, o, first, o->cache->value_dim);
        job.window = o->cache->window;
        if (cuda_is_ragged(cuda, o->range)) return gpu_attend_ragged(&cuda->queue, &job, cuda_ragged_runs(cuda));
        job.runs = cuda_equal_runs(cuda, first, end);
        job.run_tokens = step_run(cuda->step, first, end);
        for (int run = 1; !cuda->step->graph_sized && job.run_tokens > GPU_FEW_TOKENS && run <= job.runs; run++)
            job.keys = (int)max64(job.keys, cuda->step->position[first + run * job.run_tokens - 1] + 1);
        if (job.window) job.keys = (int)min64(job.keys, job.window);
        gpu_attend(&cuda->queue, &job);
        first += job.runs * job.run_tokens;
    }
}

/* A drafter's blocks are all of one length, so a graph can hold these launches. */
static void attend_bidirectional(struct cuda *cuda, const struct attention_operands *o) {
    for (int first = o->range.first, end = first + o->range.count; first < end;) {
        struct gpu_attention job = attention_from(cuda, o, first, o->cache->value_dim);
        job.runs = cuda_equal_runs(cuda, first, end);
        job.run_tokens = step_run(cuda->step, first, end);
        job.window = o->cache->window;
        gpu_attend_bidirectional(&cuda->queue, &job);
        first += job.runs * job.run_tokens;
    }
}

static void attend_sparse(struct cuda *cuda, const struct attention_operands *o) {
    struct gpu_attention job = attention_from(cuda, o, o->range.first, o->cache->value_dim);
    job.heads.step.pages = cuda->on_gpu.pages;
    job.heads.step.page_map = cuda->page_map;
    job.runs = o->range.count;
    job.run_tokens = 1;
    job.lists = *o->lists;
    job.selected = o->selected + list_selection_at(o->lists, o->range.first, o->cache->kv_heads, 0);
    cuda_stage_selected_kv(cuda, &job);
    gpu_attend(&cuda->queue, &job);
}

void cuda_attend(struct backend *backend, const struct attention_operands *o) {
    (o->lists ? attend_sparse : o->bidirectional ? attend_bidirectional : attend_dense)(cuda_of(backend), o);
}

void cuda_attend_expanded(struct backend *backend, const struct expanded_attention_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    struct attention_operands latent = o->attention;
    latent.absorbed = true;
    struct gpu_expanded_attention job = {.attention =
                                             attention_from(cuda, &latent, latent.range.first, o->value_up->rows),
                                         .position = cuda->step->position[latent.range.first],
                                         .key_absorb = cuda_target(cuda, o->key_absorb, NULL, 0),
                                         .value_up = cuda_target(cuda, o->value_up, NULL, 0),
                                         .key_absorb_bytes = cuda_head_bytes(cuda, o->key_absorb),
                                         .value_up_bytes = cuda_head_bytes(cuda, o->value_up),
                                         .scratch = cuda->scratch.expansion};
    job.attention.runs = 1;
    job.attention.run_tokens = latent.range.count;
    job.attention.window = latent.cache->window;
    gpu_attend_expanded(&cuda->queue, &job);
}

void cuda_finish_heads(struct backend *backend, const struct finish_heads_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    int64_t first_head = (int64_t)o->range.row * o->heads;
    struct gpu_heads heads = {.heads = o->heads, .value_dim = o->width, .step = cuda_step_from(cuda, o->range.first)};
    if (o->queries) {
        heads.query = o->queries + first_head * o->query_width;
        heads.key_dim = o->query_width - o->width;
        heads.gate_dim = o->width;
    } else {
        use_rope(cuda, o->rope, &heads);
    }
    gpu_finish_heads(&cuda->queue, &heads, o->results + first_head * o->width, o->range.count);
}

void cuda_gated_delta_net(struct backend *backend, const struct gated_delta_net_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    for (int first = o->slice.first, end = first + o->slice.count; first < end;) {
        int64_t row = first - o->slice.first;
        struct gpu_gdn_operands job = {.shape = o->shape,
                                       .step = cuda_step_from(cuda, first),
                                       .runs = cuda_equal_runs(cuda, first, end),
                                       .run_tokens = step_run(cuda->step, first, end),
                                       .rows = o->rows + row * delta_row_floats(&o->shape),
                                       .decay_bias = cuda_matrix(cuda, o->decay_bias, 0),
                                       .decay_scale = cuda_matrix(cuda, o->decay_scale, 0),
                                       .norm = cuda_matrix(cuda, o->norm, 0),
                                       .epsilon = o->epsilon,
                                       .states = o->cache->states,
                                       .state_stride = o->cache->state_floats,
                                       .out = o->out + row * o->shape.value_heads * o->shape.value_dim};
        for (int part = 0; part < DELTA_PARTS; part++) job.taps[part] = cuda_matrix(cuda, o->taps[part], 0);
        if (cuda_is_ragged(cuda, o->slice))
            return gpu_gated_delta_net_ragged(&cuda->queue, &job, cuda_ragged_runs(cuda));
        gpu_gated_delta_net(&cuda->queue, &job);
        first += job.runs * job.run_tokens;
    }
}
