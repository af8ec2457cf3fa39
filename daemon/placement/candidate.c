/* Fills in a candidate plan, adds up each device's bytes, and checks them against every limit. */
#include "daemon/placement/candidate.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/placement/host_memory.h"
#include "daemon/placement/ngram.h"
#include "daemon/placement/rates.h"
#include "daemon/placement/workspace.h"

enum {
    CUDA_HOST_BYTES = 192 << 20,
    /* The copies that a pool needs leave this part of the RAM free, up to a limit. */
    FREE_RAM_PART = 16,
    MAX_FREE_RAM_GIB = 8,
};

bool candidate_create(struct candidate *candidate, const struct problem *problem, struct error *error) {
    const struct description *description = problem->description;
    *candidate = (struct candidate){
        .problem = problem,
        .bytes = calloc(description_all_layers(description), sizeof *candidate->bytes),
        .ranking = calloc(expert_slots(description) + 1, sizeof *candidate->ranking),
        .homes = calloc(expert_slots(description) + 1, 1),
        .cached = calloc(expert_slots(description) + 1, 1),
        .plan.cached = calloc(expert_slots(description) + 1, sizeof *candidate->plan.cached),
        .offloading = problem->offloading,
        .plan.rates = problem->rates ? *problem->rates : rates_assumed(),
        .plan.followers = problem->followers,
        .plan.holders = calloc(expert_slots(description) + 1, 1),
        .plan.shards = problem->shards,
        .plan.shard = calloc(problem->shards, sizeof *candidate->plan.shard),
        .plan.layer = calloc(description_all_layers(description), sizeof *candidate->plan.layer),
    };
    if (!candidate->bytes || !candidate->ranking || !candidate->homes || !candidate->plan.shard ||
        !candidate->plan.layer || !candidate->plan.holders || !candidate->cached || !candidate->plan.cached) {
        candidate_free(candidate);
        return fail_memory(error);
    }
    for (int s = 0; s < problem->shards; s++)
        candidate->plan.shard[s].node = problem->topology->nodes[problem->shard_nodes[s]].id;
    for (int layer = 0; layer < description_all_layers(description); layer++) {
        struct layer_bytes *bytes = &candidate->bytes[layer];
        bytes->attention = layout_part_bytes(description, layer, PART_ATTENTION);
        bytes->feed_forward = layout_part_bytes(description, layer, PART_FEED_FORWARD);
        bytes->expert = layout_part_bytes(description, layer, PART_EXPERTS);
        bytes->staged_expert = MAX(bytes->expert, layout_sliced_expert_bytes(description, layer, problem->shards));
    }
    candidate_rank_experts(candidate);
    return true;
}

void candidate_free(struct candidate *candidate) {
    free(candidate->bytes);
    free(candidate->ranking);
    free(candidate->homes);
    free(candidate->cached);
    plan_free(&candidate->plan);
}

/* A GPU with nothing to do takes nothing, and those at the end leave the plan. */
static void count_gpus(struct candidate *candidate, int64_t workspace) {
    struct plan *plan = &candidate->plan;
    int64_t tables =
        (plan_streams(plan) ? candidate->page_tables : 0) + plan_pinned_kv_bytes(plan) / BYTES_FOR_TABLE_BYTE;
    plan->devices = 1;
    for (int g = 0; g < candidate->problem->gpus; g++) {
        struct device_plan *device = &plan->device[1 + g];
        device->supply = candidate->problem->gpu[g].supply;
        if (!plan_uses(plan, 1 + g)) continue;
        device->workspace = workspace;
        device->overhead = candidate->problem->gpu[g].overhead + tables;
        plan->devices = 2 + g;
    }
}

/* Where experts have somewhere else to go, they fill --ram to its last byte, and the shards are rounded up beyond it.
 * With a disk, the other weights may use that rounding. */
static bool passes_ram(const struct candidate *candidate) {
    const struct plan *plan = &candidate->plan;
    int64_t ram = candidate->problem->options->ram, exact = plan->holder[HOLDER_STORE].weights;
    if (ram && (ram -= plan->device[DEVICE_HOST].ngram_table) <= 0) return true;
    if (candidate->offloading) return ram && exact > round_up(ram, SHARD_UNIT);
    return ram && (plan->followers || plan->follows ? exact : plan->device[DEVICE_HOST].weights) > ram;
}

/* The loader's buffers for large matrices of AWQ and GPTQ. */
static int64_t large_read_bytes(const struct description *d) {
    int64_t largest = 0;
    for (const struct weight *w = d->weights; w < d->weights + d->weight_count; w++)
        if (w->sources && source_is_scattered(w->sources))
            largest = MAX(largest, source_read_bytes(w->sources, w->rows, w->cols));
    return largest > LARGE_READ_BYTES ? large_read_buffers(largest) * largest : 0;
}

int64_t candidate_host_memory(const struct candidate *candidate) {
    const struct topology *topology = candidate->problem->topology;
    return candidate->problem->simulated_host ? INT64_MAX : MIN(topology->available, topology->cgroup.memory_available);
}

