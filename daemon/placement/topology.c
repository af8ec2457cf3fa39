/* Reads the machine's nodes, cores and available memory, through hwloc and libnuma. */
#include "daemon/placement/topology.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <numa.h>
#include <numaif.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "proto/support/kernel_files.h"
#include "proto/support/zfs.h"

/* libnuma's numa_node_size64 gives free pages only, and after one download nearly all of a node is page cache. `used`
 * is the rest of the node. */
static int64_t node_available(const char *root, const struct hwloc_obj *node, int64_t *used) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/sys/devices/system/node/node%u", root, node->os_index);
    int64_t kibibytes = kernel_file_number(folder, "meminfo", "MemFree:", -1);
    *used = 0;
    if (kibibytes < 0)
        return node->attr->numanode.local_memory ? (int64_t)node->attr->numanode.local_memory : INT64_MAX / 4096;
    static const char *const reclaimable[] = {"Active(file):", "Inactive(file):", "SReclaimable:"};
    for (size_t i = 0; i < sizeof reclaimable / sizeof *reclaimable; i++)
        kibibytes += kernel_file_number(folder, "meminfo", reclaimable[i], 0);
    *used = MAX(kernel_file_number(folder, "meminfo", "MemTotal:", 0) - kibibytes, 0) * 1024;
    return kibibytes * 1024;
}

/* ZFS does not say on which nodes its cache is, so that is taken to be the same part of what each has in use. */
static void read_nodes(struct topology *topology, hwloc_topology_t machine, hwloc_const_nodeset_t allowed,
                       const char *root) {
    hwloc_obj_t node = NULL;
    int64_t arc = zfs_reclaimable_bytes(root), used, all_used = 0;
    while (arc && (node = hwloc_get_next_obj_by_type(machine, HWLOC_OBJ_NUMANODE, node))) {
        node_available(root, node, &used);
        all_used += used;
    }
    while ((node = hwloc_get_next_obj_by_type(machine, HWLOC_OBJ_NUMANODE, node))) {
        int64_t available = node_available(root, node, &used);
        available += llround((double)used * fmin((double)arc / (double)MAX(all_used, 1), 1));
        if (!hwloc_bitmap_isset(allowed, node->os_index) || !available) continue;
        topology->nodes[topology->node_count++] = (struct numa_node){.id = (int)node->os_index, .available = available};
        topology->available += available;
    }
    int64_t kibibytes = kernel_file_number(root, "proc/meminfo", "MemAvailable:", -1);
    if (kibibytes >= 0) topology->available = MIN(topology->available, kibibytes * 1024 + arc);
}

/* Memory expanders and on-package memory claim the processors of ordinary nodes too: the narrowest claim wins, then
 * the first. A processor whose own node has no usable memory goes with the first node. */
static int nearest_node(const struct topology *topology, hwloc_topology_t machine, unsigned cpu) {
    int nearest = 0, narrowest = INT_MAX;
    for (int n = 0; n < topology->node_count; n++) {
        hwloc_const_cpuset_t cpus = hwloc_get_numanode_obj_by_os_index(machine, topology->nodes[n].id)->cpuset;
        if (!hwloc_bitmap_isset(cpus, cpu) || hwloc_bitmap_weight(cpus) >= narrowest) continue;
        narrowest = hwloc_bitmap_weight(cpus);
        nearest = n;
    }
    return nearest;
}

static int compare_processors(const void *left, const void *right) {
    const struct processor *a = left, *b = right;
    if (a->sibling != b->sibling) return a->sibling - b->sibling;
    if (a->speed != b->speed) return b->speed - a->speed;
    return a->rank != b->rank ? a->rank - b->rank : a->node - b->node;
}

