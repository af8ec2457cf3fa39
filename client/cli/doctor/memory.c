/* kmoe doctor on memory: how much there is, its NUMA nodes, and huge pages. */
#include <errno.h>
#include <linux/mempolicy.h>
#include <linux/mman.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/cli/doctor/findings.h"
#include "proto/support/cgroup.h"
#include "proto/support/size.h"
#include "proto/support/zfs.h"

#define NODES "sys/devices/system/node"
#define HUGE "sys/kernel/mm/transparent_hugepage"
#define HUGE_PAGE (2 * MIB)
enum { MAX_NODES = 1024 };

static int64_t meminfo(const struct doctor *doctor, const char *key) {
    return read_number(doctor, "proc/meminfo", key, 0) * KIB;
}

static void check_amount(struct doctor *doctor) {
    int64_t total = meminfo(doctor, "MemTotal:"),
            available = meminfo(doctor, "MemAvailable:") + zfs_reclaimable_bytes(doctor->root);
    struct cgroup_limits limits = cgroup_read_limits(doctor->root);
    if (limits.memory_limit < total && limits.memory_available < available) {
        finding(doctor, VERDICT_NOTE, "memory",
                "%s available within the control group's limit of %s; the machine has %s. For a larger model, raise "
                "MemoryMax= in the unit, or for a container",
                size_format(limits.memory_available).text, size_format(limits.memory_limit).text,
                size_format(total).text);
        remedy("docker update --memory %lldm --memory-swap -1 CONTAINER", (long long)(total / MIB));
    } else {
        finding(doctor, VERDICT_OK, "memory", "%s available of %s; \"kmoed --model PATH --plan\" says if a model fits",
                size_format(available).text, size_format(total).text);
    }
}

/* Of the nodes that have processors, since each of those gets a shard. */
struct nodes {
    int count, without_memory;
    int smallest, largest;
    int64_t min, max; /* bytes, among those with memory */
};

static struct nodes survey_nodes(const struct doctor *doctor) {
    struct nodes nodes = {.min = INT64_MAX};
    for (int node = 0; node < MAX_NODES; node++) {
        if (!*read_line(doctor, path_of(NODES "/node%d/cpulist", node).text, "").text) continue;
        int64_t bytes = read_number(doctor, path_of(NODES "/node%d/meminfo", node).text, "MemTotal:", 0) * KIB;
        nodes.count++;
        nodes.without_memory += !bytes;
        if (bytes && bytes < nodes.min) nodes.min = bytes, nodes.smallest = node;
        if (bytes > nodes.max) nodes.max = bytes, nodes.largest = node;
    }
    return nodes;
}

static void check_binding(struct doctor *doctor) {
    if (doctor->live && syscall(SYS_mbind, 0, 0, MPOL_DEFAULT, NULL, 0, 0) && errno == EPERM) {
        finding(doctor, VERDICT_CHANGE, "NUMA", "mbind is forbidden, so kmoed cannot bind each shard to its node");
        remedy("docker run --cap-add SYS_NICE ...");
    }
    if (read_number(doctor, "proc/sys/kernel/numa_balancing", NULL, 0) & 1) {
        finding(doctor, VERDICT_CHANGE, "NUMA",
                "automatic balancing is on. The weights are bound, but it faults and moves the pages of the KV cache, "
                "which threads on all nodes read");
        remedy("sudo sysctl kernel.numa_balancing=0");
    }
}

