/* A feed-forward block with RMSNorms after it. With x the residual stream, and each norm with its own weights:
 *
 *     x += norm(mlp(norm(x)))                                   or, with an MLP beside the experts,
 *     x += norm(norm(mlp(norm(x))) + norm(experts(norm(x))))
 *
 * A norm needs the whole sum of the experts, so it follows the step that combines the devices' results. */
#include "daemon/model/moe.h"

static struct rms_norm_operands norm_of(const struct pass *pass, const struct weight *norm, const float *input,
                                        float *out, bool add) {
    return (struct rms_norm_operands){.input = input,
                                      .rows = pass->rows,
                                      .norm = norm,
                                      .epsilon = pass->d->norm_epsilon,
                                      .out = out,
                                      .out_stride = pass->d->hidden,
                                      .add = add};
}

void run_parallel_mlp(struct pass *pass, int layer) {
    const struct weight *const *of = pass->d->layer[layer].of;
    const struct activations *a = activations_on(pass, pass->device);
    struct rms_norm_operands before = norm_of(pass, of[W_FFN_NORM], a->hidden, a->moe.routed, false);
    struct rms_norm_operands after = norm_of(pass, of[W_POST_MLP_NORM], a->moe.mlp_output, a->moe.mlp_output, false);
    before.out_stride = pass->model->extents.routed_stride;
    struct feed_forward mlp = {.routed = routed_on(pass, pass->device),
                               .tokens = pass->rows,
                               .layer = layer,
                               .gating = pass->d->layer[layer].gating,
                               .scale = pass->d->residual_scale,
                               .out = a->moe.mlp_output};
    layer_add_mlp(&pass->d->layer[layer], a, &mlp);
    RUN(pass, pass->device, rms_norm, &before);
    RUN(pass, pass->device, feed_forward, &mlp);
    RUN(pass, pass->device, rms_norm, &after);
}

void apply_post_norms(struct pass *pass, int layer) {
    const struct weight *const *of = pass->d->layer[layer].of;
    const struct activations *a = activations_on(pass, pass->device);
    const float *result = a->moe.partial;
    if (of[W_POST_EXPERTS_NORM]) {
        struct rms_norm_operands experts =
            norm_of(pass, of[W_POST_EXPERTS_NORM], a->moe.partial, a->moe.mlp_output, true);
        RUN(pass, pass->device, rms_norm, &experts);
        result = a->moe.mlp_output;
    }
    struct rms_norm_operands block =
        norm_of(pass, of[W_POST_FFN_NORM], result, a->hidden, pass->residual == RESIDUAL_ADD);
    RUN(pass, pass->device, rms_norm, &block);
}
