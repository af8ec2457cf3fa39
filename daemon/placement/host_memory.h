/* What the host's memory holds beside a plan's own parts, and on which NUMA nodes. */
#pragma once

#include "daemon/placement/planner.h"

/* The bytes that are available on the nodes that have shards. */
int64_t host_memory_of_shards(const struct problem *problem);

/* The part of `room` that weights can take, if the driver's tables for pinning them are to fit too. */
int64_t host_memory_for_pinned(const struct plan *plan, int64_t room);

/* For a plan that fits: sets `pinned`, `cache_ram` and each shard's `spare`, and counts the driver's tables as host
 * overhead. */
void host_memory_finish(const struct problem *problem, struct plan *plan);
