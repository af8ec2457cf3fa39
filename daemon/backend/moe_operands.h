/* The operands of the router, the MLP and the experts. They name no role and no kind of model. */
#pragma once

#include "daemon/checkpoint/description.h"
#include "kernels/miss_share.h"

/* What the router hands to the experts, on any device. A token's row is its `width` values after RMSNorm, its top_k
 * experts as int32, and their mixing weights. */
struct routed_rows {
    float *values; /* [tokens][stride] */
    int64_t stride, width;
    const struct routing *routing;
};

static inline float *routed_row(const struct routed_rows *rows, int64_t token) {
    return rows->values + token * rows->stride;
}

static inline int32_t *routed_choices(const struct routed_rows *rows, int64_t token) {
    return (int32_t *)(routed_row(rows, token) + rows->width);
}

static inline float *routed_mix(const struct routed_rows *rows, int64_t token) {
    return routed_row(rows, token) + rows->width + rows->routing->top_k;
}

/* routed = rms_norm(input) * norm, with the top k of scale * (router . routed + logit_bias). Fewer tokens than the step
 * has are its outputs. */
struct route_operands {
    const float *input; /* [tokens][routed.width] */
    int tokens;
    const struct weight *norm; /* without one, `routed` gets the input as it is */
    float epsilon;
    struct routed_rows routed;

    const struct weight *router; /* NULL for the RMSNorm alone */
    float scale;
    /* All optional. */
    const struct weight *router_norm; /* the router then reads the input through this norm, and not `routed` */
    const struct weight *logit_bias;
    const struct weight *choice_bias;   /* added to the scores for the choice alone */
    const struct weight *table;         /* [vocabulary, top_k]: each token's experts, in place of a choice */
    const struct weight *expert_scales; /* multiply the mixing weights */
    const struct weight *shared_gate;   /* as in the feed_forward that follows; the CPU computes it with the logits */

    float *shared_gates;    /* [tokens] */
    float *logits, *normed; /* scratch: [tokens][experts] and [tokens][routed.width] */
    int layer;              /* the row of take_counts that the choices are counted in */
    bool uncounted;         /* on a GPU: they are only a prediction */
};

/* out (+)= scale * (sigmoid(shared_gate . row) * mlp(row) + the chosen experts that the expert table gives this
 * device) */
struct feed_forward {
    struct routed_rows routed; /* without experts they need no choices */
    int tokens;
    struct mlp_weights mlp, experts; /* either may be all NULL */
    int layer;                       /* the experts' row of the expert table */
    struct gating gating;
    const struct weight *shared_gate; /* optional */
    float *shared_gates;              /* as `route` has left them */
    float scale;
    float *out; /* [tokens][routed.width] */
    bool add;
    struct miss_share miss_share; /* optional, on a GPU and for a few tokens */
    /* Optional, on the host. */
    const bool *pairs;                       /* [tokens][top_k]: which of the choices to compute */
    const struct route_operands *next_route; /* the next layer's, to predict which experts to prefetch from disk */
    const float *next_pairs;                 /* or a GPU's prediction: [experts], the tokens that choose each */
};
