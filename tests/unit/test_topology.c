/* Cores, nodes and control groups, from machines that hwloc makes up and from /proc and /sys files written here. */
#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/placement/topology.h"
#include "proto/support/size.h"

#undef fail
#include <cmocka.h>

/* Processors 2c and 2c + 1 are core c. Cores 0 to 3 are node 0's. */
#define TWO_SOCKETS "pack:2 [numa(memory=68719476736)] core:4 pu:2"
#define ONE_SOCKET "pack:1 [numa(memory=68719476736)] core:8 pu:2"

static char root[32];
static struct topology topology;
static struct workers workers;
static struct error error;

static int make_root(void **state) {
    (void)state;
    snprintf(root, sizeof root, "/tmp/kmoe-topology-XXXXXX");
    return !mkdtemp(root);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

static int remove_root(void **state) {
    (void)state;
    topology_free(&topology);
    workers_free(&workers);
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

static void join_service_group(void) {
    put("proc/self/mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                               "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n");
    put("proc/self/cgroup", "0::/system.slice/kmoed.service\n");
}

static void read_machine(const char *synthetic, const char *cpu_list, const char *node_list) {
    hwloc_topology_t machine;
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc(), nodes = hwloc_bitmap_alloc();
    hwloc_bitmap_list_sscanf(cpus, cpu_list);
    hwloc_bitmap_list_sscanf(nodes, node_list);
    assert_int_equal(hwloc_topology_init(&machine), 0);
    assert_int_equal(hwloc_topology_set_synthetic(machine, synthetic), 0);
    assert_int_equal(hwloc_topology_load(machine), 0);
    topology_free(&topology);
    assert_true(topology_read(&topology, machine, cpus, nodes, root, &error));
    hwloc_topology_destroy(machine);
    hwloc_bitmap_free(cpus);
    hwloc_bitmap_free(nodes);
}

static void place(int threads, int shards, int *shard_nodes) {
    workers_free(&workers);
    topology_place_shards(&topology, shards, shard_nodes);
    assert_true(topology_place_workers(&topology, threads, shards, shard_nodes, &workers, &error));
}

static void defaults_are_the_allowed_cores_and_their_nodes(void **state) {
    (void)state;
    static const struct {
        const char *cpus, *nodes;
        int threads, shards;
    } cases[] = {{"0-", "0-", 8, 2}, {"0-7", "0-", 4, 1}, {"0,1,3,15", "0-", 3, 2}, {"0-", "1", 8, 1}};
    for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
        read_machine(TWO_SOCKETS, cases[c].cpus, cases[c].nodes);
        assert_int_equal(topology_default_threads(&topology), cases[c].threads);
        assert_int_equal(topology_default_shards(&topology), cases[c].shards);
    }
}

static void default_threads_follow_the_quota(void **state) {
    (void)state;
    static const struct {
        const char *quota;
        int threads;
    } cases[] = {{"max 100000\n", 8},   {"350000 100000\n", 3}, {"100000 100000\n", 1},
                 {"20000 100000\n", 1}, {"100000 50000\n", 2},  {"6400000 100000\n", 8}};
    join_service_group();
    for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
        put("sys/fs/cgroup/system.slice/cpu.max", cases[c].quota);
        read_machine(ONE_SOCKET, "0-", "0-");
        assert_int_equal(topology_default_threads(&topology), cases[c].threads);
    }
}

static void workers_past_the_quota_are_crowded(void **state) {
    (void)state;
    int node;
    join_service_group();
    put("sys/fs/cgroup/system.slice/kmoed.service/cpu.max", "200000 100000\n");
    read_machine(ONE_SOCKET, "0-", "0-");
    place(2, 1, &node);
    assert_false(workers.crowded);
    assert_int_equal(workers.place[0].cpu, -1);
    place(3, 1, &node);
    assert_true(workers.crowded);
}

static void two_daemons_are_not_pinned_to_one_half_of_a_node(void **state) {
    (void)state;
    int node;
    read_machine(ONE_SOCKET, "0-", "0-");
    place(4, 1, &node);
    assert_int_equal(workers.place[0].cpu, -1);
    place(5, 1, &node);
    assert_int_equal(workers.place[0].cpu, 0);
}

static void workers_take_whole_cores_first_on_their_shards_node(void **state) {
    (void)state;
    read_machine(TWO_SOCKETS, "0-", "0-");
    for (int shards = 2; shards <= 4; shards++)
        for (int threads = shards; threads <= 16; threads++) {
            int shard_nodes[4], served[4] = {0};
            unsigned cpus = 0, cores = 0;
            place(threads, shards, shard_nodes);
            for (const struct worker_place *w = workers.place; w < workers.place + threads; w++) {
                assert_in_range(w->cpu, 0, 15);
                assert_int_equal(w->cpu / 8, shard_nodes[w->shard]);
                cpus |= 1U << w->cpu;
                cores |= 1U << w->cpu / 2;
                served[w->shard]++;
            }
            assert_int_equal(__builtin_popcount(cpus), threads);
            assert_int_equal(__builtin_popcount(cores), threads < 8 ? threads : 8);
            for (int s = 0; s < shards; s++) assert_true(served[s]);
        }
}

static void a_nodes_page_cache_counts_as_available_and_draws_spare_shards(void **state) {
    (void)state;
    put("sys/devices/system/node/node0/meminfo", "Node 0 MemTotal: 67108864 kB\nNode 0 MemFree: 8388608 kB\n");
    put("sys/devices/system/node/node1/meminfo",
        "Node 1 MemFree: 1048576 kB\nNode 1 Active(anon): 9999999 kB\n"
        "Node 1 Active(file): 10485760 kB\nNode 1 Inactive(file): 20971520 kB\n");
    put("proc/meminfo", "MemFree: 9437184 kB\nMemAvailable: 39845888 kB\n");
    read_machine(TWO_SOCKETS, "0-", "0-");
    assert_int_equal(topology.nodes[0].available, 8 * GIB);
    assert_int_equal(topology.nodes[1].available, 31 * GIB);
    assert_int_equal(topology.available, 38 * GIB);
    int shard_nodes[4];
    place(8, 4, shard_nodes);
    assert_memory_equal(shard_nodes, ((int[]){0, 1, 1, 1}), sizeof shard_nodes);
}

static void zfs_cache_above_its_minimum_counts_as_available(void **state) {
    (void)state;
    put("sys/devices/system/node/node0/meminfo", "Node 0 MemTotal: 67108864 kB\nNode 0 MemFree: 4194304 kB\n");
    put("sys/devices/system/node/node1/meminfo", "Node 1 MemTotal: 67108864 kB\nNode 1 MemFree: 46137344 kB\n");
    put("proc/meminfo", "MemAvailable: 49283072 kB\n");
    put("proc/spl/kstat/zfs/arcstats", "9 1 0x01 147 39984 5871234567 912345678901\n"
                                       "name                            type data\n"
                                       "c_min                           4    4294967296\n"
                                       "size                            4    47244640256\n"
                                       "compressed_size                 4    40000000000\n"
                                       "data_size                       4    45097156608\n"
                                       "metadata_size                   4    1073741824\n");
    read_machine(TWO_SOCKETS, "0-", "0-");
    assert_int_equal(topology.nodes[0].available, (4 + 30) * GIB);
    assert_int_equal(topology.nodes[1].available, (44 + 10) * GIB);
    assert_int_equal(topology.available, (47 + 40) * GIB);
}

static void the_tightest_group_limits_memory(void **state) {
    (void)state;
    assert_int_equal(cgroup_read_limits(root).memory_available, INT64_MAX);
    join_service_group();
    put("sys/fs/cgroup/system.slice/kmoed.service/memory.max", "max\n");
    assert_int_equal(cgroup_read_limits(root).memory_available, INT64_MAX);
    put("sys/fs/cgroup/system.slice/kmoed.service/memory.high", "9000\n");
    assert_int_equal(cgroup_read_limits(root).memory_available, 9000);
    put("sys/fs/cgroup/system.slice/memory.max", "10000\n");
    put("sys/fs/cgroup/system.slice/memory.current", "7000\n");
    put("sys/fs/cgroup/system.slice/memory.stat", "anon 2000\nshmem 2000\ninactive_file 1000\nactive_file 2000\n");
    assert_int_equal(cgroup_read_limits(root).memory_available, 6000);
    assert_int_equal(cgroup_read_limits(root).memory_limit, 10000);
}

static void a_container_under_version_1_has_its_own_group_at_the_top(void **state) {
    (void)state;
    put("proc/self/mountinfo", "40 30 0:31 /docker/a1 /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
                               "41 30 0:32 /docker/a1 /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
                               "42 30 0:33 /docker/a1 /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
    put("proc/self/cgroup", "5:cpuset:/other\n4:memory:/docker/a1\n3:cpu,cpuacct:/docker/a1\n");
    put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    read_machine(ONE_SOCKET, "0-", "0-");
    assert_int_equal(topology.cgroup.memory_available, INT64_MAX);
    assert_int_equal(topology_default_threads(&topology), 8);
    put("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
    put("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
    put("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 2000\n");
    put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "400000\n");
    read_machine(ONE_SOCKET, "0-", "0-");
    assert_int_equal(topology.cgroup.memory_available, 7000);
    assert_int_equal(topology_default_threads(&topology), 4);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, make_root, remove_root)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(defaults_are_the_allowed_cores_and_their_nodes),
        TEST(default_threads_follow_the_quota),
        TEST(workers_past_the_quota_are_crowded),
        TEST(two_daemons_are_not_pinned_to_one_half_of_a_node),
        TEST(workers_take_whole_cores_first_on_their_shards_node),
        TEST(a_nodes_page_cache_counts_as_available_and_draws_spare_shards),
        TEST(zfs_cache_above_its_minimum_counts_as_available),
        TEST(the_tightest_group_limits_memory),
        TEST(a_container_under_version_1_has_its_own_group_at_the_top),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
