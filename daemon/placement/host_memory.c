/* Counts the GPU driver's tables in host memory, and shares the store among NUMA nodes of unequal sizes. */
#include "daemon/placement/host_memory.h"

#include <math.h>

#include "daemon/placement/layout.h"

/* NVIDIA's driver keeps arrays with an entry for each pinned 4 KiB, in huge pages too: the pages, their physical
 * addresses, and each GPU's DMA addresses. */
enum { DRIVER_PAGE = 4096, TABLE_BYTES = 48, TABLE_BYTES_FOR_GPU = 16 };

/* A node is filled further than this only if all are. */
static const double MAX_NODE_FILL = 31.0 / 32;

static int shards_on_node(const struct problem *problem, int node) {
    int shards = 0;
    for (int s = 0; s < problem->shards; s++) shards += problem->shard_nodes[s] == node;
    return shards;
}

int64_t host_memory_of_shards(const struct problem *problem) {
    const struct topology *topology = problem->topology;
    if (topology->node_count == 1) return INT64_MAX;
    int64_t bytes = 0;
    for (int n = 0; n < topology->node_count; n++)
        bytes += shards_on_node(problem, n) ? topology->nodes[n].available : 0;
    return bytes;
}

static int64_t table_bytes_for_page(const struct plan *plan) {
    return plan_streams(plan) ? TABLE_BYTES + TABLE_BYTES_FOR_GPU * (plan->devices - 1) : 0;
}

int64_t host_memory_for_pinned(const struct plan *plan, int64_t room) {
    return room - room / (DRIVER_PAGE + table_bytes_for_page(plan)) * table_bytes_for_page(plan);
}

static int64_t real_memory(const struct problem *problem) {
    return min64(problem->topology->available, problem->topology->cgroup.memory_available);
}

/* Where the tables for all of the store do not fit, its end stays unpinned, and streams through the ring. */
static void count_tables(const struct problem *problem, struct plan *plan) {
    struct device_plan *host = &plan->device[DEVICE_HOST];
    int64_t each = table_bytes_for_page(plan), memory = INT64_MAX;
    if (!each) return;
    if (!problem->simulated_host) memory = real_memory(problem);
    int64_t pages = min64(max64(memory - device_total(host), 0) / each, host->weights / DRIVER_PAGE);
    plan->pinned = pages * DRIVER_PAGE / SHARD_UNIT * SHARD_UNIT;
    int64_t tables = plan->pinned / DRIVER_PAGE * each;
    host->overhead += tables;
    host->supply += min64(tables, memory - host->supply); /* --ram bounds the weights alone */
}

/* Shards stay equal, so that all cores have as much to do. What a small node cannot hold is read from the others. */
static void count_spare(const struct problem *problem, struct plan *plan) {
    if (problem->simulated_host || problem->topology->node_count == 1) return;
    double fill =
        fmax(MAX_NODE_FILL, (double)plan->device[DEVICE_HOST].weights / (double)host_memory_of_shards(problem));
    for (int s = 0; s < plan->shards; s++) {
        int node = problem->shard_nodes[s];
        double room = fill * (double)problem->topology->nodes[node].available / shards_on_node(problem, node);
        plan->shard[s].spare = round_up((int64_t)room, SHARD_UNIT) - plan->shard[s].size;
    }
}

/* --ram bounds the weights alone, so it counts only where it describes a simulated host. */
static void size_ram_tier(const struct problem *problem, struct plan *plan) {
    const struct device_plan *host = &plan->device[DEVICE_HOST];
    int64_t asked = problem->options->cache_ram, memory = problem->simulated_host ? host->supply : real_memory(problem);
    int64_t spare = max64(memory - device_total(host), 0) / SHARD_UNIT * SHARD_UNIT;
    plan->cache_ram = asked ? min64(max64(asked, 0), spare) : spare / 2;
}

void host_memory_finish(const struct problem *problem, struct plan *plan) {
    count_tables(problem, plan);
    count_spare(problem, plan);
    size_ram_tier(problem, plan);
}
