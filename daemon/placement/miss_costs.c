/* The CPU and the links read misses from the same RAM, so each gains only what the other leaves. */
#include "daemon/placement/miss_costs.h"

#include <math.h>

#include "daemon/placement/layout.h"
#include "daemon/placement/rates.h"
#include "kernels/miss_share.h"

/* A kernel is taken to read at this share of the rate that was measured for the link's copies. */
#define KERNEL_LINK_SHARE 0.85
/* Sharing adds a kernel to each layer, so it must make misses so much faster. */
#define MIN_GAIN 1.25
/* The driver reads and writes RAM before the link reads what is not pinned. */
enum { UNPINNED_READS = 3 };

static double expert_bytes(const struct description *d, int layer) {
    return (double)layout_part_bytes(d, layer, PART_EXPERTS);
}

static double cpu_rate(const struct description *d, const struct plan *plan, int layer) {
    return expert_bytes(d, layer) / rates_cpu_expert_seconds(&plan->rates, d, layer, 1);
}

static bool store_is_pinned(const struct plan *plan) {
    return plan->pinned >= plan->device[DEVICE_HOST].weights;
}

static double link_rate(const struct plan *plan, int layer) {
    return KERNEL_LINK_SHARE * plan->rates.gpu[plan->layer[layer].feed_forward].link;
}

/* The CPU would have to copy what is not pinned, which takes it as long as computing with it. */
double miss_link_share(const struct description *d, const struct plan *plan, int layer) {
    int gpu = plan->layer[layer].feed_forward;
    if (gpu == DEVICE_HOST || !layer_experts(d, layer) || plan->shards > MISS_SHARE_MAX_SHARDS ||
        !store_is_pinned(plan))
        return 0;
    double cpu = cpu_rate(d, plan, layer), link = link_rate(plan, layer);
    return fmin(cpu + link, plan->rates.ram) >= MIN_GAIN * cpu ? link / (cpu + link) : 0;
}

/* Each takes whole experts, so one waits for the other for about a quarter of a miss. */
double miss_shared_time(const struct description *d, const struct plan *plan, int layer, double misses) {
    if (misses <= 0 || miss_link_share(d, plan, layer) == 0) return 1;
    double cpu = cpu_rate(d, plan, layer);
    return fmin(cpu / fmin(cpu + link_rate(plan, layer), plan->rates.ram) + 0.25 / misses, 1);
}

/* A copy's fixed cost is capped, so that a tiny model behaves as a published one does. */
double miss_upload_cost(const struct description *d, const struct plan *plan, int layer, int gpu) {
    double bytes = expert_bytes(d, layer), cpu = cpu_rate(d, plan, layer), link = plan->rates.gpu[gpu].link;
    double demand = cpu + link * (store_is_pinned(plan) ? 1 : UNPINNED_READS);
    double delay = bytes / link * fmax(demand / plan->rates.ram - 1, 0);
    double launches = fmin(EXPERT_MATRICES * plan->shards * COPY_SECONDS, bytes / link);
    double cost = (delay + launches) / (bytes / cpu);
    return miss_link_share(d, plan, layer) > 0 ? fmax(cost, 1) : cost; /* it then holds up a miss on the link */
}
