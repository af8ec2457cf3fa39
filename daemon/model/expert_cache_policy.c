/* Which experts a GPU's pool caches: those that the plan chose by the stored counts, each in the slot that it gave.
 * The least used lie nearest to the KV pages, and so are dropped first. */
#include "daemon/model/state.h"
#include "daemon/placement/roles.h"

void expert_cache_fill(struct model *model, int gpu, int64_t first_slot) {
    const struct description *d = model->d;
    for (int layer = 0; layer < description_all_layers(d); layer++)
        for (int e = 0; e < layer_experts(d, layer); e++) {
            struct cached_expert slot = plan_cached_expert(model->plan, d, layer, e);
            if (slot.gpu == gpu && slot.offset >= first_slot &&
                expert_runs_from_store(expert_lookup(model->setup.experts, layer, e)))
                expert_table_add_gpu_copy(model->setup.experts, layer, e, gpu,
                                          pool_offset(&model->plan->device[gpu]) + slot.offset);
        }
}
