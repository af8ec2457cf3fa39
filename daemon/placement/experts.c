/* Fills what is left of the GPUs with the most used routed experts, and keeps room for streaming the others. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/placement/candidate.h"

enum { MAX_STAGING = 1 << 30 };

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

static uint8_t *home_of(const struct candidate *candidate, const struct ranked_expert *expert) {
    return &candidate->homes[expert_slot(candidate->problem->description, expert->layer, expert->expert)];
}

static bool try_gpu(struct candidate *candidate, const struct ranked_expert *expert, int device) {
    int64_t bytes = candidate->bytes[expert->layer].expert;
    if (device == DEVICE_HOST || bytes > candidate->room[device]) return false;
    candidate->room[device] -= bytes;
    *home_of(candidate, expert) = (uint8_t)device;
    return true;
}

static int roomiest_gpu(const struct candidate *candidate, const bool closed[MAX_DEVICES]) {
    int best = DEVICE_HOST;
    for (int device = 1; device <= candidate->problem->gpus; device++)
        if (!closed[device] && (best == DEVICE_HOST || candidate->room[device] > candidate->room[best])) best = device;
    return best;
}

/* An expert away from its layer's GPU costs two more transfers between devices in that layer. That pays for a GPU with
 * room to spare, but not for the gap at the end of a full one, nor for a layer that runs on the host. */
static void fill_gpus(struct candidate *candidate, enum packing_goal packing) {
    memcpy(candidate->homes, candidate->problem->pins->expert, expert_slots(candidate->problem->description));
    const struct ranked_expert *end = candidate->ranking + candidate->expert_count;
    bool closed[MAX_DEVICES] = {false};
    for (const struct ranked_expert *expert = candidate->ranking; expert < end; expert++) {
        int own = candidate->plan.layer[expert->layer].feed_forward;
        if (*home_of(candidate, expert) == DEVICE_ANY && !try_gpu(candidate, expert, own))
            closed[own] = packing == PACK_FOR_SPEED;
    }
    candidate->experts_on_host = 0;
    for (const struct ranked_expert *expert = candidate->ranking; expert < end; expert++) {
        uint8_t *home = home_of(candidate, expert);
        bool may_move = packing == PACK_TIGHT || candidate->plan.layer[expert->layer].feed_forward != DEVICE_HOST;
        if (*home == DEVICE_ANY && !(may_move && try_gpu(candidate, expert, roomiest_gpu(candidate, closed))))
            *home = DEVICE_HOST;
        candidate->experts_on_host += *home == DEVICE_HOST;
    }
}

/* The GPU that a layer's host experts would be streamed to; DEVICE_HOST if it has none, or there is none. */
static int wanted_prefill(const struct candidate *candidate, int layer) {
    const struct description *description = candidate->problem->description;
    if (!memchr(candidate->homes + expert_slot(description, layer, 0), DEVICE_HOST, layer_experts(description, layer)))
        return DEVICE_HOST;
    int pin = candidate->problem->pins->layer[layer].prefill;
    return pin == DEVICE_ANY ? candidate->plan.layer[layer].feed_forward : pin;
}

/* The staging buffer for streamed experts: a quarter of the room, at least two experts and at most one layer's. None if
 * even two would take over half of the room, unless the rules ask. It is sized for the model's largest expert, so that
 * any layer may use it. */
static int64_t staging_bytes(const struct candidate *candidate, int device, int64_t room) {
    const struct description *description = candidate->problem->description;
    int64_t largest = 0;
    bool wanted = false, asked = false;
    for (int layer = 0; layer < description_all_layers(description); layer++) {
        largest = MAX(largest, candidate->bytes[layer].staged_expert);
        if (wanted_prefill(candidate, layer) != device) continue;
        wanted = true;
        asked |= candidate->problem->pins->layer[layer].prefill == device;
    }
    if (!wanted || !largest || 2 * largest > (asked ? room : room / 2)) return 0;
    int64_t experts = MIN(MIN(room / 4, MAX_STAGING) / largest, description->routing.experts);
    return MAX(experts, 2) * largest;
}

void candidate_place_experts(struct candidate *candidate, enum packing_goal packing) {
    struct plan *plan = &candidate->plan;
    int gpus = candidate->problem->gpus;
    int64_t room[MAX_DEVICES];
    memcpy(room, candidate->room, sizeof room);

    /* Only a first placement, without staging, shows whether any expert stays on the host. */
    fill_gpus(candidate, packing);
    if (gpus && packing == PACK_FOR_SPEED && candidate->experts_on_host) {
        for (int device = 1; device <= gpus; device++)
            plan->device[device].staging = staging_bytes(candidate, device, room[device] - candidate->page_tables);
        int64_t tables = plan_streams(plan) ? candidate->page_tables : 0;
        for (int device = 1; device <= gpus; device++)
            candidate->room[device] = room[device] - tables - plan->device[device].staging;
        fill_gpus(candidate, packing);
    }

    bool streamed_to[MAX_DEVICES] = {false};
    for (int layer = 0; layer < description_all_layers(candidate->problem->description); layer++) {
        int device = wanted_prefill(candidate, layer);
        plan->layer[layer].prefill = plan->device[device].staging ? device : DEVICE_HOST;
        streamed_to[device] = true;
    }
    for (int device = 1; device <= gpus; device++)
        if (!streamed_to[device]) plan->device[device].staging = 0;
}
