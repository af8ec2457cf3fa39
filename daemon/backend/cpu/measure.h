/* Times the CPU's matmuls, before there is a plan or a model. */
#pragma once

#include "daemon/placement/placement.h"
#include "kernels/cpu/dispatch.h"

/* Sets `ram`, and `cpu` for the types that are marked, in about a tenth of a second for each. `disturbed` tells whether
 * other programs were at work meanwhile. The calling thread keeps its affinity. */
bool cpu_measure_rates(const struct host_threads *host, const struct cpu_kernels *kernels,
                       const bool types[TYPE_ID_LIMIT], struct rates *rates, bool *disturbed, struct error *error);
