/* Divides what the dense weights leave of each GPU: into experts and KV pages that live there alone, and the pool.
 *
 * What is in the pool has a copy or a place in RAM, so it can make way. Where RAM is short, a part of the GPU is fixed
 * instead: first the experts that a full KV cache would not displace anyway, and then frames for KV pages.
 * Where only the weights' RAM is short, as by --ram, experts take those frames' room too. */
#include <string.h>
#include <sys/param.h>

#include "daemon/placement/candidate.h"
#include "daemon/placement/long_pass.h"

enum {
    /* Where the KV cache does not fit beside the dense weights, they leave room for a quarter of it, up to this. */
    MAX_RESERVED_PAGES = 8192 / PAGE_TOKENS,
};

/* Of one GPU's layers. */
struct kv_bytes {
    int64_t arrays;       /* all pages, where each layer has them in arrays of its own */
    int64_t frame, layer; /* one page of all layers, and of the largest */
};

static struct kv_bytes kv_bytes_on(const struct candidate *candidate, int device) {
    const struct description *d = candidate->problem->description;
    const struct plan *plan = &candidate->plan;
    struct kv_bytes kv = {0};
    for (int layer = 0; layer < description_all_layers(d); layer++) {
        if (plan->layer[layer].attention != device) continue;
        bool owner = entries_layer(d, plan->layer, layer) == layer;
        int64_t page = workspace_page_bytes(d, &plan->capacity, layer, owner);
        kv.arrays += workspace_cache_bytes(d, &plan->capacity, layer, owner, plan->capacity.pages) -
                     workspace_cache_bytes(d, &plan->capacity, layer, owner, 0);
        kv.frame += page;
        kv.layer = MAX(kv.layer, page);
    }
    return kv;
}

int64_t candidate_cache_bytes(const struct candidate *candidate, int layer, bool with_entries) {
    return workspace_cache_bytes(candidate->problem->description, &candidate->plan.capacity, layer, with_entries,
                                 candidate->reserved_pages);
}

static int64_t largest_expert(const struct candidate *candidate) {
    int64_t largest = 0;
    for (int layer = 0; layer < description_all_layers(candidate->problem->description); layer++)
        largest = MAX(largest, candidate->bytes[layer].staged_expert);
    return largest;
}

/* With room for so many KV pages, and `kept` bytes more. False if a GPU is overfull. Afterwards each GPU's room is net
 * of its whole KV cache, and may be negative. */
static bool split_dense(struct candidate *candidate, const int64_t *room, int pages, int64_t kept) {
    const struct description *d = candidate->problem->description;
    const struct plan *plan = &candidate->plan;
    int64_t streaming = candidate->may_spill ? 2 * largest_expert(candidate) + candidate->page_tables : 0;
    int64_t aside[MAX_DEVICES] = {0};
    for (int gpu = 1; gpu <= candidate->problem->gpus; gpu++) {
        aside[gpu] = MIN(kept + (streaming <= room[gpu] / 4 ? streaming : 0), MAX(room[gpu], 0));
        candidate->room[gpu] = room[gpu] - aside[gpu];
    }
    candidate->reserved_pages = pages;
    candidate_place_dense(candidate);
    bool fits = true;
    for (int gpu = 1; gpu <= candidate->problem->gpus; gpu++) {
        fits &= candidate->room[gpu] >= MIN(room[gpu], 0);
        candidate->room[gpu] += aside[gpu];
    }
    for (int layer = 0; layer < description_all_layers(d); layer++) {
        bool owner = entries_layer(d, plan->layer, layer) == layer;
        candidate->room[plan->layer[layer].attention] +=
            candidate_cache_bytes(candidate, layer, owner) -
            workspace_cache_bytes(d, &plan->capacity, layer, owner, plan->capacity.pages);
    }
    return fits;
}

/* The page map's table, the driver's tables for the pages in RAM, and the pool's alignment. */
static int64_t pool_overhead(const struct candidate *candidate, int64_t frame_bytes) {
    const struct capacity *capacity = &candidate->plan.capacity;
    return page_map_bytes(candidate->problem->description, capacity) +
           capacity->pages * frame_bytes / BYTES_FOR_TABLE_BYTE + 2L * POOL_ALIGNMENT;
}

static int64_t model_frame_bytes(const struct candidate *candidate, int64_t *largest) {
    const struct description *d = candidate->problem->description;
    int64_t frame = 0;
    for (int layer = 0; layer < description_all_layers(d); layer++) {
        int64_t page = workspace_page_bytes(d, &candidate->plan.capacity, layer, true);
        frame += page;
        *largest = MAX(*largest, page);
    }
    return frame;
}

static int64_t own_expert_bytes(const struct candidate *candidate, int gpu) {
    const struct description *d = candidate->problem->description;
    int64_t bytes = 0;
    for (int layer = 0; layer < description_all_layers(d); layer++)
        if (candidate->plan.layer[layer].feed_forward == gpu)
            bytes += layer_experts(d, layer) * candidate->bytes[layer].expert;
    return bytes;
}

