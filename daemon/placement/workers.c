/* Puts shards on nodes, and worker threads on processors and shards. */
#include "daemon/placement/workers.h"

#include <math.h>
#include <stdlib.h>

#include "daemon/placement/topology.h"

/* Rounded down: a worker that is throttled holds up all the others at the next barrier. */
static int within_quota(const struct topology *topology, int threads) {
    return (int)fmax(1, fmin(threads, topology->cgroup.processors));
}

int topology_default_threads(const struct topology *topology) {
    return within_quota(topology, topology->cores);
}

int topology_default_shards(const struct topology *topology) {
    int shards = 0;
    for (int n = 0; n < topology->node_count; n++) shards += topology->nodes[n].cores > 0;
    return shards;
}

/* The node that would have the most memory for each of its shards, if it took one more. */
static int roomiest_node(const struct topology *topology, const int *shard_nodes, int placed) {
    int best = 0;
    int64_t max = -1;
    for (int n = 0; n < topology->node_count; n++) {
        int held = 0;
        for (int s = 0; s < placed; s++) held += shard_nodes[s] == n;
        int64_t each = topology->nodes[n].available / (held + 1);
        if (!topology->nodes[n].cores || each <= max) continue;
        max = each;
        best = n;
    }
    return best;
}

void topology_place_shards(const struct topology *topology, int shards, int *shard_nodes) {
    int placed = 0;
    if (shards >= topology_default_shards(topology))
        for (int n = 0; n < topology->node_count; n++)
            if (topology->nodes[n].cores) shard_nodes[placed++] = n;
    for (; placed < shards; placed++) shard_nodes[placed] = roomiest_node(topology, shard_nodes, placed);
}

enum { ANY_NODE = -1 };

/* Takes the best free processor of a node; NULL if there is none. */
static const struct processor *take_processor(const struct topology *topology, bool *taken, int node) {
    for (int p = 0; p < topology->processor_count; p++) {
        if (taken[p] || (node != ANY_NODE && topology->processors[p].node != node)) continue;
        taken[p] = true;
        return &topology->processors[p];
    }
    return NULL;
}

/* The shard with the fewest workers on a node, or on any node if that one has no shard. */
static int neediest_shard(int shards, const int *shard_nodes, const int *served, int node) {
    int local = -1, any = 0;
    for (int s = 0; s < shards; s++) {
        if (served[s] < served[any]) any = s;
        if (shard_nodes[s] == node && (local < 0 || served[s] < served[local])) local = s;
    }
    return local >= 0 ? local : any;
}

/* Under a quota that is a part of the machine, or with room for a second daemon, others would pin to the very same
 * first cores. With one node there is no locality to keep, so the kernel chooses. */
static bool should_pin(const struct topology *topology, int threads) {
    if (threads > topology->processor_count) return false;
    if (topology_default_shards(topology) > 1) return true;
    return topology_default_threads(topology) == topology->cores && 2 * threads > topology->cores;
}

bool topology_place_workers(const struct topology *topology, int threads, int shards, const int *shard_nodes,
                            struct workers *workers, struct error *error) {
    *workers = (struct workers){
        .count = threads,
        .place = calloc(threads, sizeof *workers->place),
        .crowded = threads > within_quota(topology, topology->processor_count),
        .spare = (int)fmax(0, within_quota(topology, topology->processor_count) - threads),
    };
    bool *taken = calloc(topology->processor_count, sizeof *taken);
    int *served = calloc(shards, sizeof *served);
    bool ok = workers->place && taken && served, pin = should_pin(topology, threads);
    for (int w = 0; ok && w < threads; w++) {
        const struct processor *processor = take_processor(topology, taken, w < shards ? shard_nodes[w] : ANY_NODE);
        int shard =
            w < shards ? w : neediest_shard(shards, shard_nodes, served, processor ? processor->node : ANY_NODE);
        workers->place[w] = (struct worker_place){.cpu = pin && processor ? processor->cpu : -1, .shard = shard};
        served[shard]++;
    }
    free(taken);
    free(served);
    if (!ok) workers_free(workers);
    return ok || fail_memory(error);
}

void workers_free(struct workers *workers) {
    free(workers->place);
    *workers = (struct workers){0};
}
