/* What an MoE layer's dispatch shares with its policies. A pair is a token and one of its top-k experts. */
#pragma once

#include "daemon/backend/layer_operands.h"
#include "daemon/model/state.h"

static inline struct routed_rows routed_on(const struct pass *pass, int device) {
    return (struct routed_rows){activations_on(pass, device)->moe.routed, pass->model->extents.routed_stride,
                                pass->d->hidden, &pass->d->routing};
}

/* The expert of pair `token * top_k + place`, once the host has the routed rows. */
static inline int pair_expert(const struct pass *pass, int pair) {
    struct routed_rows routed = routed_on(pass, DEVICE_HOST);
    int top_k = pass->d->routing.top_k;
    return routed_choices(&routed, pair / top_k)[pair % top_k];
}

static inline bool pair_runs_from_store(const struct pass *pass, int layer, int pair) {
    return expert_runs_from_store(expert_lookup(pass->model->setup.experts, layer, pair_expert(pass, pair)));
}

/* expert_streaming.c. The GPU that the layer's experts in RAM may be streamed to in this pass; DEVICE_HOST for none. */
int streaming_gpu(const struct pass *pass, int layer);
/* Chooses the experts to stream. `cpu_pairs` [rows][top_k] becomes false for their pairs, and true for the others. The
 * result lacks only its `operands`. */
struct streamed_experts streaming_choose(struct pass *pass, int layer, bool *cpu_pairs);

/* expert_deferral.c. Whether some of this layer's experts join the residual stream a layer late, in this pass. */
bool deferral_applies(const struct pass *pass, int layer);
/* Chooses them. `cpu_pairs` becomes false for the deferred pairs, and true for the others. */
void deferral_choose(struct pass *pass, int layer, bool *cpu_pairs);
/* Computes the pairs that `layer` deferred into the host's `partial`, while the host still has its routed rows. */
void deferral_finish(struct pass *pass, int layer);

/* post_norms.c, on the layer's own device. The first leaves its result in `mlp_output`, and overwrites `routed`. */
void run_parallel_mlp(struct pass *pass, int layer);
/* Adds the block's result, from `partial` and any `mlp_output`, to the residual stream. */
void apply_post_norms(struct pass *pass, int layer);
