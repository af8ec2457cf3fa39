/* Where the planner finds a model's head, MTP layer and experts. */
#pragma once

#include "daemon/checkpoint/description.h"
#include "daemon/checkpoint/role_table.h"

static inline bool head_is_tied(const struct description *description) {
    return !description->global.of[W_HEAD];
}

/* The MTP layer's own norms and projection are with the head. */
static inline int mtp_layer(const struct description *description) {
    return description->layers;
}

/* The routed experts of a layer: 0 in a dense one, and in a drafter's, whose experts are part of its feed-forward
 * block. */
static inline int layer_experts(const struct description *description, int layer) {
    const struct layer *own = &description->layer[layer];
    return own->of[W_EXPERT_DOWN] && !own->drafts ? description->routing.experts : 0;
}

static inline enum part weight_part(const struct weight *weight) {
    return weight->drafts && role_part(weight->role) == PART_EXPERTS ? PART_FEED_FORWARD : role_part(weight->role);
}

/* An expert's place in any array [layers][experts]. */
static inline int64_t expert_slot(const struct description *description, int layer, int expert) {
    return (int64_t)layer * description->routing.experts + expert;
}

static inline int64_t expert_slots(const struct description *description) {
    return expert_slot(description, description_all_layers(description), 0);
}
