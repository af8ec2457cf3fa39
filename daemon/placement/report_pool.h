/* A GPU's pool, for the plan's reports. */
#pragma once

#include <stddef.h>

#include "daemon/placement/plan.h"

struct pool_report {
    int64_t cached_experts; /* while no KV page is in use */
    int64_t kv_tokens;      /* that VRAM holds at most */
    /* With one sequence of the whole context. */
    int64_t displaced_experts, kv_in_ram;
};

struct pool_report report_pool(const struct plan *plan, const struct description *description, int gpu);

/* The same as a sentence. False if the GPU's KV cache takes nothing from the pool. */
bool report_pool_line(const struct plan *plan, const struct description *description, int gpu, char *line, size_t size);