static void read_processors(struct topology *topology, hwloc_topology_t machine, hwloc_const_cpuset_t allowed) {
    hwloc_obj_t unit = NULL, last_core = NULL;
    int sibling = 0;
    while ((unit = hwloc_get_next_obj_by_type(machine, HWLOC_OBJ_PU, unit))) {
        if (!hwloc_bitmap_isset(allowed, unit->os_index)) continue;
        hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(machine, HWLOC_OBJ_CORE, unit);
        sibling = core && core == last_core ? sibling + 1 : 0;
        last_core = core;
        struct processor processor = {
            .cpu = (int)unit->os_index,
            .node = nearest_node(topology, machine, unit->os_index),
            .sibling = sibling,
            .speed = hwloc_cpukinds_get_by_cpuset(machine, unit->cpuset, 0), /* kinds rise in performance */
        };
        for (int p = 0; p < topology->processor_count; p++) {
            const struct processor *other = &topology->processors[p];
            processor.rank +=
                other->node == processor.node && other->sibling == sibling && other->speed == processor.speed;
        }
        topology->processors[topology->processor_count++] = processor;
        topology->nodes[processor.node].cores += !sibling;
        topology->cores += !sibling;
    }
    qsort(topology->processors, topology->processor_count, sizeof *topology->processors, compare_processors);
}

bool topology_read(struct topology *topology, hwloc_topology_t machine, hwloc_const_cpuset_t cpus,
                   hwloc_const_nodeset_t nodes, const char *root, struct error *error) {
    *topology = (struct topology){
        .nodes = calloc(hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_NUMANODE), sizeof *topology->nodes),
        .processors = calloc(hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_PU), sizeof *topology->processors),
        .cgroup = cgroup_read_limits(root),
    };
    hwloc_obj_t package = hwloc_get_obj_by_type(machine, HWLOC_OBJ_PACKAGE, 0);
    const char *name = package ? hwloc_obj_get_info_by_name(package, "CPUModel") : NULL;
    snprintf(topology->processor_name, sizeof topology->processor_name, "%s", name ? name : "an unnamed CPU");
    bool allocated = topology->nodes && topology->processors;
    if (allocated) read_nodes(topology, machine, nodes, root);
    if (topology->node_count) read_processors(topology, machine, cpus);
    if (topology->cores) return true;
    topology_free(topology);
    if (!allocated) return fail_memory(error);
    return fail(error, "found no processor or no memory that this process may use; check its cpuset and affinity");
}

/* Keeps to the nodes of `numactl --membind`. Where the policy cannot be read, there is none. */
static void keep_bound_nodes(hwloc_nodeset_t nodes) {
    int policy = MPOL_DEFAULT;
    if (numa_available() < 0 || get_mempolicy(&policy, NULL, 0, NULL, 0) != 0 || policy != MPOL_BIND) return;
    struct bitmask *bound = numa_get_membind();
    for (int node = 0; node <= numa_max_node(); node++)
        if (!numa_bitmask_isbitset(bound, node)) hwloc_bitmap_clr(nodes, node);
    numa_bitmask_free(bound);
}

bool topology_discover(struct topology *topology, struct error *error) {
    hwloc_topology_t machine = NULL;
    if (hwloc_topology_init(&machine) != 0) return fail_memory(error);
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc_full(), nodes = hwloc_bitmap_alloc_full();
    bool ok = (cpus && nodes) || fail_memory(error);
    if (ok && hwloc_topology_load(machine) != 0)
        ok = fail(error, "cannot read this machine's topology: %s; is /sys mounted?", strerror(errno));
    if (ok) {
        if (hwloc_get_cpubind(machine, cpus, HWLOC_CPUBIND_THREAD) != 0) hwloc_bitmap_fill(cpus);
        keep_bound_nodes(nodes);
        ok = topology_read(topology, machine, cpus, nodes, "", error);
    }
    hwloc_bitmap_free(cpus);
    hwloc_bitmap_free(nodes);
    hwloc_topology_destroy(machine);
    return ok;
}

void topology_free(struct topology *topology) {
    free(topology->nodes);
    free(topology->processors);
    *topology = (struct topology){0};
}
