/* A layer's first half, a slice of the step's tokens at a time: its token mixer, and the output projection. */
#include "daemon/model/mixer.h"

static float *(*const forward_of[MIXER_KINDS])(const struct mixer_pass *) = {
    [MIXER_GQA] = gqa_forward,
    [MIXER_MLA] = mla_forward,
    [MIXER_COMPRESSED] = compressed_attention_forward,
    [MIXER_GATED_DELTA_NET] = gated_delta_net_forward,
};

void add_target(struct projection *p, const struct weight *weight, const struct weight *bias, float *out,
                int64_t stride) {
    if (weight) p->target[p->count++] = (struct projection_target){weight, bias, out, stride};
}

static float *hidden_row(const struct pass *pass, int token) {
    return activations_on(pass, pass->device)->hidden + token * pass->d->hidden;
}

struct projection from_hidden(const struct mixer_pass *p) {
    const struct activations *a = activations_on(p->pass, p->pass->device);
    int64_t width = mixer_input_width(p->pass->d, p->config);
    bool joined = p->config->joins_features; /* those rows have had their norms */
    return (struct projection){.input = (joined ? a->joined : a->hidden) + p->slice.first * width,
                               .input_stride = width,
                               .tokens = p->slice.count,
                               .norm = joined || p->keys_only ? NULL : p->of[W_ATTENTION_NORM],
                               .epsilon = p->epsilon,
                               .scale = 1};
}

struct projection from_query_latent(const struct mixer_pass *p) {
    return (struct projection){.input = p->buffers->query_latent,
                               .input_stride = p->config->q_rank,
                               .tokens = p->slice.count,
                               .norm = p->of[W_Q_A_NORM],
                               .epsilon = p->epsilon,
                               .scale = 1};
}

/* hidden += W_O . input, with any norm between. With hyper-connections, `hidden` gets the block's output alone. */
static void project_output(const struct mixer_pass *p, const float *input) {
    const struct description *d = p->pass->d;
    const struct weight *post_norm = p->of[W_POST_ATTENTION_NORM];
    float *hidden = hidden_row(p->pass, p->wanted.first);
    int64_t width = p->of[W_O]->cols;
    bool add = p->pass->residual == RESIDUAL_ADD;
    struct projection output = {.input = input + p->wanted.row * width,
                                .input_stride = width,
                                .tokens = p->wanted.count,
                                .scale = d->residual_scale,
                                .add = add && !post_norm};
    add_target(&output, p->of[W_O], p->of[W_O_BIAS], post_norm ? p->buffers->output : hidden, d->hidden);
    MIXER_RUN(p, project, &output);
    if (!post_norm) return;
    MIXER_RUN(p, rms_norm,
              &(struct rms_norm_operands){.input = p->buffers->output,
                                          .rows = p->wanted.count,
                                          .norm = post_norm,
                                          .epsilon = p->epsilon,
                                          .out = hidden,
                                          .out_stride = d->hidden,
                                          .add = add});
}

/* Notes what this layer leaves for later ones, and brings what it needs from earlier ones to its device. */
static void gather_handoffs(const struct mixer_pass *p, int first_wanted) {
    struct pass *pass = p->pass;
    const struct mixer_config *m = p->config;
    if (p->of[W_INDEX_Q]) pass->holder[HANDOFF_SELECTION] = pass->device;
    if (m->index.candidates.use == CANDIDATES_WRITTEN) pass->holder[HANDOFF_CANDIDATES] = pass->device;
    if (p->of[W_POOL_VALUES]) pass->holder[HANDOFF_ENTRIES] = pass->device;
    if (m->shares_entries && p->stores_entries) transfer_handoff(pass, HANDOFF_ENTRIES);
    if (!any_token_is_sparse(pass, m, first_wanted, pass->rows)) return;
    transfer_handoff(pass, HANDOFF_SELECTION);
    if (m->index.candidates.use == CANDIDATES_READ) transfer_handoff(pass, HANDOFF_CANDIDATES);
}

static void run_mixer(struct pass *pass, int layer, int first_wanted, bool keys_only) {
    struct backend *backend = pass->model->backend[pass->device];
    int owner = entries_layer(pass->d, pass->plan->layer, layer);
    struct layer_cache cache = *backend->operations->layer_cache(backend, layer);
    cache.entries = backend->operations->layer_cache(backend, owner)->entries;
    cache.index = backend->operations->layer_cache(backend, owner)->index;
    struct mixer_pass p = {.pass = pass,
                           .config = layer_mixer(pass->d, layer),
                           .of = pass->d->layer[layer].of,
                           .buffers = &activations_on(pass, pass->device)->mixer,
                           .cache = &cache,
                           .stores_entries = owner == layer,
                           .keys_only = keys_only,
                           .epsilon = pass->d->norm_epsilon};
    gather_handoffs(&p, first_wanted);
    bool framed = device_runs(pass, pass->device) && pass->plan->device[pass->device].frame_bytes;
    if (framed) pass->model->gpu->kv->begin_layer(backend, pass->step, layer, pass->rows - first_wanted);
    for (int first = 0, end; first < pass->rows; first = end) {
        end = (int)min64(first + pass->model->extents.slice, pass->rows);
        p.slice = (struct token_range){first, end - first, 0};
        p.wanted = part_of(p.slice, (int)min64(max64(first, first_wanted), end), end);
        const float *mixed = forward_of[p.config->kind](&p);
        if (p.wanted.count) project_output(&p, mixed);
    }
    if (framed) pass->model->gpu->kv->end_layer(backend);
}

void mixer_block(struct pass *pass, int layer, int first_wanted) {
    run_mixer(pass, layer, first_wanted, false);
}

void mixer_store_context(struct pass *pass, int layer) {
    run_mixer(pass, layer, pass->rows, true);
}
