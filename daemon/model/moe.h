/* What an MoE layer's dispatch shares with its policies. A pair is a token and one of its top-k experts. */
#pragma once

#include "daemon/backend/layer_operands.h"
#include "daemon/model/state.h"

static inline struct routed_rows routed_on(const struct pass *pass, int device) {
    return (struct routed_rows){activations_on(pass, device)->moe.routed, pass->model->extents.routed_stride,
                                pass->d->hidden, &pass->d->routing};
}

static inline struct route_operands route_on(const struct pass *pass, int layer, int device) {
    return layer_route(pass->d, layer, activations_on(pass, device), routed_on(pass, device), pass->rows);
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

/* Of the next layer's experts. With neither of these, there is none. */
struct prediction {
    bool on_host;         /* the host has that layer's router, and this one's input */
    struct message pairs; /* from a GPU: each expert's tokens */
};

/* One layer's experts for one pass, between moe_begin and moe_end. */
struct dispatch {
    int layer;
    int own;         /* the device with the residual stream, the router and any shared expert */
    unsigned others; /* a bit for each other device that takes part */
    int streaming;   /* the GPU that experts in RAM are streamed to; DEVICE_HOST for none */
    int chunks_left; /* of a long pass, this one included; 1 in any other pass */
    bool late;       /* the layer before has deferred some experts, whose results join this layer's */
    bool post_norm;  /* the result goes through an RMSNorm before it joins the residual stream */
    struct message request, pairs, results[MAX_DEVICES];
    struct prediction prediction;
};

/* moe.c. The steps of feed_forward_block. The first routes the rows, and computes all experts but the streamed ones. */
struct dispatch moe_begin(struct pass *pass, int layer, int chunks_left);
/* Streamed experts come in rounds. These two are for all but the last, and concern only their GPU's thread. */
bool moe_round_follows(struct pass *pass, const struct dispatch *dispatch);
void moe_run_round(struct pass *pass, const struct dispatch *dispatch);
/* Runs the last round, and adds up the results. */
void moe_end(struct pass *pass, struct dispatch *dispatch);

/* expert_deferral.c. Whether some of this layer's experts join the residual stream a layer late, in this pass. */
bool deferral_applies(const struct pass *pass, int layer);
/* Chooses them. `cpu_pairs` becomes false for the deferred pairs, and true for the others. */
void deferral_choose(struct pass *pass, int layer, bool *cpu_pairs);
/* Computes the pairs that `layer` deferred into the host's `partial`, while the host still has its routed rows. */
void deferral_finish(struct pass *pass, int layer);

/* expert_misses.c. These three are for the engine's thread, with GPUs: at first, after the load, and before a pass. */
bool misses_take_memory(struct model *model, struct error *error);
void misses_plan(struct model *model);
void misses_open_store(struct model *model);
/* The share of the layer's misses that its GPU takes in this pass. */
struct miss_share misses_share_of(const struct pass *pass, int layer);
/* On the host. `cpu_pairs` becomes false for the pairs of that share, and true for the others. */
void misses_mark_pairs(struct pass *pass, int layer, struct miss_share share, bool *cpu_pairs);
/* Likewise: adds the layer's hits and misses to the statistics. */
void misses_count(const struct pass *pass, int layer);

/* disk_prefetch.c. The first comes before the layer's router. The second adds the prediction to the host's job, which
 * may then point to `route`. */
struct prediction prefetch_begin(struct pass *pass, int layer);
void prefetch_end(struct pass *pass, const struct prediction *prediction, struct route_operands *route,
                  struct feed_forward *job);

/* post_norms.c, on the layer's own device. The first leaves its result in `mlp_output`, and overwrites `routed`. */
void run_parallel_mlp(struct pass *pass, int layer);
/* Adds the block's result, from `partial` and any `mlp_output`, to the residual stream. */
void apply_post_norms(struct pass *pass, int layer);
