/* MLA: which tokens attend in the latent space, which expand the cache, and which see only a selection. */
#include "daemon/model/state.h"

/* With fewer new tokens, expanding a sequence's cache costs more than it saves. */
enum { MIN_EXPANDED_TOKENS = 64 };

static struct head_rows heads_from(const struct mixer_config *m, float *values, int64_t width, int64_t row) {
    return (struct head_rows){values + row * m->heads * width, m->heads * width, width};
}

static bool is_listed(const struct model *model, int layer, int token) {
    const struct mixer_config *m = layer_mixer(model->d, layer);
    return m->selects && (step_may_be_graph(model) || layer_selects_at(model->d, layer, model->step.position[token]));
}

/* The end of the tokens from `first` on that are listed as that one is, or not. */
static int alike_until(const struct model *model, int layer, int first, int end) {
    int next = first + 1;
    while (next < end && is_listed(model, layer, next) == is_listed(model, layer, first)) next++;
    return next;
}

/* Queries go to the latent space, and results come back from it. */
static void attend_absorbed(struct model *model, int layer, struct token_range range) {
    const struct mixer_config *m = layer_mixer(model->d, layer);
    if (!range.count) return;
    const struct description *d = model->d;
    const struct activations *a = activations_on(model, model->device);
    struct head_rows latent = heads_from(m, a->latent, m->kv_rank, range.row);
    RUN(model, model->device, project_heads, d->layer[layer].of[W_K_ABSORB],
        heads_from(m, a->query, m->key_dim, range.row), latent, range.count);
    for (int first = range.first, end = range.first + range.count, next; first < end; first = next) {
        next = alike_until(model, layer, first, end);
        if (is_listed(model, layer, first))
            RUN(model, model->device, attend_sparse, layer, part_of(range, first, next));
        else
            RUN(model, model->device, attend, layer, part_of(range, first, next));
    }
    RUN(model, model->device, project_heads, d->layer[layer].of[W_V_EXPAND], latent,
        heads_from(m, a->attended, m->value_dim, range.row), range.count);
}

void attend_latent(struct model *model, int layer, struct token_range range) {
    int end = range.first + range.count, done = range.first;
    bool can_expand = model->backend[model->device]->operations->attend_expanded;
    for (int t = range.first, next; can_expand && t < end; t = next) {
        next = alike_until(model, layer, t, t + step_run(&model->step, t, end));
        if (next - t < MIN_EXPANDED_TOKENS || is_listed(model, layer, t)) continue;
        attend_absorbed(model, layer, part_of(range, done, t));
        RUN(model, model->device, attend_expanded, layer, part_of(range, t, next));
        done = next;
    }
    attend_absorbed(model, layer, part_of(range, done, end));
}
