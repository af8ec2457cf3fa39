/* Deals the layers to several GPUs, so that all of them work at once on a long prompt. */
#pragma once

#include "daemon/placement/candidate.h"

/* What a layer takes on its GPU, without its routed experts. */
int64_t candidate_dense_bytes(const struct candidate *candidate, int layer);

/* `room` [devices] is what each GPU has for those bytes, experts and the head. Sets both halves' device in each of the
 * plan's layers, and returns the head's. DEVICE_HOST if it finds no way, and the layers' devices are then anything. */
int dealing_place_layers(struct candidate *candidate, const int64_t *room, int64_t head_bytes);
