/* A layer's feed-forward half, on every device that has a share in it.
 *
 * The layer's own device routes, and sends the routed rows to the others. All then work at once, and the first adds up
 * their answers. Work for GPUs is queued before the host starts on its own. */
#include <stdlib.h>
#include <string.h>

#include "daemon/cluster/exchange.h"
#include "daemon/model/state.h"

/* Costs in the time that the host takes for one token through one expert. They are fixed, so that a restart gives the
 * same results: about 16 AVX-512 cores beside PCIe 4.0. */
enum { READING_COST = 12, STREAMING_COST = 48, MIN_STREAMED_TOKENS = 16, MIN_STREAMING_PASS = 64 };

static float *host_row(const struct model *model, int64_t token) {
    return activations_on(model, DEVICE_HOST)->routed + token * model->extents.routed_stride;
}

static bool in_store(const struct model *model, int layer, int32_t choice) {
    return choice >= 0 && expert_home(model->plan, model->d, layer, choice) == DEVICE_HOST &&
           expert_holder(model->plan, model->d, layer, choice) == HOLDER_STORE;
}

static int by_falling_count(const void *a, const void *b, void *counts) {
    int32_t first = *(const int32_t *)a, second = *(const int32_t *)b;
    int32_t difference = ((const int32_t *)counts)[second] - ((const int32_t *)counts)[first];
    return difference ? difference : first - second;
}

/* Gives the GPU the host's busiest experts, until the bus would take as long as the host takes for the rest. */
static void stream_busiest(struct model *model, int layer, int gpu, float *out) {
    const struct routing *routing = &model->d->routing;
    int32_t *counts = model->token_counts, *order = model->streamed;
    memset(counts, 0, routing->experts * sizeof *counts);
    for (int t = 0; t < model->rows; t++) {
        const int32_t *choices = routed_choices(model->d, host_row(model, t));
        for (int i = 0; i < routing->top_k; i++) counts[choices[i]] += in_store(model, layer, choices[i]);
    }
    int64_t host_cost = 0;
    for (int e = 0; e < routing->experts; e++) {
        order[e] = e;
        host_cost += counts[e] ? max64(counts[e], READING_COST) : 0;
    }
    qsort_r(order, routing->experts, sizeof *order, by_falling_count, counts);
    int taken = 0;
    while (taken < routing->experts && counts[order[taken]] >= MIN_STREAMED_TOKENS &&
           (int64_t)(taken + 1) * STREAMING_COST < host_cost)
        host_cost -= counts[order[taken++]];
    if (!taken) return;
    model->gpu->stream_experts(model->backend[gpu],
                               &(struct streamed_experts){layer, model->rows, taken, order, counts, out});
    for (int i = 0; i < taken; i++) counts[order[i]] = 0;
    for (int t = 0; t < model->rows; t++) {
        int32_t *choices = routed_choices(model->d, host_row(model, t));
        for (int i = 0; i < routing->top_k; i++)
            if (in_store(model, layer, choices[i]) && !counts[choices[i]]) choices[i] = ~choices[i];
    }
}

/* Deferral is for decode, where the host would else be idle during attention. Its results need a next layer to join. */
static bool defers(const struct model *model, int layer) {
    const struct step *step = &model->step;
    if (!model->setup.deferred_experts || layer + 1 >= model->d->layers || step->outputs != step->tokens) return false;
    if (model->d->streams.count) return false; /* each layer writes to them in its own way */
    for (int t = 0; t < step->tokens; t++)
        if (step_run(step, t, step->tokens) > 1) return false;
    return model->expert_homes[layer] & model->expert_homes[layer + 1] & 1U << DEVICE_HOST;
}

/* Complements the choices of each token's least weighted host experts, which passes them over for now. */
static void set_aside_lightest(struct model *model, int layer) {
    for (int t = 0; t < model->rows; t++) {
        int32_t *choices = routed_choices(model->d, host_row(model, t));
        const float *mix = routed_mix(model->d, host_row(model, t));
        for (int n = 0; n < model->setup.deferred_experts; n++) {
            int lightest = -1;
            for (int i = 0; i < model->d->routing.top_k; i++)
                if (in_store(model, layer, choices[i]) && (lightest < 0 || mix[i] <= mix[lightest])) lightest = i;
            if (lightest < 0) break;
            choices[lightest] = ~choices[lightest];
        }
    }
}

