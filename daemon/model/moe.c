/* A layer's MLP or mixture of experts, in three steps.
 *
 * Dispatch: the layer's own device runs the router, and sends the routed rows to the other devices that take part.
 * Compute:  each device runs the chosen experts that the expert table gives it, and all work at once.
 * Combine:  the layer's own device adds up the others' results. */
#include "daemon/model/moe.h"

#include "daemon/cluster/exchange.h"

struct dispatch {
    int layer;
    int own;         /* the device with the residual stream, the router and any shared expert */
    unsigned others; /* a bit for each other device that takes part */
    int streaming;   /* the GPU that experts in RAM are streamed to; DEVICE_HOST for none */
    bool late;       /* the layer before has deferred some experts, whose results join this layer's */
    bool post_norm;  /* the result goes through an RMSNorm before it joins the residual stream */
    struct message request, results[MAX_DEVICES];
};

static bool is_other(const struct dispatch *dispatch, int device) {
    return dispatch->others >> device & 1;
}

/* The layer's own device adds to `hidden`, or with hyper-connections replaces it. Any other fills its `partial`, and so
 * does the layer's own if a post-norm follows. */
static float *output_on(const struct pass *pass, const struct dispatch *dispatch, int device) {
    return device == dispatch->own && !dispatch->post_norm ? activations_on(pass, device)->hidden
                                                           : activations_on(pass, device)->moe.partial;
}

static struct route_operands route_on(const struct pass *pass, int layer, int device) {
    return layer_route(pass->d, layer, activations_on(pass, device), routed_on(pass, device), pass->rows);
}

static struct dispatch dispatch_tokens(struct pass *pass, int layer) {
    struct dispatch dispatch = {.layer = layer, .own = pass->device, .late = pass->deferring};
    dispatch.post_norm = pass->d->layer[layer].of[W_POST_FFN_NORM];
    pass->deferring = deferral_applies(pass, layer);
    dispatch.streaming = pass->deferring ? DEVICE_HOST : streaming_gpu(pass, layer);
    unsigned devices = pass->model->setup.experts->devices[layer];
    if (dispatch.streaming != DEVICE_HOST) devices |= 1U << dispatch.streaming;
    dispatch.others = devices & ~(1U << dispatch.own);

    if (dispatch.late && dispatch.own == DEVICE_HOST) deferral_finish(pass, layer - 1);
    struct route_operands route = route_on(pass, layer, dispatch.own);
    RUN(pass, dispatch.own, route, &route);
    if (dispatch.others)
        dispatch.request = transfer_send_rows(pass, dispatch.own, activations_on(pass, dispatch.own)->moe.routed,
                                              pass->model->extents.routed_stride);
    return dispatch;
}

static void receive_rows(struct pass *pass, const struct dispatch *dispatch, int device) {
    if (is_other(dispatch, device))
        transfer_receive(pass, device, dispatch->request, activations_on(pass, device)->moe.routed, false);
}

static void send_result(struct pass *pass, struct dispatch *dispatch, int device) {
    if (is_other(dispatch, device))
        dispatch->results[device] =
            transfer_send_rows(pass, device, output_on(pass, dispatch, device), pass->d->hidden);
}

static struct feed_forward job_on(const struct pass *pass, const struct dispatch *dispatch, int device) {
    bool own = device == dispatch->own;
    const struct layer *layer = &pass->d->layer[dispatch->layer];
    struct feed_forward job = layer_routed_experts(pass->d, dispatch->layer, routed_on(pass, device), pass->rows);
    if (own && !layer->of[W_POST_MLP_NORM]) layer_add_mlp(layer, activations_on(pass, device), &job);
    job.out = output_on(pass, dispatch, device);
    job.add = own && pass->residual == RESIDUAL_ADD && !dispatch->post_norm;
    return job;
}

/* Only queues the work. The GPU that experts are streamed to has more to come, and sends its result later. */
static void compute_on_gpu(struct pass *pass, struct dispatch *dispatch, int gpu) {
    struct feed_forward job = job_on(pass, dispatch, gpu);
    receive_rows(pass, dispatch, gpu);
    RUN(pass, gpu, feed_forward, &job);
    if (gpu != dispatch->streaming) send_result(pass, dispatch, gpu);
}

