/* Splits what every token reads (attention, dense MLPs, shared experts, the head) over the GPUs, by layers. */
#include <string.h>

#include "daemon/placement/dealing.h"

static int head_pin(const struct problem *problem) {
    const struct pins *pins = problem->pins;
    return pins->head == DEVICE_ANY && head_is_tied(problem->description) ? pins->embedding : pins->head;
}

/* Without any entries that it shares with other layers. */
static int64_t own_cache_bytes(const struct candidate *candidate, int layer) {
    const struct description *d = candidate->problem->description;
    return candidate_cache_bytes(candidate, layer, !layer_mixer(d, layer)->shares_entries);
}

/* Of those entries. Each device that runs any of the layers has one copy. */
static int64_t shared_cache_bytes(const struct candidate *candidate, int layer) {
    return candidate_cache_bytes(candidate, layer, true) - own_cache_bytes(candidate, layer);
}

static int64_t attention_bytes(const struct candidate *candidate, int layer) {
    return candidate->bytes[layer].attention + own_cache_bytes(candidate, layer);
}

/* A drafter that reads the model's features runs where they end up. */
static bool goes_with_head(const struct description *d, int layer) {
    return d->layer[layer].drafts && description_has_taps(d);
}

/* A drafter's experts take VRAM only where all weights leave a quarter of it free. */
static bool stays_on_host(const struct candidate *candidate, int layer) {
    const struct problem *problem = candidate->problem;
    const struct description *d = problem->description;
    if (!d->layer[layer].drafts || !d->layer[layer].of[W_ROUTER]) return false;
    int64_t spare = 0;
    for (int g = 0; g < problem->gpus; g++) spare += (problem->gpu[g].supply - problem->gpu[g].overhead) / 4 * 3;
    for (int other = 0; other < description_all_layers(d); other++) {
        const struct layer_bytes *bytes = &candidate->bytes[other];
        spare -= bytes->attention + bytes->feed_forward + bytes->expert * layer_experts(d, other);
    }
    return spare < 0;
}

static int64_t feed_forward_bytes(const struct candidate *candidate, int layer) {
    return stays_on_host(candidate, layer) ? 0 : candidate->bytes[layer].feed_forward;
}

/* `own` is the model or its drafter, and `layer` stands for its weights outside the layers. */
static int64_t output_bytes(const struct description *d, const struct description *own, int layer) {
    return layout_part_bytes(d, layer, PART_HEAD) +
           (head_is_tied(own) ? layout_part_bytes(d, layer, PART_EMBEDDING) : 0);
}

static int64_t head_bytes(const struct candidate *candidate) {
    const struct description *d = candidate->problem->description;
    int64_t bytes = output_bytes(d, d, -1) + (d->drafter ? output_bytes(d, d->drafter, DRAFTER_GLOBALS) : 0) +
                    (d->mtp_layers ? layout_part_bytes(d, mtp_layer(d), PART_HEAD) : 0);
    for (int layer = d->layers; layer < description_all_layers(d) && goes_with_head(d, layer); layer++)
        bytes += attention_bytes(candidate, layer) + feed_forward_bytes(candidate, layer);
    return bytes;
}

int64_t candidate_dense_bytes(const struct candidate *candidate, int layer) {
    if (goes_with_head(candidate->problem->description, layer)) return 0;
    return attention_bytes(candidate, layer) + feed_forward_bytes(candidate, layer);
}

/* What is left of a layer for the planner to place. */
static int64_t unpinned_bytes(const struct candidate *candidate, int layer) {
    const struct problem *problem = candidate->problem;
    if (problem->description->layer[layer].drafts) return candidate_dense_bytes(candidate, layer);
    return (problem->pins->layer[layer].attention == DEVICE_ANY ? attention_bytes(candidate, layer) : 0) +
           (problem->pins->layer[layer].feed_forward == DEVICE_ANY ? candidate->bytes[layer].feed_forward : 0);
}

static void take(struct candidate *candidate, int device, int64_t bytes) {
    if (device != DEVICE_HOST && device != DEVICE_ANY) candidate->room[device] -= bytes;
}

/* Takes the copies that these layers' devices need, or with a `sign` of -1 gives them back. */
static void take_shared_caches(struct candidate *candidate, const struct layer_plan *layers, int sign) {
    const struct description *d = candidate->problem->description;
    for (int layer = 0; layer < description_all_layers(d); layer++)
        if (layer_mixer(d, layer)->shares_entries && entries_layer(d, layers, layer) == layer)
            take(candidate, layers[layer].attention, sign * shared_cache_bytes(candidate, layer));
}

static void take_pinned(struct candidate *candidate) {
    const struct problem *problem = candidate->problem;
    const struct description *description = problem->description;
    if (!head_is_tied(description))
        take(candidate, problem->pins->embedding, layout_part_bytes(description, -1, PART_EMBEDDING));
    take(candidate, head_pin(problem), head_bytes(candidate));
    take_shared_caches(candidate, problem->pins->layer, 1);
    for (int layer = 0; layer < description_all_layers(description); layer++) {
        take(candidate, problem->pins->layer[layer].attention, attention_bytes(candidate, layer));
        take(candidate, problem->pins->layer[layer].feed_forward, candidate->bytes[layer].feed_forward);
        for (int expert = 0; expert < layer_experts(description, layer); expert++)
            take(candidate, problem->pins->expert[expert_slot(description, layer, expert)],
                 candidate->bytes[layer].expert);
    }
}

/* Device d has the layers from first[d] to first[d + 1]. The host has the first ones, next to the embedding. */
struct split {
    int first[MAX_DEVICES + 1];
    int head;
    int64_t bytes; /* on the GPUs */
};