/* After split_dense: whether several GPUs will stream experts. Their speeds then decide, and not the whole KV cache. */
static bool deals_beside_pools(const struct candidate *candidate) {
    int64_t spare = 0;
    for (int gpu = 1; gpu <= candidate->problem->gpus; gpu++)
        spare += candidate->room[gpu] - own_expert_bytes(candidate, gpu);
    return candidate->problem->gpus > 1 && spare < 0;
}

void candidate_split_layers(struct candidate *candidate) {
    const struct capacity *capacity = &candidate->plan.capacity;
    int64_t room[MAX_DEVICES], layer = 0;
    memcpy(room, candidate->room, sizeof room);
    bool fits = split_dense(candidate, room, capacity->pages, 0);
    int64_t on_host = candidate->dense_on_host;
    bool deals = deals_beside_pools(candidate);
    if (!candidate->may_spill || (fits && !on_host && !deals)) return;
    int64_t overhead = pool_overhead(candidate, model_frame_bytes(candidate, &layer));
    split_dense(candidate, room, MIN(capacity->pages / 4, MAX_RESERVED_PAGES), capacity->pages * layer + overhead);
    if (fits && candidate->dense_on_host >= on_host + (deals && !on_host))
        split_dense(candidate, room, capacity->pages, 0);
}

/* What a long prompt can always borrow: a quarter of the room, at least two experts and at most one layer's. Nothing if
 * two do not fit. It is sized for the model's largest expert, so that any layer may use it. */
static int64_t staging_bytes(const struct candidate *candidate, int64_t room) {
    int64_t largest = largest_expert(candidate);
    if (!largest || 2 * largest > room) return 0;
    int64_t experts = MIN(MIN(room / 4, MAX_STAGING) / largest, candidate->problem->description->routing.experts);
    return round_up(MAX(experts, 2) * largest, POOL_ALIGNMENT);
}

/* Such a GPU lends a long pass the room for its rows, even if no expert is streamed to it. */
static bool runs_a_layer(const struct candidate *candidate, int gpu) {
    const struct layer_plan *layers = candidate->plan.layer;
    for (int layer = 0; layer < candidate->problem->description->layers; layer++)
        if (layers[layer].attention == gpu || layers[layer].feed_forward == gpu) return true;
    return false;
}

/* Two layers' experts, and a long pass's rows. */
static int64_t useful_staging(const struct candidate *candidate) {
    const struct description *d = candidate->problem->description;
    return 2 * largest_expert(candidate) * d->routing.experts + long_pass_max_rows_bytes(d, &candidate->plan.capacity);
}

struct division {
    struct kv_bytes kv;
    int fixed_parts;
    bool keeps_to_itself; /* it has all experts of its own layers, and takes no others */
    int64_t room;         /* for experts, KV pages and staging */
    int64_t expert_room;  /* for the experts that live on the GPU alone */
};

/* Decides how much is fixed. It leaves `frame_bytes` 0 if all KV pages are. */
static void fix_part(struct candidate *candidate, int gpu, struct division *v) {
    struct device_plan *device = &candidate->plan.device[gpu];
    int pages = candidate->plan.capacity.pages;
    int parts = MIN(v->fixed_parts, POOL_PARTS);
    int64_t flexible = MAX(v->room - device->staging, 0), fixed = flexible * parts / POOL_PARTS;
    int64_t staged = (pages + 1) * v->kv.layer;
    v->expert_room = MAX(MIN(fixed, flexible - v->kv.arrays), 0);
    v->expert_room += MAX(flexible - staged - v->expert_room, 0) * (v->fixed_parts - parts) / POOL_PARTS;
    candidate->optional_ram += flexible - fixed;
    if (!candidate->may_spill || !v->kv.frame || fixed - v->expert_room >= v->kv.arrays) return;
    device->frame_bytes = v->kv.frame;
    device->layer_page_bytes = v->kv.layer;
    int64_t beyond_staged = MAX(flexible - v->expert_room - staged, 0);
    int64_t max = v->kv.frame > v->kv.layer ? beyond_staged / (v->kv.frame - v->kv.layer) : 0;
    device->fixed_frames = (int)MIN(MIN((fixed - v->expert_room) / v->kv.frame, max), pages - 1);
}

