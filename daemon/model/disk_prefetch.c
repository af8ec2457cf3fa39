/* Predicts which experts the next layer will want from disk, by running its router on this layer's input. That happens
 * on the device that has the router, ahead of this layer's own. */
#include "daemon/model/moe.h"
#include "daemon/store/disk.h"

/* A long prompt needs no prediction, and a layer that looks its experts up in a table has no router to ask. */
static bool predicts(const struct pass *pass, int layer) {
    const struct description *d = pass->d;
    const struct disk *disk = pass->model->setup.disk;
    int next = layer + 1;
    if (next >= pass->model->d->layers || !disk_serves(disk, layer) || !disk_serves(disk, next)) return false;
    bool uses_gpu = pass->device != DEVICE_HOST || pass->plan->layer[next].feed_forward != DEVICE_HOST;
    return pass->rows < disk_tokens_for_all(&d->routing) && !(uses_gpu && pass->streams) &&
           !d->layer[layer].of[W_POST_MLP_NORM] && !d->layer[next].of[W_ROUTER_TABLE];
}

static struct route_operands next_route_on(const struct pass *pass, int layer, int device) {
    struct route_operands route = route_on(pass, layer + 1, device);
    route.uncounted = true;
    return route;
}

/* Another device has no use for its `hidden` until the next layer, nor for its routed rows before this one's come. */
struct prediction prefetch_begin(struct pass *pass, int layer) {
    if (!predicts(pass, layer)) return (struct prediction){0};
    int own = pass->device, device = pass->plan->layer[layer + 1].feed_forward;
    const struct activations *a = activations_on(pass, device);
    if (device != own) {
        struct message input = transfer_send_through(pass, own, pass->boxes->router_input,
                                                     activations_on(pass, own)->hidden, pass->rows * pass->d->hidden);
        transfer_receive(pass, device, input, a->hidden, false);
    }
    if (device == DEVICE_HOST) return (struct prediction){.on_host = true};
    struct route_operands route = next_route_on(pass, layer, device);
    RUN(pass, device, route, &route);
    if (device_runs(pass, device))
        pass->model->gpu->streaming->count_pairs(own_backend(pass), &route.routed, pass->rows, a->moe.gate_logits);
    return (struct prediction){.pairs = transfer_send_through(pass, device, pass->boxes->predicted_pairs,
                                                              a->moe.gate_logits, pass->d->routing.experts)};
}

void prefetch_end(struct pass *pass, const struct prediction *prediction, struct route_operands *route,
                  struct feed_forward *job) {
    if (prediction->on_host) {
        *route = next_route_on(pass, job->layer, DEVICE_HOST);
        job->next_route = route;
    } else if (prediction->pairs.mailbox) {
        float *pairs = activations_on(pass, DEVICE_HOST)->moe.gate_logits;
        transfer_receive(pass, DEVICE_HOST, prediction->pairs, pairs, false);
        job->next_pairs = pairs;
    }
}
