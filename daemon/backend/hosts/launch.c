/* Reads what Open MPI puts in the environment. */
#include "daemon/backend/hosts/launch.h"

#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static int number(const char *name, int fallback) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : fallback;
}

/* Open MPI passes each of its options that choose cores on in a variable. */
static bool cores_were_chosen(void) {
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

/* Unless it is told otherwise, mpirun binds each of two ranks to one core, and each of more to one socket. */
static void unbind(void) {
    if (!getenv("OMPI_MCA_orte_bound_at_launch") || cores_were_chosen()) return;
    cpu_set_t all;
    memset(&all, 0xFF, sizeof all);
    sched_setaffinity(0, sizeof all, &all);
}

struct launch launch_discover(void) {
    struct launch launch = {number("OMPI_COMM_WORLD_RANK", 0), number("OMPI_COMM_WORLD_SIZE", 1),
                            number("OMPI_COMM_WORLD_LOCAL_SIZE", 1) - 1};
    if (!launch.neighbours) unbind();
    return launch;
}