/* `room` is what the fixed experts have left. */
static void size_pool(struct candidate *candidate, int gpu, const struct kv_bytes *kv, int64_t room) {
    struct plan *plan = &candidate->plan;
    struct device_plan *device = &plan->device[gpu];
    int64_t idle = (room - kv->arrays - device->expert_cache) / POOL_ALIGNMENT * POOL_ALIGNMENT;
    if (device->staging)
        device->staging = MAX(device->staging, MIN(idle, round_up(useful_staging(candidate), POOL_ALIGNMENT)));
    int64_t beside_arrays = round_up(MAX(device->expert_cache, device->staging), POOL_ALIGNMENT);
    if (!device->frame_bytes || kv->arrays + MAX(device->expert_cache, device->staging) <= room) {
        device->frame_bytes = device->layer_page_bytes = device->fixed_frames = 0;
        device->pool = beside_arrays;
        return;
    }
    int64_t all_pages = plan->capacity.pages * kv->frame;
    device->pool = round_up(MIN(room, all_pages + device->expert_cache + device->staging), POOL_ALIGNMENT);
    device->pool = MAX(device->pool, plan_min_kv_bytes(plan, gpu) + device->staging);
    device->cache += page_map_bytes(candidate->problem->description, &plan->capacity) - kv->arrays;
    plan->device[DEVICE_HOST].cache += plan_kv_ram_bytes(plan, gpu);
}

void candidate_divide_gpus(struct candidate *candidate) {
    struct plan *plan = &candidate->plan;
    int gpus = candidate->problem->gpus;
    struct division division[MAX_DEVICES];
    bool streams = false;
    for (int gpu = 1; gpu <= gpus; gpu++) streams |= candidate_wants_streaming(candidate, gpu);
    int64_t frames = 0;
    for (int gpu = 1; gpu <= gpus; gpu++) frames += (division[gpu].kv = kv_bytes_on(candidate, gpu)).frame;
    int64_t overhead = candidate->may_spill ? pool_overhead(candidate, frames) : 2L * POOL_ALIGNMENT;
    for (int gpu = 1; gpu <= gpus; gpu++) {
        struct division *v = &division[gpu];
        int64_t staged = candidate->may_spill ? MIN(plan->capacity.pages * v->kv.layer, v->kv.arrays) : v->kv.arrays;
        v->room = candidate->room[gpu] + v->kv.arrays - overhead;
        bool wants = candidate_wants_streaming(candidate, gpu), runs = runs_a_layer(candidate, gpu);
        /* A GPU that holds all of its layers' experts beside the KV cache keeps them, so the host need take no part. */
        v->fixed_parts = runs && !wants && candidate->room[gpu] >= 0 ? POOL_PARTS : candidate->fixed_parts;
        if (wants || (streams && runs))
            plan->device[gpu].staging = staging_bytes(candidate, v->room - candidate->page_tables - staged);
        /* A few experts of other GPUs' layers would bring every one of those layers' rows over its link. */
        int64_t idle = (v->room - v->kv.arrays - candidate->page_tables - own_expert_bytes(candidate, gpu)) /
                       POOL_ALIGNMENT * POOL_ALIGNMENT;
        v->keeps_to_itself = plan->device[gpu].staging && !wants && idle <= useful_staging(candidate);
        if (v->keeps_to_itself) plan->device[gpu].staging = MAX(plan->device[gpu].staging, idle);
    }
    for (int gpu = 1; gpu <= gpus; gpu++) {
        division[gpu].room -= plan_streams(plan) ? candidate->page_tables : 0;
        fix_part(candidate, gpu, &division[gpu]);
        candidate->room[gpu] = division[gpu].expert_room;
    }
    candidate_fix_experts(candidate, PACK_FOR_SPEED);
    candidate_choose_streaming(candidate);
    for (int gpu = 1; gpu <= gpus; gpu++) {
        const struct device_plan *device = &plan->device[gpu];
        struct division *v = &division[gpu];
        v->room -= v->expert_room - candidate->room[gpu];
        candidate->room[gpu] = v->room - (device->frame_bytes ? device->fixed_frames * v->kv.frame : v->kv.arrays);
        if (v->keeps_to_itself && !candidate_wants_streaming(candidate, gpu)) candidate->room[gpu] = 0;
    }
    candidate_cache_experts(candidate);
    int64_t in_ram = 0;
    for (int gpu = 1; gpu <= gpus; gpu++) {
        size_pool(candidate, gpu, &division[gpu].kv, division[gpu].room);
        in_ram += plan->device[gpu].expert_cache + plan_kv_ram_bytes(plan, gpu);
    }
    candidate->optional_ram = MIN(candidate->optional_ram, in_ram);
}

void candidate_count_pools(struct candidate *candidate) {
    struct plan *plan = &candidate->plan;
    for (int gpu = 1; gpu <= candidate->problem->gpus; gpu++) {
        struct device_plan *device = &plan->device[gpu];
        int64_t beside_staging = device->pool - device->staging, fixed = device->fixed_frames * device->frame_bytes;
        device->pool_weights = device->frame_bytes ? MIN(device->expert_cache, beside_staging - fixed) : beside_staging;
        device->cache += beside_staging - device->pool_weights;
        if (device->pool) device->pool_weights += pool_offset(device) - device->weights;
    }
}
