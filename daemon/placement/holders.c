/* Chooses the holder of each expert that is on no GPU: this host's RAM, another host (in proportion to its memory), or
 * the disk for those that find no room. */
#include <string.h>

#include "daemon/placement/candidate.h"
#include "daemon/placement/host_memory.h"
#include "daemon/placement/workspace.h"

enum {
    SPARED_PART = 64, /* of the free memory, for whatever else the machine does */
    /* With disk offload, the expert cache is this many times the bytes that do not fit. It then holds two thirds of the
       experts that are left on disk, which are the least used. The rest of RAM keeps the most used ones resident, on
       the NUMA nodes that compute with them. */
    CACHE_SHORTFALLS = 2,
    MIN_CACHE_EXPERTS = 64, /* where the room allows */
};

int64_t planner_host_memory(const struct problem *problem) {
    const struct topology *topology = problem->topology;
    if (problem->simulated_host) return INT64_MAX / 4;
    int64_t memory = min64(topology->available, topology->cgroup.memory_available);
    memory = min64(memory, host_memory_of_shards(problem));
    return memory - memory / SPARED_PART;
}

static int64_t room_within(int64_t memory, int64_t ram, int shards) {
    return min64(memory - (int64_t)shards * SHARD_UNIT, ram ? ram : INT64_MAX);
}

static int64_t follower_room(const struct candidate *candidate, const struct host_offer *offer) {
    const struct description *d = candidate->problem->description;
    struct capacity capacity = follower_capacity(candidate->plan.capacity.chunk);
    int64_t rest = PROCESS_BYTES + LOADER_BYTES +
                   candidate->problem->backends->host_workspace_bytes(d, &capacity, offer->shards, offer->threads) +
                   workspace_exchange_bytes(d, &capacity);
    return max64(room_within(offer->memory - rest, offer->ram, offer->shards), 0);
}

/* With no expert in the store yet. */
static int64_t own_room(const struct candidate *candidate) {
    const struct problem *problem = candidate->problem;
    const struct device_plan *host = &candidate->plan.device[DEVICE_HOST];
    int64_t memory =
        host_memory_for_pinned(&candidate->plan, planner_host_memory(problem) - (device_total(host) - host->weights));
    int64_t ram = problem->options->ram ? max64(problem->options->ram - host->ngram_table, 1) : 0;
    return max64(room_within(memory, ram, problem->shards) - candidate->plan.holder[HOLDER_STORE].weights, 0);
}

static uint8_t *holder_of(const struct candidate *candidate, const struct ranked_expert *expert) {
    return &candidate->plan.holders[expert_slot(candidate->problem->description, expert->layer, expert->expert)];
}

static int64_t bytes_of(const struct candidate *candidate, const struct ranked_expert *expert) {
    return candidate->bytes[expert->layer].staged_expert;
}

static const struct ranked_expert *next_unassigned(const struct candidate *candidate, const struct ranked_expert *e) {
    while (e < candidate->ranking + candidate->expert_count && *holder_of(candidate, e) != HOLDER_DISK) e++;
    return e < candidate->ranking + candidate->expert_count ? e : NULL;
}

/* Loops over the experts that have no holder yet, as `e`, the most used first. */
#define FOR_EACH_UNASSIGNED(candidate)                                                                                 \
    const struct ranked_expert *e = next_unassigned(candidate, (candidate)->ranking);                                  \
    e;                                                                                                                 \
    e = next_unassigned(candidate, e + 1)

/* Each expert goes to the host that is then the least full. So each layer is shared as the memory is, and its most used
 * experts are on different hosts. This host's get no holder yet; returns their bytes. */