static void count_host(struct candidate *candidate) {
    const struct problem *problem = candidate->problem;
    struct plan *plan = &candidate->plan;
    struct device_plan *host = &plan->device[DEVICE_HOST];
    int gpus = plan->devices - 1;
    int64_t loaded = plan->holder[HOLDER_DISK].weights; /* the disk's buffers take the place of the loader's */
    loaded += plan->holder[HOLDER_STORE].weights;
    for (int gpu = 1; gpu < plan->devices; gpu++) loaded += plan->device[gpu].weights;
    host->workspace =
        problem->backends->host_workspace_bytes(problem->description, &plan->capacity, plan->shards, problem->threads) +
        workspace_transfer_bytes(problem->description, &plan->capacity, gpus) +
        (plan->follows ? 1 : plan->followers) * workspace_exchange_bytes(problem->description, &plan->capacity);
    const struct ngram_tables *tables = plan->follows ? NULL : problem->description->ngram;
    host->workspace += ngram_workspace_bytes(tables, plan->capacity.chunk, gpus);
    host->ngram_table = tables && problem->options->ngram_table == NGRAM_RAM ? ngram_table_bytes(tables) : 0;
    host->overhead = PROCESS_BYTES + MIN(loaded, LOADER_BYTES) + large_read_bytes(problem->description) +
                     (gpus ? CUDA_HOST_BYTES : 0) + (int64_t)gpus * PINNED_RING_BYTES;
    host->supply = candidate_host_memory(candidate);
    /* --ram bounds the weights alone. */
    int64_t bounded = host->weights + host->staging + host->ngram_table, rest = device_total(host) - bounded;
    int64_t ram = MAX(problem->options->ram, passes_ram(candidate) ? 0 : bounded);
    if (problem->options->ram) host->supply = MIN(host->supply - rest, ram) + rest;
}

void candidate_count_host(struct candidate *candidate) {
    layout_weights(candidate->problem->description, candidate->homes, &candidate->plan);
    count_host(candidate);
}

/* No pool is needed where the GPUs hold every expert beside the whole KV cache. */
static void place_experts(struct candidate *candidate, enum packing_goal packing) {
    int gpus = candidate->problem->gpus;
    int64_t room[MAX_DEVICES];
    memcpy(room, candidate->room, sizeof room);
    memset(candidate->cached, DEVICE_HOST, expert_slots(candidate->problem->description));
    candidate->optional_ram = 0;
    candidate_fix_experts(candidate, packing);
    candidate_choose_streaming(candidate);
    bool short_of_room = candidate->experts_on_host;
    for (int gpu = 1; gpu <= gpus; gpu++) short_of_room |= room[gpu] < 0;
    if (!gpus || packing == PACK_TIGHT || !short_of_room) return;
    memcpy(candidate->room, room, sizeof room);
    candidate_divide_gpus(candidate);
}

static void fill_once(struct candidate *candidate, struct capacity capacity, enum packing_goal packing) {
    const struct problem *problem = candidate->problem;
    const struct description *description = problem->description;
    struct plan *plan = &candidate->plan;
    plan->capacity = capacity;
    plan->devices = 1 + problem->gpus;
    memset(plan->device, 0, sizeof plan->device);
    memset(plan->holders, HOLDER_STORE, expert_slots(description));
    int64_t workspace = problem->gpus ? problem->backends->gpu_workspace_bytes(description, &capacity) : 0;
    for (int g = 0; g < problem->gpus; g++)
        candidate->room[1 + g] = problem->gpu[g].supply - problem->gpu[g].overhead - workspace;

    candidate_split_layers(candidate);
    for (int layer = 0; layer < description_all_layers(description); layer++)
        plan->device[plan->layer[layer].attention].cache += workspace_cache_bytes(
            description, &capacity, layer, entries_layer(description, plan->layer, layer) == layer, capacity.pages);
    place_experts(candidate, packing);

    layout_weights(description, candidate->homes, plan);
    count_gpus(candidate, workspace);
    count_host(candidate);
    if (problem->followers || candidate->offloading) candidate_choose_holders(candidate);
    candidate_assign_slots(candidate);
    candidate_count_pools(candidate);
}

/* The store's size is known only at the end, and the tables push more experts into it. */
void candidate_fill(struct candidate *candidate, struct capacity capacity, enum packing_goal packing) {
    for (candidate->page_tables = 0;;) {
        fill_once(candidate, capacity, packing);
        int64_t need = candidate->plan.device[DEVICE_HOST].weights / BYTES_FOR_TABLE_BYTE;
        if (!plan_streams(&candidate->plan) || need <= candidate->page_tables) return;
        candidate->page_tables = need + need / 32;
    }
}

/* Only the weights are bound to nodes. */
static struct shortfall node_shortfall(const struct candidate *candidate) {
    int64_t need = candidate->plan.device[DEVICE_HOST].weights, supply = host_memory_of_shards(candidate->problem);
    return (struct shortfall){need > supply ? SHORT_OF_NODE : SHORT_OF_NOTHING, 0, need, supply};
}

