/* A layer's first half, a slice of the step's tokens at a time: attention of any kind, or Gated DeltaNet. */
#include "daemon/model/state.h"

/* Does nothing if the layer has no such weight. */
static void add_target(struct projection *p, const struct weight *weight, const struct weight *bias, float *out,
                       int64_t stride) {
    if (weight) p->target[p->count++] = (struct projection_target){weight, bias, out, stride};
}

static struct projection from_hidden(const struct model *model, int layer, struct token_range slice) {
    const struct description *d = model->d;
    return (struct projection){.input = activations_on(model, model->device)->hidden + slice.first * d->hidden,
                               .input_stride = d->hidden,
                               .tokens = slice.count,
                               .norm = d->layer[layer].of[W_ATTENTION_NORM],
                               .epsilon = d->norm_epsilon,
                               .scale = 1};
}

static void project_delta_rows(struct model *model, int layer, struct token_range slice) {
    const struct weight *const *of = model->d->layer[layer].of;
    const struct delta_shape *shape = &model->d->delta;
    float *rows = activations_on(model, model->device)->delta_rows, *rates = rows + delta_first_rate(shape);
    int64_t stride = delta_row_floats(shape);
    struct projection p = from_hidden(model, layer, slice);
    add_target(&p, of[W_DELTA_BY_HEAD], NULL, rows, stride);
    add_target(&p, of[W_DELTA_QKV], NULL, rows, stride);
    add_target(&p, of[W_DELTA_GATES], NULL, rows + delta_channels(shape), stride);
    add_target(&p, of[W_DELTA_RATES_BY_HEAD], NULL, rates, stride);
    add_target(&p, of[W_DELTA_RATES], NULL, rates, stride);
    add_target(&p, of[W_DELTA_DECAYS], NULL, rates + shape->value_heads, stride);
    RUN(model, model->device, project, &p);
}

static void add_entry_targets(const struct model *model, int layer, struct projection *p) {
    const struct mixer_config *m = layer_mixer(model->d, layer);
    const struct weight *const *of = model->d->layer[layer].of;
    float *own = activations_on(model, model->device)->entry_inputs, *index = own + model->extents.index_column;
    int64_t stride = model->extents.entry_stride;
    add_target(p, of[W_POOL_VALUES], NULL, own, stride);
    add_target(p, of[W_POOL_GATES], NULL, own + (int64_t)2 * m->key_dim, stride);
    add_target(p, of[W_INDEX_K], NULL, index, stride);
    add_target(p, of[W_INDEX_GATES], NULL, index + (int64_t)2 * model->d->index.dim, stride);
}

static void project_queries_and_keys(struct model *model, int layer, struct token_range slice, bool selecting) {
    const struct description *d = model->d;
    const struct mixer_config *m = layer_mixer(model->d, layer);
    const struct weight *const *of = d->layer[layer].of;
    const struct activations *a = activations_on(model, model->device);
    int64_t width = mixer_cache_width(m);
    struct projection first = from_hidden(model, layer, slice);
    struct projection second = {.input = a->query_latent,
                                .input_stride = m->q_rank,
                                .tokens = slice.count,
                                .norm = of[W_Q_A_NORM],
                                .epsilon = d->norm_epsilon,
                                .scale = 1};
    add_target(&first, of[W_Q_A], NULL, a->query_latent, m->q_rank);
    add_target(m->q_rank ? &second : &first, of[W_Q], of[W_Q_BIAS], a->query, of[W_Q]->rows);
    add_target(&first, of[W_KV_A], NULL, a->key_value, width);
    add_target(&first, of[W_K], of[W_K_BIAS], a->key_value, width);
    add_target(&first, of[W_V], of[W_V_BIAS], a->key_value + (int64_t)m->kv_heads * m->key_dim, width);
    add_entry_targets(model, layer, &first);
    if (selecting) {
        add_target(&first, of[W_INDEX_WEIGHTS], NULL, a->index_weights, model->extents.index_heads);
        add_target(&second, of[W_INDEX_Q], NULL, a->index_query, of[W_INDEX_Q]->rows);
    }
    RUN(model, model->device, project, &first);
    if (m->q_rank) RUN(model, model->device, project, &second);
}