/* The host chooses the experts, and the GPU's thread queues their copies while the host computes the rest. */
static void compute_streamed(struct pass *pass, struct dispatch *dispatch) {
    struct model *model = pass->model;
    int gpu = dispatch->streaming;
    if (device_runs(pass, DEVICE_HOST)) model->streaming = streaming_choose(pass, dispatch->layer, model->cpu_pairs);
    struct message chosen = transfer_signal(pass, DEVICE_HOST);
    if (device_runs(pass, gpu) && transfer_await(pass, chosen) && model->streaming.count) {
        struct streamed_experts job = model->streaming;
        job.operands = job_on(pass, dispatch, gpu);
        model->gpu->stream_experts(own_backend(pass), &job);
    }
    send_result(pass, dispatch, gpu);
}

/* Whether the next layer's router can predict its experts from this layer's input. Both must be on the host. */
static bool predicts_next_layer(const struct pass *pass, const struct dispatch *dispatch) {
    const struct description *d = pass->d;
    int next = dispatch->layer + 1;
    return dispatch->own == DEVICE_HOST && !d->layer[dispatch->layer].of[W_POST_MLP_NORM] && next < d->layers &&
           pass->plan->layer[next].feed_forward == DEVICE_HOST && !d->layer[next].of[W_ROUTER_TABLE];
}

/* The host's part includes the experts on disk and on other hosts. */
static void compute_on_host(struct pass *pass, struct dispatch *dispatch) {
    struct backend *host = pass->model->backend[DEVICE_HOST];
    struct exchange *exchange = device_runs(pass, DEVICE_HOST) ? pass->model->setup.exchange : NULL;
    struct feed_forward job = job_on(pass, dispatch, DEVICE_HOST);
    job.add |= dispatch->late; /* `partial` has the deferred experts' results */
    if (pass->deferring && device_runs(pass, DEVICE_HOST))
        deferral_choose(pass, dispatch->layer, pass->model->cpu_pairs);
    if (pass->deferring || dispatch->streaming != DEVICE_HOST) job.pairs = pass->model->cpu_pairs;
    struct route_operands next_route;
    if (predicts_next_layer(pass, dispatch)) {
        next_route = route_on(pass, dispatch->layer + 1, DEVICE_HOST);
        job.next_route = &next_route;
    }
    if (exchange) exchange_begin(exchange, host, &job);
    RUN(pass, DEVICE_HOST, feed_forward, &job);
    if (exchange && !exchange_end(exchange, host, &job, &pass->model->failed, &pass->model->error))
        atomic_store(&pass->model->failed, true);
    send_result(pass, dispatch, DEVICE_HOST);
}

/* False if the pass has failed. */
static bool compute_experts(struct pass *pass, struct dispatch *dispatch) {
    if (dispatch->own != DEVICE_HOST) compute_on_gpu(pass, dispatch, dispatch->own);
    for (int gpu = 1; gpu < pass->plan->devices; gpu++)
        if (is_other(dispatch, gpu)) compute_on_gpu(pass, dispatch, gpu);

    if (dispatch->late && dispatch->own != DEVICE_HOST) deferral_finish(pass, dispatch->layer - 1);
    receive_rows(pass, dispatch, DEVICE_HOST);
    if (atomic_load(&pass->model->failed)) return false; /* the routed rows may be anything */
    if (dispatch->streaming != DEVICE_HOST) compute_streamed(pass, dispatch);
    if (dispatch->own == DEVICE_HOST || is_other(dispatch, DEVICE_HOST)) compute_on_host(pass, dispatch);
    return true;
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

void feed_forward_block(struct pass *pass, int layer) {
    if (pass->d->layer[layer].of[W_POST_MLP_NORM]) run_parallel_mlp(pass, layer);
    struct dispatch dispatch = dispatch_tokens(pass, layer);
    if (!compute_experts(pass, &dispatch)) return;
    combine_results(pass, &dispatch);
    if (dispatch.post_norm) apply_post_norms(pass, layer);
}
