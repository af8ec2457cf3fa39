/* What a GPU's pool holds, and what a long context costs there. */
#include <inttypes.h>
#include <stdio.h>

#include "daemon/placement/layout.h"
#include "daemon/placement/report_pool.h"
#include "proto/support/size.h"

struct pool_report report_pool(const struct plan *plan, const struct description *d, int gpu) {
    struct pool_report report = {.kv_tokens = plan_kv_tokens_in_vram(plan, gpu)};
    int64_t context = round_up(plan->capacity.context, PAGE_TOKENS);
    for (int layer = 0; layer < description_all_layers(d); layer++)
        for (int e = 0; e < layer_experts(d, layer); e++) {
            if (plan_cached_expert(plan, d, layer, e).gpu != gpu) continue;
            report.cached_experts++;
            report.displaced_experts += plan_expert_device(plan, d, layer, e, context) != gpu;
        }
    report.kv_in_ram = max64(context - report.kv_tokens, 0) / PAGE_TOKENS * plan->device[gpu].frame_bytes;
    return report;
}

bool report_pool_line(const struct plan *plan, const struct description *d, int gpu, char *line, size_t size) {
    const struct device_plan *device = &plan->device[gpu];
    if (!device->frame_bytes) return false;
    struct pool_report report = report_pool(plan, d, gpu);
    char spill[256] = "";
    if (report.kv_in_ram)
        snprintf(spill, sizeof spill,
                 ". Past %" PRId64
                 " tokens the KV cache stays in RAM (%s at full context), and decode slows down, as it "
                 "reads that over the bus",
                 report.kv_tokens, size_format(report.kv_in_ram).text);
    snprintf(line, size,
             "KV cache, staging and %" PRId64 " cached experts share %s. A full context displaces %" PRId64
             " of them%s",
             report.cached_experts, size_format(device->pool).text, report.displaced_experts, spill);
    return true;
}
