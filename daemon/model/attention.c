/* A layer's attention: GQA or MLA, a slice of the step's tokens at a time. */
#include "daemon/model/state.h"

/* With fewer new tokens, expanding a sequence's cache costs more than it saves. */
enum { LEAST_EXPANDED_TOKENS = 64 };

static struct projection_target target(const struct weight_set *weights, enum role role, enum role bias, float *out,
                                       int64_t stride) {
    return (struct projection_target){weights->of[role], bias == ROLE_COUNT ? NULL : weights->of[bias], out, stride};
}

static void project_queries_and_keys(struct model *model, const struct weight_set *w, struct token_range slice) {
    const struct description *d = model->d;
    const struct activations *a = activations_on(model, model->device);
    int64_t width = description_cache_width(d);
    struct projection_target queries = target(w, W_Q, W_Q_BIAS, a->query, (int64_t)d->heads * d->key_dim);
    struct projection first = {.input = a->hidden + slice.first * d->hidden,
                               .input_stride = d->hidden,
                               .tokens = slice.count,
                               .norm = w->of[W_ATTENTION_NORM],
                               .epsilon = d->norm_epsilon,
                               .scale = 1};
    first.target[first.count++] = d->q_rank ? target(w, W_Q_A, ROLE_COUNT, a->query_latent, d->q_rank) : queries;
    if (d->attention == ATTENTION_MLA) {
        first.target[first.count++] = target(w, W_KV_A, ROLE_COUNT, a->key_value, width);
    } else {
        first.target[first.count++] = target(w, W_K, W_K_BIAS, a->key_value, width);
        first.target[first.count++] = target(w, W_V, W_V_BIAS, a->key_value + (int64_t)d->kv_heads * d->key_dim, width);
    }
    RUN(model, model->device, project, &first);
    if (!d->q_rank) return;
    struct projection second = {.input = a->query_latent,
                                .input_stride = d->q_rank,
                                .tokens = slice.count,
                                .norm = w->of[W_Q_A_NORM],
                                .epsilon = d->latent_norm_epsilon,
                                .count = 1,
                                .target = {queries},
                                .scale = 1};
    RUN(model, model->device, project, &second);
}

static struct head_rows heads_from(const struct model *model, float *values, int64_t width, int64_t row) {
    return (struct head_rows){values + row * model->d->heads * width, model->d->heads * width, width};
}

/* Queries go to the latent space, and results come back from it. */
static void attend_absorbed(struct model *model, int layer, struct token_range range) {
    if (!range.count) return;
    const struct description *d = model->d;
    const struct activations *a = activations_on(model, model->device);
    struct head_rows latent = heads_from(model, a->latent, d->kv_rank, range.row);
    RUN(model, model->device, project_heads, d->layer[layer].of[W_K_ABSORB],
        heads_from(model, a->query, d->key_dim, range.row), latent, range.count);
    RUN(model, model->device, attend, layer, range);
    RUN(model, model->device, project_heads, d->layer[layer].of[W_V_EXPAND], latent,
        heads_from(model, a->attended, d->value_dim, range.row), range.count);
}

static struct token_range part_of(struct token_range range, int first, int end) {
    return (struct token_range){first, end - first, range.row + first - range.first};
}

static void attend_latent(struct model *model, int layer, struct token_range range) {
    int end = range.first + range.count, done = range.first;
    bool can_expand = model->backend[model->device]->operations->attend_expanded;
    for (int t = range.first, count; can_expand && t < end; t += count) {
        count = step_run(&model->step, t, end);
        if (count < LEAST_EXPANDED_TOKENS) continue;
        attend_absorbed(model, layer, part_of(range, done, t));
        RUN(model, model->device, attend_expanded, layer, part_of(range, t, t + count));
        done = t + count;
    }
    attend_absorbed(model, layer, part_of(range, done, end));
}

void attention_block(struct model *model, int layer, int first_wanted) {
    const struct description *d = model->d;
    const struct activations *a = activations_on(model, model->device);
    int64_t attended = (int64_t)d->heads * d->value_dim;
    for (int first = 0, end; first < model->rows; first = end) {
        end = (int)min64(first + model->extents.slice, model->rows);
        struct token_range slice = {first, end - first, 0};
        project_queries_and_keys(model, &d->layer[layer], slice);
        RUN(model, model->device, store_keys, layer, slice);
        if (end <= first_wanted) continue;

        struct token_range wanted = part_of(slice, (int)max64(first, first_wanted), end);
        if (d->attention == ATTENTION_MLA)
            attend_latent(model, layer, wanted);
        else
            RUN(model, model->device, attend, layer, wanted);
        struct projection output = {
            .input = a->attended + wanted.row * attended,
            .input_stride = attended,
            .tokens = wanted.count,
            .count = 1,
            .target = {target(&d->layer[layer], W_O, W_O_BIAS, a->hidden + wanted.first * d->hidden, d->hidden)},
            .scale = d->residual_scale,
            .add = true};
        RUN(model, model->device, project, &output);
    }
}