/* Into the host's `partial`, while a GPU is in the next layer's attention. */
static void finish_deferred(struct model *model, int layer) {
    for (int t = 0; t < model->rows; t++) {
        int32_t *choices = routed_choices(model->d, host_row(model, t));
        for (int i = 0; i < model->d->routing.top_k; i++) choices[i] = ~choices[i];
    }
    RUN(model, DEVICE_HOST, feed_forward,
        &(struct feed_forward){layer, model->rows, false, activations_on(model, DEVICE_HOST)->partial, false});
}

/* The layer's own device adds to `hidden`, or with streams replaces it. Any other fills its `partial`. */
static float *share_of(const struct model *model, int device) {
    return device == model->device ? activations_on(model, device)->hidden : activations_on(model, device)->partial;
}

/* The host's includes what it has on disk, and what the other hosts have. */
static void compute_share(struct model *model, int layer, int device, bool add) {
    bool own = device == model->device;
    struct feed_forward job = {layer, model->rows, own, share_of(model, device),
                               (own && !model->d->streams.count) || add};
    struct exchange *exchange = device == DEVICE_HOST && device_runs(model, device) ? model->setup.exchange : NULL;
    if (exchange) exchange_begin(exchange, model->backend[device], &job);
    RUN(model, device, feed_forward, &job);
    if (exchange && !exchange_end(exchange, model->backend[device], &job, &model->failed, &model->error))
        atomic_store(&model->failed, true);
}

void feed_forward_block(struct model *model, int layer) {
    int own = model->device, devices = model->plan->devices;
    int64_t floats = model->rows * model->d->hidden;
    bool host_runs = device_runs(model, DEVICE_HOST), late = model->deferring;
    model->deferring = host_runs && defers(model, layer);
    unsigned sharing = model->expert_homes[layer];
    int streaming = sharing & 1U << DEVICE_HOST && model->rows >= MIN_STREAMING_PASS && !model->deferring
                        ? model->plan->layer[layer].prefill
                        : DEVICE_HOST;
    if (streaming != DEVICE_HOST) sharing |= 1U << streaming;
    unsigned others = sharing & ~(1U << own);

    if (late && own == DEVICE_HOST) finish_deferred(model, layer - 1);
    RUN(model, own, route, layer, model->rows);
    struct message request = {0}, answers[MAX_DEVICES];
    if (others)
        request =
            transfer_send(model, own, activations_on(model, own)->routed, model->rows * model->extents.routed_stride);
    if (own != DEVICE_HOST) compute_share(model, layer, own, false);
    for (int gpu = 1; gpu < devices; gpu++) {
        if (!(others >> gpu & 1)) continue;
        transfer_receive(model, gpu, request, activations_on(model, gpu)->routed, false);
        compute_share(model, layer, gpu, false);
        if (gpu != streaming) answers[gpu] = transfer_send(model, gpu, share_of(model, gpu), floats);
    }

    if (others & 1U << DEVICE_HOST) {
        if (late) finish_deferred(model, layer - 1);
        transfer_receive(model, DEVICE_HOST, request, activations_on(model, DEVICE_HOST)->routed, false);
    }
    if (atomic_load(&model->failed)) return; /* the routed rows may be anything */
    if (streaming != DEVICE_HOST) {
        stream_busiest(model, layer, streaming, share_of(model, streaming));
        if (streaming != own) answers[streaming] = transfer_send(model, streaming, share_of(model, streaming), floats);
    }
    if (model->deferring) set_aside_lightest(model, layer);
    if (own == DEVICE_HOST || others & 1U << DEVICE_HOST) compute_share(model, layer, DEVICE_HOST, late);
    if (own == DEVICE_HOST && late)
        cpu_copy(model->backend[own], activations_on(model, own)->partial, share_of(model, own), floats, true);
    if (others & 1U << DEVICE_HOST)
        answers[DEVICE_HOST] = transfer_send(model, DEVICE_HOST, share_of(model, DEVICE_HOST), floats);

    for (int device = MAX_DEVICES - 1; device >= 0; device--)
        if (others >> device & 1) transfer_receive(model, own, answers[device], share_of(model, own), true);
}
