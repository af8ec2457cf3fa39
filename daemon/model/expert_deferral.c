/* Expert deferral, a policy of dispatch for decode: a token's least weighted CPU experts run during the next layer's
 * attention, when the CPU would be idle, and join the residual stream one layer late. That changes results, so it
 * applies only to a pass whose sequences all allow it (batch_sequence.may_defer). */
#include "daemon/model/moe.h"

static bool layer_defers(const struct model *model, int layer) {
    /* Each layer writes to hyper-connections with its own weights, so a late result could not join them. */
    if (!model->setup.deferred_experts || model->d->streams.count || layer + 1 >= model->d->layers) return false;
    /* A post-norm needs the whole sum. */
    if (model->d->layer[layer].of[W_POST_FFN_NORM] || model->d->layer[layer + 1].of[W_POST_FFN_NORM]) return false;
    return expert_layer_uses(model->setup.experts, layer, DEVICE_HOST) &&
           expert_layer_uses(model->setup.experts, layer + 1, DEVICE_HOST);
}

bool model_defers_experts(const struct model *model) {
    for (int layer = 0; layer < model->d->layers; layer++)
        if (layer_defers(model, layer)) return true;
    return false;
}

bool deferral_applies(const struct pass *pass, int layer) {
    return pass->may_defer && layer_defers(pass->model, layer);
}

void deferral_choose(struct pass *pass, int layer, bool *cpu_pairs) {
    int top_k = pass->d->routing.top_k;
    struct routed_rows routed = routed_on(pass, DEVICE_HOST);
    for (int t = 0, first = 0; t < pass->rows; t++, first += top_k) {
        const float *mix = routed_mix(&routed, t);
        bool *deferred = pass->model->deferred_pairs + first;
        for (int i = 0; i < top_k; i++) deferred[i] = false;
        for (int n = 0; n < pass->model->setup.deferred_experts; n++) {
            int lightest = -1;
            for (int i = 0; i < top_k; i++)
                if (!deferred[i] && pair_runs_from_store(pass, layer, first + i) &&
                    (lightest < 0 || mix[i] <= mix[lightest]))
                    lightest = i;
            if (lightest >= 0) deferred[lightest] = true;
        }
        for (int i = 0; i < top_k; i++) cpu_pairs[first + i] = !deferred[i];
    }
}

void deferral_finish(struct pass *pass, int layer) {
    struct feed_forward job = layer_routed_experts(pass->d, layer, routed_on(pass, DEVICE_HOST), pass->rows);
    job.out = activations_on(pass, DEVICE_HOST)->moe.partial;
    job.pairs = pass->model->deferred_pairs;
    RUN(pass, DEVICE_HOST, feed_forward, &job);
}
