/* Fills what is left of the GPUs with the most used routed experts, and says where the others are streamed to. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/placement/candidate.h"

/* Ties are broken round robin over the layers, so that each gets as many. */
static int compare_experts(const void *left, const void *right) {
    const struct ranked_expert *a = left, *b = right;
    if (a->share != b->share) return a->share > b->share ? -1 : 1;
    return a->expert != b->expert ? a->expert - b->expert : a->layer - b->layer;
}

/* By share rather than count: the last layer runs only for rows whose logits are wanted, and so counts fewer. */
void candidate_rank_experts(struct candidate *candidate) {
    const struct description *description = candidate->problem->description;
    const uint64_t *counts = candidate->problem->expert_counts;
    for (int layer = 0; layer < description_all_layers(description); layer++) {
        int experts = layer_experts(description, layer);
        int64_t first = expert_slot(description, layer, 0);
        double total = 0;
        for (int expert = 0; counts && expert < experts; expert++) total += (double)counts[first + expert];
        for (int expert = 0; expert < experts; expert++) {
            double share = counts && total > 0 ? (double)counts[first + expert] / total : 1.0 / experts;
            candidate->ranking[candidate->expert_count++] = (struct ranked_expert){layer, expert, share};
        }
    }
    qsort(candidate->ranking, candidate->expert_count, sizeof *candidate->ranking, compare_experts);
}

static int64_t slot_of(const struct candidate *candidate, const struct ranked_expert *expert) {
    return expert_slot(candidate->problem->description, expert->layer, expert->expert);
}

static bool try_gpu(struct candidate *candidate, const struct ranked_expert *expert, int device, uint8_t *place) {
    int64_t bytes = candidate->bytes[expert->layer].expert;
    if (device == DEVICE_HOST || bytes > candidate->room[device]) return false;
    candidate->room[device] -= bytes;
    *place = (uint8_t)device;
    return true;
}

static int roomiest_gpu(const struct candidate *candidate, const bool closed[MAX_DEVICES]) {
    int best = DEVICE_HOST;
    for (int device = 1; device <= candidate->problem->gpus; device++)
        if (!closed[device] && (best == DEVICE_HOST || candidate->room[device] > candidate->room[best])) best = device;
    return best;
}

/* Decides the `places` [layers][experts] that are DEVICE_ANY.
 *
 * An expert away from its layer's GPU costs two more transfers between devices in that layer. That pays for a GPU with
 * room to spare, but not for the gap at the end of a full one, nor for a layer that runs on the host. */
static void fill_gpus(struct candidate *candidate, enum packing_goal packing, uint8_t *places) {
    const struct ranked_expert *end = candidate->ranking + candidate->expert_count;
    bool closed[MAX_DEVICES] = {false};
    for (const struct ranked_expert *expert = candidate->ranking; expert < end; expert++) {
        uint8_t *place = &places[slot_of(candidate, expert)];
        int own = candidate->plan.layer[expert->layer].feed_forward;
        if (*place == DEVICE_ANY && !try_gpu(candidate, expert, own, place)) closed[own] = packing == PACK_FOR_SPEED;
    }
    for (const struct ranked_expert *expert = candidate->ranking; expert < end; expert++) {
        uint8_t *place = &places[slot_of(candidate, expert)];
        bool may_move = packing == PACK_TIGHT || candidate->plan.layer[expert->layer].feed_forward != DEVICE_HOST;
        if (*place == DEVICE_ANY && !(may_move && try_gpu(candidate, expert, roomiest_gpu(candidate, closed), place)))
            *place = DEVICE_HOST;
    }
}

/* `excess` [devices] is what each GPU's own experts take beyond its room. */
static void hand_over(struct candidate *candidate, int layer, int to, int64_t *excess) {
    int from = candidate->plan.layer[layer].feed_forward;
    int64_t bytes = candidate->bytes[layer].expert;
    struct ranked_expert e = {.layer = layer};
    for (; e.expert < layer_experts(candidate->problem->description, layer) && excess[from] > 0 &&
           excess[to] + bytes <= 0;
         e.expert++) {
        uint8_t *home = &candidate->homes[slot_of(candidate, &e)];
        if (*home == DEVICE_ANY && try_gpu(candidate, &e, to, home)) excess[from] -= bytes, excess[to] += bytes;
    }
}

/* Where the GPUs only just hold all experts, a full one gives its neighbour those of the layer next to it. From any
 * other layer, they would make each GPU wait for the other, and a prompt's chunks could not follow each other through
 * them. */
static void spill_at_boundaries(struct candidate *candidate) {
    const struct description *d = candidate->problem->description;
    const struct layer_plan *layers = candidate->plan.layer;
    int64_t excess[MAX_DEVICES] = {0}, total = 0;
    for (const struct ranked_expert *e = candidate->ranking; e < candidate->ranking + candidate->expert_count; e++)
        if (candidate->homes[slot_of(candidate, e)] == DEVICE_ANY)
            excess[layers[e->layer].feed_forward] += candidate->bytes[e->layer].expert;
    for (int gpu = 1; gpu <= candidate->problem->gpus; gpu++) total += excess[gpu] -= candidate->room[gpu];
    for (int layer = 1; total <= 0 && !excess[DEVICE_HOST] && layer < d->layers; layer++) {
        hand_over(candidate, layer - 1, layers[layer].feed_forward, excess);
        hand_over(candidate, layer, layers[layer - 1].feed_forward, excess);
    }
}

