/* A policy of dispatch for decode: the layer's GPU reads some of the uncached experts over its link, and the CPU
 * computes the others. This also counts the expert cache's hits. */
#include <stdlib.h>

#include "daemon/model/moe.h"
#include "daemon/placement/miss_costs.h"

bool misses_take_memory(struct model *model, struct error *error) {
    model->miss_shares = calloc(description_all_layers(model->d), sizeof *model->miss_shares);
    return model->miss_shares || fail_memory(error);
}

void misses_plan(struct model *model) {
    for (int layer = 0; layer < description_all_layers(model->d); layer++) {
        int gpu = model->plan->layer[layer].feed_forward;
        int parts = (int)(MISS_SHARE_PARTS * miss_link_share(model->d, model->plan, layer));
        if (!parts || !model->setup.shares_misses || !expert_layer_uses(model->setup.experts, layer, gpu) ||
            !expert_layer_uses(model->setup.experts, layer, DEVICE_HOST))
            continue;
        int slots = model->gpu->slots->open_misses(model->backend[gpu], layer);
        if (slots) model->miss_shares[layer] = (struct miss_share){parts, slots};
    }
}

/* The store is pinned in the background. Until then the GPUs' tables show them no expert in RAM, so they fetch none. */
void misses_open_store(struct model *model) {
    if (model->setup.experts->gpus_read_store) return;
    bool shares = false;
    for (int layer = 0; layer < description_all_layers(model->d); layer++) {
        if (!model->miss_shares[layer].parts) continue;
        if (!model->gpu->slots->reads_store(model->backend[model->plan->layer[layer].feed_forward])) return;
        shares = true;
    }
    if (shares) expert_table_open_store(model->setup.experts);
}

struct miss_share misses_share_of(const struct pass *pass, int layer) {
    bool applies = pass->model->miss_shares && pass->rows <= GPU_FEW_TOKENS && !pass->streams;
    return applies ? pass->model->miss_shares[layer] : (struct miss_share){0};
}

/* The first pair with the same expert. */
static int first_pair(const struct pass *pass, int pair) {
    int first = 0;
    for (int expert = pair_expert(pass, pair); pair_expert(pass, first) != expert;) first++;
    return first;
}

static bool is_miss(const struct pass *pass, int layer, int pair) {
    return expert_may_be_fetched(pass->model->setup.experts, layer, pair_expert(pass, pair));
}

void misses_mark_pairs(struct pass *pass, int layer, struct miss_share share, bool *cpu_pairs) {
    int pairs = pass->rows * pass->d->routing.top_k, misses = 0, fetched = 0;
    for (int pair = 0; pair < pairs; pair++) misses += is_miss(pass, layer, pair) && first_pair(pass, pair) == pair;
    int left = miss_share_count(share, misses);
    for (int pair = 0; pair < pairs; pair++) {
        int first = is_miss(pass, layer, pair) ? first_pair(pass, pair) : -1;
        cpu_pairs[pair] = first < 0 || (first == pair ? left-- <= 0 : cpu_pairs[first]);
        fetched += !cpu_pairs[pair];
    }
    if (pass->model->decodes) pass->model->setup.experts->statistics.fetched += fetched;
}

void misses_count(const struct pass *pass, int layer) {
    struct expert_table *table = pass->model->setup.experts;
    int uses = 0, hits = 0;
    for (int pair = 0; pair < pass->rows * pass->d->routing.top_k; pair++) {
        const struct expert_copies *copies = expert_lookup(table, layer, pair_expert(pass, pair));
        uses += expert_is_in_store(copies);
        hits += expert_is_in_store(copies) && copies->gpu != DEVICE_HOST;
    }
    table->statistics.hits += hits;
    table->statistics.misses += uses - hits;
}
