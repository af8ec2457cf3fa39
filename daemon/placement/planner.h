/* The planner: a function of a model, budgets and options, which looks at no machine. */
#pragma once

#include "daemon/placement/pins.h"
#include "daemon/placement/placement.h"
#include "daemon/placement/topology.h"

struct gpu_budget {
    int64_t supply, overhead;
};

struct problem {
    const struct description *description;
    const struct backend_sizing *backends;
    const struct placement_options *options; /* for the capacity and --ram */
    const struct pins *pins;
    const uint64_t *expert_counts; /* [layers][experts], or NULL */
    const struct topology *topology;
    bool simulated_host; /* only --ram limits the host, whatever the topology says */
    int threads, shards;
    const int *shard_nodes; /* [shards], indices in topology.nodes */
    int gpus;
    struct gpu_budget gpu[MAX_GPUS];
    const struct rates *rates; /* NULL for those that are assumed */
    int64_t held_bytes;        /* the size of a store that an earlier daemon has left; 0 for none */
    int64_t sizing_memory;     /* as in placement_request */
    int followers;
    const struct host_offer *offers; /* by rank, from 1 */
    bool offloading;                 /* experts may stay on disk */
    bool may_drop_mtp;               /* if this does not fit, the model is planned again without its MTP layer */
};

/* Fails if the model does not fit, and `plan` is then the nearest one; after any other failure, plan.placed is NULL.
 * The caller calls plan_free either way. */
bool planner_solve(const struct problem *problem, struct plan *plan, struct error *error);

/* As placement_follow. The caller calls plan_free either way. */
bool planner_follow(const struct problem *problem, const uint8_t *holders, int rank, int chunk, struct plan *plan,
                    struct error *error);

/* The memory that this host may take in all. */
int64_t planner_host_memory(const struct problem *problem);

/* The default context, unless memory is short or to spare. */
int planner_base_context(const struct description *description);

static inline int64_t device_total(const struct device_plan *device) {
    return device_weights(device) + device->cache + device->workspace + device->staging + device->overhead;
}