void candidate_fix_experts(struct candidate *candidate, enum packing_goal packing) {
    memcpy(candidate->homes, candidate->problem->pins->expert, expert_slots(candidate->problem->description));
    if (candidate->problem->gpus > 1) spill_at_boundaries(candidate);
    fill_gpus(candidate, packing, candidate->homes);
    candidate->experts_on_host = 0;
    for (const struct ranked_expert *e = candidate->ranking; e < candidate->ranking + candidate->expert_count; e++)
        candidate->experts_on_host += candidate->homes[slot_of(candidate, e)] == DEVICE_HOST;
}

void candidate_cache_experts(struct candidate *candidate) {
    const struct problem *problem = candidate->problem;
    for (int64_t slot = 0; slot < expert_slots(problem->description); slot++)
        candidate->cached[slot] = candidate->homes[slot] == DEVICE_HOST ? problem->pins->expert[slot] : DEVICE_HOST;
    int64_t room[MAX_DEVICES];
    memcpy(room, candidate->room, sizeof room);
    fill_gpus(candidate, PACK_FOR_SPEED, candidate->cached);
    for (int gpu = 1; gpu <= problem->gpus; gpu++)
        candidate->plan.device[gpu].expert_cache = room[gpu] - candidate->room[gpu];
}

void candidate_assign_slots(struct candidate *candidate) {
    struct plan *plan = &candidate->plan;
    for (int gpu = 1; gpu <= candidate->problem->gpus; gpu++) plan->device[gpu].expert_cache = 0;
    for (const struct ranked_expert *e = candidate->ranking; e < candidate->ranking + candidate->expert_count; e++) {
        int64_t slot = slot_of(candidate, e);
        int gpu = plan->holders[slot] == HOLDER_STORE ? candidate->cached[slot] : DEVICE_HOST;
        struct device_plan *device = &plan->device[gpu];
        if (gpu != DEVICE_HOST) device->expert_cache += candidate->bytes[e->layer].expert;
        bool is_free = plan->holders[slot] == HOLDER_STORE && candidate->homes[slot] == DEVICE_HOST &&
                       candidate->problem->pins->expert[slot] == DEVICE_ANY;
        plan->cached[slot] = (struct cached_expert){gpu, is_free, device->pool - device->expert_cache};
        candidate->experts_on_host -= gpu != DEVICE_HOST;
    }
}

/* Of the GPUs that run a layer, the first with the fastest link; DEVICE_HOST if there is none. */
static int best_linked_gpu(const struct candidate *candidate) {
    const struct plan *plan = &candidate->plan;
    int best = DEVICE_HOST;
    for (int layer = 0; layer < candidate->problem->description->layers; layer++) {
        int gpu = plan->layer[layer].feed_forward;
        if (gpu != DEVICE_HOST && (best == DEVICE_HOST || plan->rates.gpu[gpu].link > plan->rates.gpu[best].link))
            best = gpu;
    }
    return best;
}

/* The GPU that a layer's host experts would be streamed to; DEVICE_HOST if it has none, or there is none. */
static int wanted_prefill(const struct candidate *candidate, int layer) {
    const struct description *description = candidate->problem->description;
    if (!memchr(candidate->homes + expert_slot(description, layer, 0), DEVICE_HOST, layer_experts(description, layer)))
        return DEVICE_HOST;
    const struct layer_plan *pin = &candidate->problem->pins->layer[layer];
    if (pin->prefill != DEVICE_ANY) return pin->prefill;
    int own = candidate->plan.layer[layer].feed_forward;
    bool found_no_room = own == DEVICE_HOST && pin->feed_forward == DEVICE_ANY && layer < description->layers;
    return found_no_room ? best_linked_gpu(candidate) : own;
}

bool candidate_wants_streaming(const struct candidate *candidate, int gpu) {
    for (int layer = 0; layer < description_all_layers(candidate->problem->description); layer++)
        if (wanted_prefill(candidate, layer) == gpu) return true;
    return false;
}

void candidate_choose_streaming(struct candidate *candidate) {
    struct plan *plan = &candidate->plan;
    bool streams = false;
    for (int layer = 0; layer < description_all_layers(candidate->problem->description); layer++) {
        int device = wanted_prefill(candidate, layer);
        plan->layer[layer].prefill = plan->device[device].staging ? device : DEVICE_HOST;
        streams |= plan->layer[layer].prefill != DEVICE_HOST;
    }
    for (int gpu = 1; !streams && gpu <= candidate->problem->gpus; gpu++) plan->device[gpu].staging = 0;
}
