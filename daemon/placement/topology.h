/* The processors and the memory that this process may use. */
#pragma once

#include <hwloc.h>

#include "daemon/placement/workers.h"
#include "proto/support/cgroup.h"
#include "proto/support/error.h"

struct numa_node {
    int id;            /* as the operating system numbers it */
    int cores;         /* usable ones */
    int64_t available; /* bytes that are free or hold only page cache or ZFS's */
};

struct processor {
    int cpu;     /* as the operating system numbers it */
    int node;    /* index in topology.nodes */
    int sibling; /* 0 for the first usable hardware thread of its core */
    int speed;   /* higher on performance cores */
    int rank;    /* among its node's processors of the same sibling number and speed */
};

struct topology {
    int node_count;
    struct numa_node *nodes; /* those that have memory; at least one */
    int processor_count;
    struct processor *processors; /* best first: whole cores, fast ones before slow ones, the nodes taking turns */
    char processor_name[128];
    int cores;
    int64_t available; /* bytes, on all nodes and before the control group's limit */
    struct cgroup_limits cgroup;
};

/* This machine, within the calling thread's affinity and memory binding. */
bool topology_discover(struct topology *topology, struct error *error);

/* From a loaded hwloc topology and the files under `root`, within the given processors and nodes. */
bool topology_read(struct topology *topology, hwloc_topology_t machine, hwloc_const_cpuset_t cpus,
                   hwloc_const_nodeset_t nodes, const char *root, struct error *error);
void topology_free(struct topology *topology);

/* The physical cores that affinity and the quota allow. */
int topology_default_threads(const struct topology *topology);

/* One for each node with usable cores. */
int topology_default_shards(const struct topology *topology);

/* Gives each shard a node: shard_nodes [shards] are indices in topology.nodes. */
void topology_place_shards(const struct topology *topology, int shards, int *shard_nodes);

bool topology_place_workers(const struct topology *topology, int threads, int shards, const int *shard_nodes,
                            struct workers *workers, struct error *error);
