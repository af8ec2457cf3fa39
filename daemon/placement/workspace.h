/* The memory that a forward pass needs beside the weights. The planner counts it and the backends take it. */
#pragma once

#include "daemon/placement/plan.h"

/* One layer's cache, at 2 bytes a value. */
static inline int64_t workspace_cache_bytes(const struct description *description, const struct capacity *capacity) {
    return (int64_t)capacity->pages * PAGE_TOKENS * description_cache_width(description) * 2;
}

int64_t workspace_host_bytes(const struct description *description, const struct capacity *capacity, int shards,
                             int threads, int gpus);
int64_t workspace_gpu_bytes(const struct description *description, const struct capacity *capacity);
