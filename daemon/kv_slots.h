/* The pinned RAM for the GPUs' KV pages. It is taken as soon as there is a plan, since a driver may pin less than the
 * host has, as under WSL, and the plan must then change. */
#pragma once

#include "daemon/backend/gpu.h"

struct kv_slots {
    char *memory[MAX_DEVICES]; /* NULL for a device without frames */
};

/* All that a plan cannot run without pinning. The store is not part of it. */
int64_t kv_slots_pinned_need(const struct description *description, const struct plan *plan);

/* False, with nothing taken, unless the driver pins that much. */
bool kv_slots_take(struct kv_slots *slots, const struct description *description, const struct plan *plan);
void kv_slots_free(struct kv_slots *slots);
