/* A layer's MLP or mixture of experts, in three steps.
 *
 * Dispatch: the layer's own device runs the router, and sends the routed rows to the other devices that take part.
 * Compute:  each device runs the chosen experts that the expert table gives it, and all work at once.
 * Combine:  the layer's own device adds up the others' results. */
#include "daemon/model/moe.h"

#include "daemon/cluster/exchange.h"
#include "daemon/model/batch_overlap.h"
#include "daemon/model/expert_streaming.h"
#include "daemon/model/vram_cache.h"
#include "daemon/placement/roles.h"

static bool is_other(const struct dispatch *dispatch, int device) {
    return dispatch->others >> device & 1;
}

/* The layer's own device adds to `hidden`, or with hyper-connections replaces it. Any other fills its `partial`, and so
 * does the layer's own if a post-norm follows. But another GPU that experts are streamed to keeps each chunk's sums
 * through all rounds, in the `hidden` that is free while the residual stream is elsewhere. */
static float *output_on(const struct pass *pass, const struct dispatch *dispatch, int device) {
    bool in_hidden =
        device == dispatch->own ? !dispatch->post_norm : device != DEVICE_HOST && device == dispatch->streaming;
    return in_hidden ? activations_on(pass, device)->hidden : activations_on(pass, device)->moe.partial;
}

/* The GPU counts each expert's tokens, by which it sizes its GEMMs, and by which more experts may be streamed. */
static void send_pairs(struct pass *pass, struct dispatch *dispatch, int gpu) {
    if (gpu != dispatch->streaming || gpu == DEVICE_HOST) return;
    struct routed_rows routed = routed_on(pass, gpu);
    float *pairs = activations_on(pass, gpu)->moe.gate_logits; /* free after the router */
    if (device_runs(pass, gpu)) pass->model->gpu->streaming->count_pairs(own_backend(pass), &routed, pass->rows, pairs);
    dispatch->pairs = transfer_send_through(pass, gpu, pass->boxes->pairs, pairs, pass->d->routing.experts);
}

static struct dispatch dispatch_tokens(struct pass *pass, int layer, int chunks_left) {
    struct dispatch dispatch = {
        .layer = layer, .own = pass->device, .chunks_left = chunks_left, .late = pass->deferring};
    dispatch.post_norm = pass->d->layer[layer].of[W_POST_FFN_NORM];
    pass->deferring = deferral_applies(pass, layer);
    const struct layer_streaming *streaming = streaming_of(pass, layer);
    unsigned devices = streaming ? streaming->devices : pass->model->setup.experts->devices[layer];
    if (streaming && (streaming->split.early || streaming_settles(streaming)))
        dispatch.streaming = streaming->problem.gpu;
    dispatch.others = devices & ~(1U << dispatch.own);

    if (dispatch.late && dispatch.own == DEVICE_HOST) deferral_finish(pass, layer - 1);
    dispatch.prediction = prefetch_begin(pass, layer);
    struct route_operands route = route_on(pass, layer, dispatch.own);
    RUN(pass, dispatch.own, route, &route);
    send_pairs(pass, &dispatch, dispatch.own);
    if (dispatch.others)
        dispatch.request =
            transfer_send_rows(pass, dispatch.own, activations_on(pass, dispatch.own)->moe.routed,
                               pass->model->extents.routed_stride, streaming && streaming->problem.chunks > 1);
    return dispatch;
}

static void receive_rows(struct pass *pass, const struct dispatch *dispatch, int device) {
    if (is_other(dispatch, device))
        transfer_receive(pass, device, dispatch->request, activations_on(pass, device)->moe.routed, false);
}

static void send_result(struct pass *pass, struct dispatch *dispatch, int device) {
    if (is_other(dispatch, device))
        dispatch->results[device] =
            transfer_send_rows(pass, device, output_on(pass, dispatch, device), pass->d->hidden, false);
}

static struct feed_forward job_on(const struct pass *pass, const struct dispatch *dispatch, int device) {
    bool own = device == dispatch->own;
    const struct layer *layer = &pass->d->layer[dispatch->layer];
    struct feed_forward job = layer_routed_experts(pass->d, dispatch->layer, routed_on(pass, device), pass->rows);
    if (own && !layer->of[W_POST_MLP_NORM]) layer_add_mlp(layer, activations_on(pass, device), &job);
    if (own) job.miss_share = misses_share_of(pass, dispatch->layer);
    job.out = output_on(pass, dispatch, device);
    job.add = own && pass->residual == RESIDUAL_ADD && !dispatch->post_norm;
    return job;
}

/* Only queues the work. The GPU that experts are streamed to has more to come, and sends its result later. */
static void compute_on_gpu(struct pass *pass, struct dispatch *dispatch, int gpu) {
    struct feed_forward job = job_on(pass, dispatch, gpu);
    receive_rows(pass, dispatch, gpu);
    if (gpu != dispatch->own) send_pairs(pass, dispatch, gpu);
    RUN(pass, gpu, feed_forward, &job);
    if (gpu != dispatch->streaming) send_result(pass, dispatch, gpu);
}

/* The early experts' copies are queued before the wait for the router, and the others' after it. */
static void choose_streamed(struct pass *pass, const struct dispatch *dispatch) {
    streaming_queue_copies(pass, dispatch->chunks_left);
    if (dispatch->streaming == DEVICE_HOST || !streaming_settles(streaming_of(pass, dispatch->layer))) return;
    if ((pass->self != dispatch->streaming && pass->self != DEVICE_HOST) || !transfer_await(pass, dispatch->pairs))
        return;
    streaming_settle(pass, dispatch->layer, mailbox_floats(dispatch->pairs.mailbox));
    streaming_queue_copies(pass, 1);
}

