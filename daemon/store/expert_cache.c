/* The disk tier's cache evicts the least frequently used expert. LRU would fail on a long prompt, which sweeps through
 * all experts, and would evict each just before it was needed again. */
#include "daemon/store/expert_cache.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/placement/layout.h"
#include "proto/support/size.h"

enum { MIN_SLOTS = 2, REMEMBERED_TOKENS = 256 };

static int64_t expert_bytes(const struct description *d, const struct plan *plan, int layer, int expert) {
    int64_t bytes = 0;
    for (int m = 0; m < EXPERT_MATRICES; m++)
        bytes += layout_placed_bytes(plan, d->layer[layer].of[expert_role(m)], expert);
    return bytes;
}

static void find_slots(struct expert_cache *expert_cache, const struct plan *plan, int layer) {
    const struct description *d = expert_cache->description;
    int64_t bytes = 0, experts = 0;
    for (int e = 0; e < layer_experts(d, layer); e++) {
        experts += expert_lookup(expert_cache->table, layer, e)->on_disk;
        bytes = max64(bytes, expert_bytes(d, plan, layer, e));
        expert_cache->use[expert_slot(d, layer, e)] = (float)d->routing.top_k / (float)d->routing.experts;
    }
    if (!experts) return;
    struct slot_class *slot_class = expert_cache->all;
    while (slot_class->experts && slot_class->slot_bytes != bytes) slot_class++;
    expert_cache->count += !slot_class->experts;
    slot_class->slot_bytes = bytes;
    slot_class->experts += experts;
    expert_cache->of_layer[layer] = slot_class;
}

/* Beyond the minimum, each class holds the same part of its experts. */
static bool size_expert_cache(struct expert_cache *expert_cache, int64_t room) {
    struct slot_class *end = expert_cache->all + expert_cache->count;
    int64_t rest = 0;
    for (struct slot_class *slot_class = expert_cache->all; slot_class < end; slot_class++) {
        slot_class->count = (int)min64(MIN_SLOTS, slot_class->experts);
        room -= slot_class->count * slot_class->slot_bytes;
        rest += (slot_class->experts - slot_class->count) * slot_class->slot_bytes;
    }
    double part = fmin((double)max64(room, 0) / (double)max64(rest, 1), 1);
    for (struct slot_class *slot_class = expert_cache->all; slot_class < end; slot_class++) {
        slot_class->count += (int)(part * (double)(slot_class->experts - slot_class->count));
        expert_cache->memory_bytes += slot_class->count * slot_class->slot_bytes;
        if (!(slot_class->slots = calloc(slot_class->count, sizeof *slot_class->slots))) return false;
    }
    return true;
}

bool expert_cache_init(struct expert_cache *expert_cache, struct expert_table *table, struct error *error) {
    const struct description *d = table->d;
    const struct plan *plan = table->plan;
    int layers = description_all_layers(d);
    *expert_cache = (struct expert_cache){.description = d,
                                          .table = table,
                                          .all = calloc(layers, sizeof *expert_cache->all),
                                          .of_layer = calloc(layers, sizeof(struct slot_class *)),
                                          .of_expert = calloc(expert_slots(d), sizeof(struct cache_slot *)),
                                          .use = calloc(expert_slots(d), sizeof *expert_cache->use)};
    if (!expert_cache->all || !expert_cache->of_layer || !expert_cache->of_expert || !expert_cache->use)
        return fail_memory(error);
    for (int layer = 0; layer < layers; layer++) find_slots(expert_cache, plan, layer);
    if (!size_expert_cache(expert_cache, plan->device[DEVICE_HOST].staging)) return fail_memory(error);
    uint8_t *next = mmap(NULL, expert_cache->memory_bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (next == MAP_FAILED)
        return fail(error, "cannot map %s for the experts from disk: %s", size_format(expert_cache->memory_bytes).text,
                    strerror(errno));
    expert_cache->memory = next;
    madvise(next, expert_cache->memory_bytes, MADV_HUGEPAGE);
    madvise(next, expert_cache->memory_bytes, MADV_DONTDUMP);
    mlock2(next, expert_cache->memory_bytes, MLOCK_ONFAULT); /* the store warns where this is not allowed */
    for (struct slot_class *slot_class = expert_cache->all; slot_class < expert_cache->all + expert_cache->count;
         slot_class++)
        for (int i = 0; i < slot_class->count; i++, next += slot_class->slot_bytes)
            slot_class->slots[i] = (struct cache_slot){.bytes = next, .expert = NO_EXPERT};
    return true;
}

void expert_cache_free(struct expert_cache *expert_cache) {
    if (expert_cache->memory) munmap(expert_cache->memory, expert_cache->memory_bytes);
    for (int i = 0; i < expert_cache->count; i++) free(expert_cache->all[i].slots);
    free(expert_cache->all);
    free(expert_cache->of_layer);
    free(expert_cache->of_expert);
    free(expert_cache->use);
}

/* A share and not a count, so that the layers that a pass has been through do not outrank those still to come. */
void expert_cache_note_use(struct expert_cache *expert_cache, int layer, const int32_t *counts, int tokens) {
    float *use = expert_cache->use + expert_slot(expert_cache->description, layer, 0);
    float weight = (float)tokens / (float)(tokens + max64(tokens, REMEMBERED_TOKENS));
    for (int e = 0; e < expert_cache->description->routing.experts; e++)
        use[e] += weight * ((float)counts[e] / (float)tokens - use[e]);
}

void expert_cache_vacate(struct expert_cache *expert_cache, struct cache_slot *slot) {
    if (slot->expert != NO_EXPERT) {
        expert_cache->of_expert[slot->expert] = NULL;
        expert_table_set_ram_copy(expert_cache->table, slot->expert, NULL);
    }
    *slot = (struct cache_slot){.bytes = slot->bytes, .expert = NO_EXPERT};
}

struct cache_slot *expert_cache_take(struct expert_cache *expert_cache, int layer, int expert) {
    const struct slot_class *slot_class = expert_cache->of_layer[layer];
    struct cache_slot *best = NULL;
    float min = INFINITY;
    for (struct cache_slot *slot = slot_class->slots; slot < slot_class->slots + slot_class->count; slot++) {
        if (slot->wanted || slot->filling) continue;
        float use = slot->expert == NO_EXPERT ? -1 : expert_cache->use[slot->expert] + (float)slot->prefetched;
        if (use < min) best = slot, min = use;
    }
    if (!best) return NULL;
    expert_cache_vacate(expert_cache, best);
    best->expert = (int32_t)expert_slot(expert_cache->description, layer, expert);
    return expert_cache->of_expert[best->expert] = best;
}
