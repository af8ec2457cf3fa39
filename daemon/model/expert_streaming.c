/* A policy of dispatch for long prompts: the busiest experts in RAM are streamed to a GPU for one pass. */
#include <stdlib.h>
#include <string.h>

#include "daemon/model/moe.h"

/* Costs, in units of the CPU's time for one token through one expert. They are fixed, so that a restart gives the same
 * results: about 16 AVX-512 cores beside PCIe 4.0. */
enum { READING_COST = 12, STREAMING_COST = 48, MIN_STREAMED_TOKENS = 16, MIN_STREAMING_PASS = 64 };

int streaming_gpu(const struct pass *pass, int layer) {
    bool streams =
        expert_layer_uses(pass->model->setup.experts, layer, DEVICE_HOST) && pass->rows >= MIN_STREAMING_PASS;
    return streams ? pass->plan->layer[layer].prefill : DEVICE_HOST;
}

static int by_falling_count(const void *a, const void *b, void *counts) {
    int32_t first = *(const int32_t *)a, second = *(const int32_t *)b;
    int32_t difference = ((const int32_t *)counts)[second] - ((const int32_t *)counts)[first];
    return difference ? difference : first - second;
}

/* Takes experts, busiest first, until the bus would need as long for them as the CPU needs for the rest. */
struct streamed_experts streaming_choose(struct pass *pass, int layer, bool *cpu_pairs) {
    int experts = pass->d->routing.experts, pairs = pass->rows * pass->d->routing.top_k, taken = 0;
    int32_t *counts = pass->model->token_counts, *order = pass->model->streamed;
    memset(counts, 0, experts * sizeof *counts);
    for (int pair = 0; pair < pairs; pair++) counts[pair_expert(pass, pair)] += pair_runs_from_store(pass, layer, pair);
    int64_t cpu_cost = 0;
    for (int e = 0; e < experts; e++) {
        order[e] = e;
        cpu_cost += counts[e] ? max64(counts[e], READING_COST) : 0;
    }
    qsort_r(order, experts, sizeof *order, by_falling_count, counts);
    while (taken < experts && counts[order[taken]] >= MIN_STREAMED_TOKENS &&
           (int64_t)(taken + 1) * STREAMING_COST < cpu_cost)
        cpu_cost -= counts[order[taken++]];
    for (int i = taken; i < experts; i++) counts[order[i]] = 0;
    for (int pair = 0; pair < pairs; pair++) cpu_pairs[pair] = !counts[pair_expert(pass, pair)];
    return (struct streamed_experts){.count = taken, .experts = order, .token_counts = counts};
}