/* Which pairs the CPU computes, where a policy of dispatch has taken some from it; otherwise NULL. */
static const bool *choose_cpu_pairs(struct pass *pass, const struct dispatch *dispatch) {
    bool *cpu_pairs = pass->model->cpu_pairs;
    struct miss_share share = misses_share_of(pass, dispatch->layer);
    if (!device_runs(pass, DEVICE_HOST)) return NULL;
    if (dispatch->streaming != DEVICE_HOST)
        streaming_mark_pairs(pass, dispatch->layer, cpu_pairs);
    else if (pass->deferring)
        deferral_choose(pass, dispatch->layer, cpu_pairs);
    else if (share.parts)
        misses_mark_pairs(pass, dispatch->layer, share, cpu_pairs);
    else
        return NULL;
    return cpu_pairs;
}

/* After the host's result is sent, so that it delays nobody. */
static void note_routing(const struct pass *pass, const struct dispatch *dispatch) {
    const struct model *model = pass->model;
    if (!model->gpu || !device_runs(pass, DEVICE_HOST) || !layer_experts(pass->d, dispatch->layer)) return;
    if (model->decodes) misses_count(pass, dispatch->layer);
    if (model->vram_cache && dispatch->streaming == DEVICE_HOST) vram_cache_note_rows(pass, dispatch->layer);
    overlap_note_routing(pass, dispatch->layer);
}

/* The host's part includes the experts on disk and on other hosts. */
static void compute_on_host(struct pass *pass, struct dispatch *dispatch) {
    struct backend *host = pass->model->backend[DEVICE_HOST];
    bool shared_out = device_runs(pass, DEVICE_HOST) && !pass->d->layer[dispatch->layer].drafts;
    struct exchange *exchange = shared_out ? pass->model->setup.exchange : NULL;
    struct feed_forward job = job_on(pass, dispatch, DEVICE_HOST);
    job.add |= dispatch->late; /* `partial` has the deferred experts' results */
    job.pairs = choose_cpu_pairs(pass, dispatch);
    struct route_operands next_route;
    prefetch_end(pass, &dispatch->prediction, &next_route, &job);
    if (exchange) exchange_begin(exchange, host, &job);
    RUN(pass, DEVICE_HOST, feed_forward, &job);
    if (exchange && !exchange_end(exchange, host, &job, &pass->model->failed, &pass->model->error))
        atomic_store(&pass->model->failed, true);
    send_result(pass, dispatch, DEVICE_HOST);
    note_routing(pass, dispatch);
}

struct dispatch moe_begin(struct pass *pass, int layer, int chunks_left) {
    if (pass->d->layer[layer].of[W_POST_MLP_NORM]) run_parallel_mlp(pass, layer);
    struct dispatch dispatch = dispatch_tokens(pass, layer, chunks_left);
    if (pass->self != dispatch.own) streaming_queue_copies(pass, chunks_left);
    if (dispatch.own != DEVICE_HOST) compute_on_gpu(pass, &dispatch, dispatch.own);
    for (int gpu = 1; gpu < pass->plan->devices; gpu++)
        if (is_other(&dispatch, gpu)) compute_on_gpu(pass, &dispatch, gpu);

    if (dispatch.late && dispatch.own != DEVICE_HOST) deferral_finish(pass, layer - 1);
    receive_rows(pass, &dispatch, DEVICE_HOST);
    choose_streamed(pass, &dispatch);
    if (atomic_load(&pass->model->failed)) return dispatch; /* the routed rows may be anything */
    if (dispatch.own == DEVICE_HOST || is_other(&dispatch, DEVICE_HOST)) compute_on_host(pass, &dispatch);
    return dispatch;
}

static bool runs_rounds(const struct pass *pass, const struct dispatch *dispatch) {
    return dispatch->streaming != DEVICE_HOST && device_runs(pass, dispatch->streaming);
}

bool moe_round_follows(struct pass *pass, const struct dispatch *dispatch) {
    return runs_rounds(pass, dispatch) && streaming_round_follows(pass, dispatch->layer);
}

void moe_run_round(struct pass *pass, const struct dispatch *dispatch) {
    if (!runs_rounds(pass, dispatch) || !transfer_await(pass, dispatch->pairs)) return;
    struct feed_forward job = job_on(pass, dispatch, dispatch->streaming);
    job.add = true;
    streaming_run_round(pass, &job, mailbox_floats(dispatch->pairs.mailbox), dispatch->chunks_left);
}

/* In a fixed order, so that the sum does not depend on which device ends first. */
static void combine_results(struct pass *pass, const struct dispatch *dispatch) {
    float *out = output_on(pass, dispatch, dispatch->own);
    if (dispatch->late && dispatch->own == DEVICE_HOST)
        RUN(pass, DEVICE_HOST, copy_floats, activations_on(pass, DEVICE_HOST)->moe.partial, out,
            pass->rows * pass->d->hidden, true);
    for (int device = MAX_DEVICES - 1; device >= 0; device--)
        if (is_other(dispatch, device)) transfer_receive(pass, dispatch->own, dispatch->results[device], out, true);
}

void moe_end(struct pass *pass, struct dispatch *dispatch) {
    if (atomic_load(&pass->model->failed)) return;
    moe_run_round(pass, dispatch);
    if (dispatch->streaming != DEVICE_HOST) send_result(pass, dispatch, dispatch->streaming);
    combine_results(pass, dispatch);
    if (dispatch->post_norm) apply_post_norms(pass, dispatch->layer);
}

void feed_forward_block(struct pass *pass, int layer) {
    struct dispatch dispatch = moe_begin(pass, layer, 1);
    while (moe_round_follows(pass, &dispatch)) moe_run_round(pass, &dispatch);
    moe_end(pass, &dispatch);
}