static void check_nodes(struct doctor *doctor) {
    struct nodes nodes = survey_nodes(doctor);
    if (nodes.count <= 1) {
        finding(doctor, VERDICT_OK, "NUMA", "one node");
        return;
    }
    if (nodes.without_memory) {
        finding(doctor, VERDICT_CHANGE, "NUMA",
                "%d of %d nodes have cores but no memory, so those cores read another node's. Spread the modules over "
                "all channels, or set fewer nodes for each socket in the firmware; this shows the slots",
                nodes.without_memory, nodes.count);
        remedy("sudo dmidecode --type memory");
    } else if (nodes.min < nodes.max / 10 * 9) {
        finding(doctor, VERDICT_CHANGE, "NUMA",
                "node %d has %s and node %d has %s. Weights beyond %s are read across nodes, which is slower. Give the "
                "nodes the same modules; this shows the slots",
                nodes.smallest, size_format(nodes.min).text, nodes.largest, size_format(nodes.max).text,
                size_format(nodes.min * nodes.count).text);
        remedy("sudo dmidecode --type memory");
    } else {
        finding(doctor, VERDICT_OK, "NUMA", "%d nodes of %s, each with a shard of the weights", nodes.count,
                size_format(nodes.min).text);
    }
    check_binding(doctor);
}

/* As daemon/store does it, for one page of a memfd. Returns 0 or an errno. */
static int try_collapse(void) {
    int file = memfd_create("kmoe-doctor", MFD_CLOEXEC);
    char *range = mmap(NULL, 2 * HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *page = range + -(uintptr_t)range % HUGE_PAGE;
    bool mapped = file >= 0 && range != MAP_FAILED && !ftruncate(file, HUGE_PAGE) &&
                  mmap(page, HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED;
    if (mapped) *(volatile char *)page = 0;
    int cause = mapped && !madvise(page, HUGE_PAGE, MADV_COLLAPSE) ? 0 : errno;
    if (range != MAP_FAILED) munmap(range, 2 * HUGE_PAGE);
    if (file >= 0) close(file);
    return cause == EAGAIN ? 0 : cause;
}

static void check_huge_weights(struct doctor *doctor) {
    struct file_line release = read_line(doctor, "proc/sys/kernel/osrelease", ""),
                     shared = read_line(doctor, HUGE "/shmem_enabled", "");
    bool denied = has_word(shared.text, "[deny]");
    bool on_advice = *shared.text && !denied && !has_word(shared.text, "[never]");
    int cause = doctor->live ? try_collapse() : denied || strverscmp(release.text, "6.1") < 0 ? EINVAL : 0;
    if (!cause || (cause == EINVAL && on_advice)) {
        finding(doctor, VERDICT_OK, "huge pages", "the weights get them");
    } else if (cause == EINVAL) {
        finding(doctor, VERDICT_CHANGE, "huge pages", "the weights get none, which slows decoding: Linux %s %s",
                release.text, denied ? "denies them to shared memory" : "refuses MADV_COLLAPSE, which came in 6.1");
        remedy("echo advise | sudo tee /" HUGE "/shmem_enabled");
    } else {
        finding(doctor, VERDICT_CHANGE, "huge pages", "none could be had just now (%s); free memory may be fragmented",
                strerror(cause));
        remedy("sudo sysctl vm.drop_caches=1 vm.compact_memory=1");
    }
}

static void check_huge_pages(struct doctor *doctor) {
    struct file_line mode = read_line(doctor, HUGE "/enabled", "");
    if (!*mode.text) {
        finding(
            doctor, VERDICT_NOTE, "huge pages",
            "this kernel has no transparent huge pages, which slows decoding; they need CONFIG_TRANSPARENT_HUGEPAGE");
    } else {
        check_huge_weights(doctor);
    }
    if (has_word(mode.text, "[never]")) {
        finding(doctor, VERDICT_CHANGE, "huge pages",
                "the KV cache and the activations get none, which slows attention");
        remedy("echo madvise | sudo tee /" HUGE "/enabled");
    }
    int64_t idle = read_number(doctor, "proc/meminfo", "HugePages_Free:", 0) * meminfo(doctor, "Hugepagesize:");
    if (idle < GIB) return;
    finding(doctor, VERDICT_CHANGE, "huge pages",
            "%s is reserved for hugetlbfs and unused, and kmoed cannot take it. Unless another program needs it",
            size_format(idle).text);
    remedy("sudo sysctl vm.nr_hugepages=0");
}

void check_memory(struct doctor *doctor) {
    check_amount(doctor);
    check_nodes(doctor);
    check_huge_pages(doctor);
}