/* Fills the GPUs from the last to the first, each up to a fraction of its room. With `spread`, each GPU takes a layer
 * if it can, and leaves one for each GPU before it. */
static struct split split_layers(const struct candidate *candidate, int head, double fraction, bool spread) {
    const struct problem *problem = candidate->problem;
    struct split split = {.head = head};
    int layer = description_all_layers(problem->description);
    split.first[problem->gpus + 1] = layer;
    for (int device = problem->gpus; device > DEVICE_HOST; device--) {
        int64_t used = device == head ? head_bytes(candidate) : 0;
        for (int taken = 0, copied = -1; layer > 0; taken++, layer--) {
            const struct mixer_config *m = layer_mixer(problem->description, layer - 1);
            int64_t after = used + unpinned_bytes(candidate, layer - 1);
            if (m->shares_entries && m->kv_source != copied &&
                problem->pins->layer[layer - 1].attention == DEVICE_ANY) {
                after += shared_cache_bytes(candidate, layer - 1);
                copied = m->kv_source;
            }
            if (after > candidate->room[device]) break;
            if (spread && taken && (layer < device || (double)after > fraction * (double)candidate->room[device]))
                break;
            used = after;
        }
        split.first[device] = layer;
        split.bytes += used;
    }
    return split;
}

/* The most bytes on the GPUs, with the head on the latest GPU that allows as many. */
static struct split fullest_split(const struct candidate *candidate) {
    struct split best = split_layers(candidate, DEVICE_HOST, 1, false);
    if (head_pin(candidate->problem) != DEVICE_ANY) return best;
    for (int head = 1; head <= candidate->problem->gpus; head++) {
        if (head_bytes(candidate) > candidate->room[head]) continue;
        struct split split = split_layers(candidate, head, 1, false);
        if (split.bytes >= best.bytes) best = split;
    }
    return best;
}

/* The same layers with the GPUs equally full, so that each has room for the experts of its own layers. */
static struct split balance(const struct candidate *candidate, struct split split) {
    if (split.first[1] > 0) return split;
    double low = 0, high = 2;
    for (int step = 0; step < 16; step++) {
        double middle = (low + high) / 2;
        struct split even = split_layers(candidate, split.head, middle, true);
        if (even.first[1] == 0) split = even;
        *(even.first[1] == 0 ? &high : &low) = middle;
    }
    return split;
}

/* Sets each layer's devices as if it had no pins, and returns the head's. */
static int split_by_room(struct candidate *candidate) {
    struct split split = balance(candidate, fullest_split(candidate));
    for (int device = 0; device <= candidate->problem->gpus; device++)
        for (int layer = split.first[device]; layer < split.first[device + 1]; layer++)
            candidate->plan.layer[layer].attention = device;
    return split.head;
}

/* Likewise, or DEVICE_HOST where rules or a lack of room leave no choice. Any GPU may need every shared cache. */
static int split_by_speed(struct candidate *candidate) {
    const struct problem *problem = candidate->problem;
    const struct description *d = problem->description;
    if (problem->gpus < 2 || head_pin(problem) != DEVICE_ANY) return DEVICE_HOST;
    int64_t room[MAX_DEVICES];
    memcpy(room, candidate->room, sizeof room);
    for (int layer = 0; layer < description_all_layers(d); layer++) {
        const struct layer_plan *pin = &problem->pins->layer[layer];
        if (pin->attention != DEVICE_ANY || pin->feed_forward != DEVICE_ANY || pin->prefill != DEVICE_ANY)
            return DEVICE_HOST;
        const struct mixer_config *m = layer_mixer(d, layer);
        for (int gpu = 1; m->shares_entries && m->kv_source == layer && gpu <= problem->gpus; gpu++)
            room[gpu] -= shared_cache_bytes(candidate, layer);
    }
    return dealing_place_layers(candidate, room, head_bytes(candidate));
}

/* The pin if there is one, or else the split's choice. */
static int settle(struct candidate *candidate, int pin, int choice, int64_t weights, int64_t cache) {
    if (pin != DEVICE_ANY) return pin;
    take(candidate, choice, weights + cache);
    if (choice == DEVICE_HOST) candidate->dense_on_host += weights;
    return choice;
}

void candidate_place_dense(struct candidate *candidate) {
    const struct problem *problem = candidate->problem;
    const struct description *description = problem->description;
    struct plan *plan = &candidate->plan;
    take_pinned(candidate);
    int head = split_by_speed(candidate);
    if (head == DEVICE_HOST) head = split_by_room(candidate);

    candidate->dense_on_host = 0;
    plan->head = settle(candidate, head_pin(problem), head, head_bytes(candidate), 0);
    for (int layer = 0; layer < description_all_layers(description); layer++) {
        const struct layer_bytes *bytes = &candidate->bytes[layer];
        struct layer_plan *place = &plan->layer[layer];
        int device = place->attention;
        struct layer_plan pin = problem->pins->layer[layer];
        if (goes_with_head(description, layer)) pin.attention = pin.feed_forward = plan->head;
        if (stays_on_host(candidate, layer)) pin.feed_forward = DEVICE_HOST;
        place->attention =
            settle(candidate, pin.attention, device, bytes->attention, own_cache_bytes(candidate, layer));
        place->feed_forward = settle(candidate, pin.feed_forward, device, bytes->feed_forward, 0);
    }
    take_shared_caches(candidate, problem->pins->layer, -1);
    take_shared_caches(candidate, plan->layer, 1);
    plan->embedding = problem->pins->embedding == DEVICE_ANY ? DEVICE_HOST : problem->pins->embedding;
    if (head_is_tied(description)) plan->embedding = plan->head;
}