struct shortfall candidate_shortfall(const struct candidate *candidate) {
    const struct problem *problem = candidate->problem;
    for (int g = 0; g < candidate->plan.devices - 1; g++) {
        const struct device_plan *device = &candidate->plan.device[1 + g];
        if (device_total(device) > device->supply)
            return (struct shortfall){SHORT_OF_VRAM, g, device_total(device), device->supply};
    }
    const struct device_plan *host = &candidate->plan.device[DEVICE_HOST];
    if (passes_ram(candidate))
        return (struct shortfall){SHORT_OF_RAM_OPTION, 0, host->weights + host->ngram_table, problem->options->ram};
    if (problem->simulated_host) return (struct shortfall){.kind = SHORT_OF_NOTHING};

    int64_t need = device_total(host), machine = problem->topology->available;
    int64_t group = problem->topology->cgroup.memory_available;
    if (need > group && group <= machine) return (struct shortfall){SHORT_OF_CGROUP, 0, need, group};
    if (need > machine) return (struct shortfall){SHORT_OF_MEMORY, 0, need, machine};
    return node_shortfall(candidate);
}

/* By how much the host passes what it may take for the sake of the pools. With --ram, that decides, so that
 * fixed budgets give the same plan whatever else the machine runs. */
static int64_t ram_excess(const struct candidate *candidate) {
    int64_t ram = candidate->problem->options->ram;
    int64_t memory = ram ? ram : host_memory_for_pinned(&candidate->plan, planner_host_memory(candidate->problem));
    return device_total(&candidate->plan.device[DEVICE_HOST]) +
           MIN(memory / FREE_RAM_PART, (int64_t)MAX_FREE_RAM_GIB << 30) - memory;
}

static bool fit_with(struct candidate *candidate, struct capacity capacity, int fixed_parts, bool may_spill,
                     enum packing_goal packing) {
    candidate->fixed_parts = fixed_parts;
    candidate->may_spill = may_spill;
    candidate_fill(candidate, capacity, packing);
    int64_t max_pinned = candidate->problem->options->max_pinned;
    /* Some is left for a long pass's mailboxes. */
    if (max_pinned && plan_pinned_kv_bytes(&candidate->plan) > max_pinned / 4 * 3) return false;
    return !candidate_shortfall(candidate).kind;
}

/* The parts are large, so that small changes in free memory seldom change the plan. */
static bool fit_pools(struct candidate *candidate, struct capacity capacity) {
    for (int parts = candidate->offloading || candidate->problem->followers ? POOL_PARTS : 0;;) {
        bool fits = fit_with(candidate, capacity, parts, true, PACK_FOR_SPEED);
        int64_t excess = ram_excess(candidate), flexible = 0;
        if (parts == POOL_PARTS || !candidate->optional_ram || (fits && excess <= 0)) return fits;
        for (int gpu = 1; gpu < candidate->plan.devices; gpu++) flexible += candidate->plan.device[gpu].pool;
        int64_t part = MAX(MAX(flexible, candidate->optional_ram) / (POOL_PARTS - parts), 1);
        parts = (int)MIN(parts + MAX(excess / part, 1), POOL_PARTS);
    }
}

/* --ram and NUMA nodes bound the weights alone, so a context that was asked for may still fit with more of it in RAM.
 */
static bool fit_weights(struct candidate *candidate, struct capacity capacity) {
    const struct placement_options *options = candidate->problem->options;
    for (int parts = POOL_PARTS + 1; (options->context || options->cache_tokens) && parts <= 2 * POOL_PARTS; parts++) {
        int kind = candidate_shortfall(candidate).kind;
        if (kind != SHORT_OF_RAM_OPTION && kind != SHORT_OF_NODE) return false;
        if (fit_with(candidate, capacity, parts, true, PACK_FOR_SPEED)) return true;
    }
    return false;
}

bool candidate_fit(struct candidate *candidate, struct capacity capacity) {
    if (!candidate->problem->gpus) return fit_with(candidate, capacity, POOL_PARTS, false, PACK_FOR_SPEED);
    return fit_pools(candidate, capacity) || fit_weights(candidate, capacity) ||
           fit_with(candidate, capacity, POOL_PARTS, false, PACK_FOR_SPEED) ||
           fit_with(candidate, capacity, POOL_PARTS, false, PACK_TIGHT);
}

void candidate_match_store(struct candidate *candidate, int64_t bytes) {
    struct capacity capacity = candidate->plan.capacity;
    if (candidate->plan.device[DEVICE_HOST].weights == bytes) return;
    for (int parts = 0; parts <= POOL_PARTS; parts++)
        if (fit_with(candidate, capacity, parts, true, PACK_FOR_SPEED) &&
            candidate->plan.device[DEVICE_HOST].weights == bytes)
            return;
    candidate_fit(candidate, capacity);
}
