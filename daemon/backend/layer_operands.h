/* Gathers the operands of a layer's router and experts, for those who call a backend. No backend includes this. */
#pragma once

#include "daemon/backend/backend.h"

/* From `hidden` to `routed`. */
static inline struct route_operands layer_route(const struct description *d, int layer, const struct activations *a,
                                                struct routed_rows routed, int tokens) {
    const struct weight *const *of = d->layer[layer].of;
    return (struct route_operands){.input = a->hidden,
                                   .tokens = tokens,
                                   .norm = of[W_EXPERTS_NORM] ? of[W_EXPERTS_NORM] : of[W_FFN_NORM],
                                   .epsilon = d->norm_epsilon,
                                   .routed = routed,
                                   .router = of[W_ROUTER],
                                   .scale = of[W_ROUTER_NORM] ? 1 / sqrtf((float)d->hidden) : 1,
                                   .router_norm = of[W_ROUTER_NORM],
                                   .logit_bias = of[W_LOGIT_BIAS],
                                   .choice_bias = of[W_ROUTER_BIAS],
                                   .table = of[W_ROUTER_TABLE],
                                   .expert_scales = of[W_EXPERT_SCALES],
                                   .shared_gate = of[W_SHARED_GATE],
                                   .shared_gates = a->moe.shared_gates,
                                   .logits = a->moe.gate_logits,
                                   .normed = a->moe.partial, /* free until the experts run */
                                   .layer = layer};
}

/* The routed experts alone, if the layer has any. It lacks its `out`. */
static inline struct feed_forward layer_routed_experts(const struct description *d, int layer,
                                                       struct routed_rows routed, int tokens) {
    return (struct feed_forward){.routed = routed,
                                 .tokens = tokens,
                                 .experts = routed_mlp_weights(d->layer[layer].of),
                                 .layer = layer,
                                 .gating = d->layer[layer].gating,
                                 .scale = d->residual_scale};
}

/* Adds the layer's dense MLP or shared expert, if it has one. */
static inline void layer_add_mlp(const struct layer *layer, const struct activations *a, struct feed_forward *job) {
    job->mlp = dense_mlp_weights(layer->of);
    job->shared_gate = layer->of[W_SHARED_GATE];
    job->shared_gates = a->moe.shared_gates;
}
