/* Pins the RAM for the GPUs' KV pages, and checks that the driver will pin the mailboxes too. */
#include "daemon/kv_slots.h"

#include <limits.h>
#include <numaif.h>

#include "daemon/placement/workspace.h"

enum { MAX_NODES = 1024, LONG_BITS = sizeof(long) * CHAR_BIT };

static int64_t long_pass_mailbox_bytes(const struct description *d, const struct plan *plan) {
    const struct capacity *capacity = &plan->capacity;
    return ceil_div(capacity->long_pass, capacity->chunk) * workspace_mailbox_bytes(d, capacity, plan->devices - 1);
}

int64_t kv_slots_pinned_need(const struct description *d, const struct plan *plan) {
    int gpus = plan->devices - 1;
    return plan_pinned_kv_bytes(plan) + long_pass_mailbox_bytes(d, plan) +
           workspace_transfer_bytes(d, &plan->capacity, gpus) + (int64_t)gpus * PINNED_RING_BYTES;
}

/* The pages are spread over the shards' nodes. On one node, they could take the room that its weights need. */
static bool pin_slots(struct kv_slots *slots, const struct plan *plan) {
    unsigned long nodes[MAX_NODES / LONG_BITS] = {0}, before[MAX_NODES / LONG_BITS];
    for (const struct shard_plan *shard = plan->shard; shard < plan->shard + plan->shards; shard++)
        if (shard->node >= 0 && shard->node < MAX_NODES)
            nodes[shard->node / LONG_BITS] |= 1UL << shard->node % LONG_BITS;
    int mode;
    bool spread = plan->shards > 1 && get_mempolicy(&mode, before, MAX_NODES + 1, NULL, 0) == 0 &&
                  set_mempolicy(MPOL_INTERLEAVE, nodes, MAX_NODES + 1) == 0;
    bool ok = true;
    for (int gpu = 1; ok && gpu < plan->devices; gpu++)
        ok = !plan->device[gpu].frame_bytes ||
             (slots->memory[gpu] = gpu_module()->kv->pin_slots(plan_kv_ram_bytes(plan, gpu)));
    if (spread) set_mempolicy(mode, before, MAX_NODES + 1);
    return ok;
}

/* A plan with no slots, whose long passes take less than a ring, has nothing worth giving up. */
static bool pins_the_rest(const struct description *d, const struct plan *plan) {
    int64_t slots = plan_pinned_kv_bytes(plan);
    if (!slots && long_pass_mailbox_bytes(d, plan) < PINNED_RING_BYTES) return true;
    void *trial = gpu_module()->kv->pin_slots(kv_slots_pinned_need(d, plan) - slots);
    if (trial) gpu_module()->unpin(trial);
    return trial;
}

bool kv_slots_take(struct kv_slots *slots, const struct description *d, const struct plan *plan) {
    if (plan->devices == 1 || (pin_slots(slots, plan) && pins_the_rest(d, plan))) return true;
    kv_slots_free(slots);
    return false;
}

void kv_slots_free(struct kv_slots *slots) {
    for (int gpu = 1; gpu < MAX_DEVICES; gpu++)
        if (slots->memory[gpu]) gpu_module()->unpin(slots->memory[gpu]);
    *slots = (struct kv_slots){0};
}
