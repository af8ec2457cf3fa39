/* Reads how Open MPI has started this process, and undoes the binding that nobody asked for. */
#include "daemon/cluster/launch.h"

#include <fnmatch.h>
#include <hwloc.h>
#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/support/kernel_files.h"

static int number(const char *name, int fallback) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : fallback;
}

/* Open MPI 4 passes each of its options that choose cores on in a variable. */
static bool variables_choose_cores(void) {
    static const char *const choices[] = {"OMPI_MCA_hwloc_base_binding_policy",
                                          "OMPI_MCA_hwloc_base_bind_to_core",
                                          "OMPI_MCA_hwloc_base_bind_to_socket",
                                          "OMPI_MCA_hwloc_base_cpu_set",
                                          "OMPI_MCA_hwloc_base_cpu_list",
                                          "OMPI_MCA_rmaps_base_cpus_per_rank",
                                          "OMPI_MCA_orte_rankfile"};
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++)
        if (getenv(choices[i])) return true;
    const char *mapping = getenv("OMPI_MCA_rmaps_base_mapping_policy");
    return mapping && strcasestr(mapping, "pe=");
}

/* Whether a part of /proc/PID/NAME, which `separator` ends, matches one of the patterns. */
static bool process_file_matches(pid_t pid, const char *name, char separator, const char *const *patterns) {
    char folder[32], *part = NULL;
    snprintf(folder, sizeof folder, "/proc/%d", pid);
    FILE *file = kernel_file_open(folder, name);
    bool found = false;
    for (size_t size = 0; file && !found && getdelim(&part, &size, separator, file) > 0;)
        for (const char *const *pattern = patterns; *pattern; pattern++)
            found |= fnmatch(*pattern, part, FNM_CASEFOLD) == 0;
    free(part);
    if (file) fclose(file);
    return found;
}

/* The ancestor that is mpirun, or its daemon on another host; 0 if there is none. */
static pid_t find_launcher(void) {
    static const char *const names[] = {"mpirun*", "mpiexec*", "[op]rterun\n", "[op]rted\n", "prte\n", NULL};
    pid_t pid = getppid();
    while (pid && !process_file_matches(pid, "comm", '\n', names)) {
        char folder[32];
        snprintf(folder, sizeof folder, "/proc/%d", pid);
        pid = (pid_t)kernel_file_number(folder, "status", "PPid:", 0);
    }
    return pid;
}

/* Open MPI 5 passes no such variable, and only mpirun itself has the options. */
static bool arguments_choose_cores(pid_t launcher) {
    static const char *const choices[] = {"-*bind-to*",   "-*cpu-set*", "-*cpu-list*",
                                          "-*cpus-per-*", "*rankfile*", "*_binding_policy",
                                          "*:pe=*",       "*pe-list=*", NULL};
    return process_file_matches(launcher, "cmdline", '\0', choices);
}

/* Unless it is told otherwise, mpirun binds each of two ranks to one core, and each of more to one node or socket. */
static bool binding_may_be_default(void) {
    static const hwloc_obj_type_t types[] = {HWLOC_OBJ_PU, HWLOC_OBJ_CORE, HWLOC_OBJ_NUMANODE, HWLOC_OBJ_PACKAGE};
    hwloc_topology_t machine;
    if (hwloc_topology_init(&machine) != 0) return true;
    hwloc_bitmap_t bound = hwloc_bitmap_alloc();
    bool found = !bound || hwloc_topology_load(machine) || hwloc_get_cpubind(machine, bound, HWLOC_CPUBIND_THREAD);
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        for (hwloc_obj_t part = NULL; !found && (part = hwloc_get_next_obj_by_type(machine, types[i], part));)
            found = hwloc_bitmap_isequal(part->cpuset, bound);
    hwloc_bitmap_free(bound);
    hwloc_topology_destroy(machine);
    return found;
}

/* Takes the cores that mpirun itself was given. */
static void unbind(void) {
    bool version_5 = getenv("PRTE_LAUNCHED");
    if ((!version_5 && !getenv("OMPI_MCA_orte_bound_at_launch")) || variables_choose_cores()) return;
    pid_t launcher = find_launcher();
    if (version_5 && (arguments_choose_cores(launcher) || !binding_may_be_default())) return;
    cpu_set_t given;
    if (!launcher || sched_getaffinity(launcher, sizeof given, &given) != 0) memset(&given, 0xFF, sizeof given);
    sched_setaffinity(0, sizeof given, &given);
}

struct launch launch_discover(void) {
    struct launch launch = {number("OMPI_COMM_WORLD_RANK", 0), number("OMPI_COMM_WORLD_SIZE", 1),
                            number("OMPI_COMM_WORLD_LOCAL_SIZE", 1) - 1};
    if (!launch.neighbours) unbind();
    return launch;
}