static bool needs_selection(const struct model *model, int layer, int first, int end) {
    const struct mixer_config *m = layer_mixer(model->d, layer);
    for (int t = first; m->selects && t < end; t++)
        if (step_may_be_graph(model) || layer_selects_at(model->d, layer, model->step.position[t])) return true;
    return false;
}

/* All of the slice goes to the cache, and its `wanted` part to `attended`. */
static void attend_slice(struct model *model, int layer, struct token_range slice, struct token_range wanted) {
    const struct description *d = model->d;
    const struct mixer_config *m = layer_mixer(model->d, layer);
    const struct weight *const *of = d->layer[layer].of;
    bool selecting = of[W_INDEX_Q] && needs_selection(model, layer, wanted.first, wanted.first + wanted.count);
    project_queries_and_keys(model, layer, slice, selecting);
    RUN(model, model->device, store_keys, layer, slice);
    if (of[W_POOL_VALUES] || of[W_INDEX_K]) RUN(model, model->device, store_compressed_kv, layer, slice);
    if (!wanted.count) return;
    if (selecting) RUN(model, model->device, select, layer, wanted);
    if (m->kind == MIXER_MLA)
        attend_latent(model, layer, wanted);
    else if (m->kind == MIXER_COMPRESSED)
        RUN(model, model->device, attend_sparse, layer, wanted);
    else
        RUN(model, model->device, attend, layer, wanted);
    if (m->gated_heads || m->kind == MIXER_COMPRESSED) RUN(model, model->device, finish_heads, layer, wanted);
}

static void project_output(struct model *model, int layer, struct token_range wanted) {
    const struct description *d = model->d;
    const struct activations *a = activations_on(model, model->device);
    const struct weight *const *of = d->layer[layer].of, *groups = of[W_O_GROUPS];
    int64_t width = of[W_O]->cols;
    float *input = (groups ? a->grouped : a->attended) + wanted.row * width;
    if (groups) {
        int64_t attended = groups->count * groups->cols;
        struct head_rows in = {a->attended + wanted.row * attended, attended, groups->cols};
        RUN(model, model->device, project_heads, groups, in, (struct head_rows){input, width, groups->rows},
            wanted.count);
    }
    const struct weight *post_norm = of[W_POST_ATTENTION_NORM];
    float *hidden = a->hidden + wanted.first * d->hidden;
    struct projection output = {.input = input,
                                .input_stride = width,
                                .tokens = wanted.count,
                                .scale = d->residual_scale,
                                .add = !d->streams.count && !post_norm};
    add_target(&output, of[W_O], of[W_O_BIAS], post_norm ? a->mixed : hidden, d->hidden);
    RUN(model, model->device, project, &output);
    if (post_norm)
        RUN(model, model->device, rms_norm,
            &(struct rms_norm_operands){a->mixed, wanted.count, post_norm, d->norm_epsilon, hidden, d->hidden,
                                        !d->streams.count});
}

void attention_block(struct model *model, int layer, int first_wanted) {
    const struct layer *weights = &model->d->layer[layer];
    if (weights->of[W_INDEX_Q]) model->selection = model->device;
    if (needs_selection(model, layer, first_wanted, model->rows)) transfer_selection(model);
    for (int first = 0, end; first < model->rows; first = end) {
        end = (int)min64(first + model->extents.slice, model->rows);
        struct token_range slice = {first, end - first, 0};
        struct token_range wanted = part_of(slice, (int)min64(max64(first, first_wanted), end), end);
        if (layer_is_recurrent(weights)) {
            project_delta_rows(model, layer, slice);
            RUN(model, model->device, gated_delta_net, layer, slice);
        } else {
            attend_slice(model, layer, slice, wanted);
        }
        if (wanted.count) project_output(model, layer, wanted);
    }
}