static int64_t share_out(struct candidate *candidate, int64_t room, int64_t total) {
    struct plan *plan = &candidate->plan;
    int64_t rooms[MAX_HOSTS], held[MAX_HOSTS] = {0};
    for (int rank = 1; rank <= plan->followers; rank++) {
        rooms[rank] = plan->holder[rank].supply = follower_room(candidate, &candidate->problem->offers[rank]);
        total -= min64(rooms[rank], total);
    }
    rooms[0] = max64(max64(room, total), 1);
    for (int layer = 0; layer < description_all_layers(candidate->problem->description); layer++)
        for (FOR_EACH_UNASSIGNED(candidate)) {
            if (e->layer != layer) continue;
            int64_t bytes = bytes_of(candidate, e);
            int best = 0;
            for (int rank = 1; rank <= plan->followers; rank++)
                if (held[rank] + bytes <= rooms[rank] && (double)(held[rank] + bytes) / (double)rooms[rank] <
                                                             (double)(held[best] + bytes) / (double)rooms[best])
                    best = rank;
            held[best] += bytes;
            if (best) *holder_of(candidate, e) = (uint8_t)best;
        }
    return held[0];
}

/* However little room there is, the expert cache has two slots of each size: one to compute with, and one being read.
 */
static int64_t min_expert_cache(const struct candidate *candidate, int64_t *largest) {
    int64_t bytes = 0;
    for (int layer = 0; layer < description_all_layers(candidate->problem->description); layer++) {
        int64_t size = candidate->bytes[layer].staged_expert;
        int earlier = 0;
        while (candidate->bytes[earlier].staged_expert != size) earlier++;
        bytes += earlier == layer ? 2 * size : 0;
        *largest = max64(*largest, size);
    }
    return bytes;
}

void candidate_choose_holders(struct candidate *candidate) {
    const struct description *d = candidate->problem->description;
    struct plan *plan = &candidate->plan;
    for (int layer = 0; layer < description_all_layers(d); layer++)
        for (int e = 0; e < layer_experts(d, layer); e++)
            if (candidate->homes[expert_slot(d, layer, e)] == DEVICE_HOST)
                plan->holders[expert_slot(d, layer, e)] = HOLDER_DISK;
    candidate_count_host(candidate);
    int64_t room = own_room(candidate), own = 0, cache = 0, largest = 0;
    for (FOR_EACH_UNASSIGNED(candidate)) own += bytes_of(candidate, e);
    if (plan->followers) own = share_out(candidate, room, own);
    if (candidate->offloading && own > room) {
        int64_t min = min_expert_cache(candidate, &largest);
        cache = max64(min64(max64(CACHE_SHORTFALLS * (own - room), MIN_CACHE_EXPERTS * largest), room), min);
    }
    room -= cache;
    for (FOR_EACH_UNASSIGNED(candidate)) {
        if (cache && bytes_of(candidate, e) > room) break;
        room -= bytes_of(candidate, e);
        *holder_of(candidate, e) = HOLDER_STORE;
    }
    plan->device[DEVICE_HOST].staging = cache;
    candidate_count_host(candidate);
}

bool planner_follow(const struct problem *problem, const uint8_t *holders, int rank, int chunk, struct plan *plan,
                    struct error *error) {
    const struct description *d = problem->description;
    struct candidate candidate;
    *plan = (struct plan){0};
    if (!candidate_create(&candidate, problem, error)) return false;
    candidate.plan.follows = true;
    candidate.plan.devices = 1;
    candidate.plan.capacity = follower_capacity(chunk);
    /* Holder 0 means this host's store. So the experts of every other host, rank 0's too, are marked with this host's
     * rank, which is otherwise unused here. */
    for (int64_t slot = 0; slot < expert_slots(d); slot++)
        candidate.plan.holders[slot] = holders[slot] == rank ? HOLDER_STORE : (uint8_t)rank;
    bool ok = layout_allocate(d, &candidate.plan, error);
    if (ok) candidate_count_host(&candidate);
    if (ok && candidate_shortfall(&candidate).kind) {
        candidate_state_shortfall(&candidate, error);
        error_prefix(error, "its share does not fit");
        ok = false;
    }
    *plan = candidate.plan;
    candidate.plan = (struct plan){0};
    candidate_free(&candidate);
    return ok;
}
