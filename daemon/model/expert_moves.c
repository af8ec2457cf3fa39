/* Moves an expert between RAM and a GPU's expert cache, between passes. CUDA graphs read the GPU's copy of the expert
 * table as they run, so none is captured again. */
#include "daemon/model/state.h"

bool model_cache_expert(struct model *model, int layer, int expert, int gpu, int64_t offset, struct error *error) {
    struct expert_table *table = model->setup.experts;
    if (!expert_table_check_slot(table, layer, expert, gpu, offset, error) ||
        !model->gpu->fetch_expert(model->backend[gpu], layer, expert, offset, error))
        return false;
    expert_table_add_gpu_copy(table, layer, expert, gpu, offset);
    return model->gpu->sync_experts(model->backend[gpu], layer, error);
}

bool model_evict_expert(struct model *model, int layer, int expert, struct error *error) {
    int gpu = expert_lookup(model->setup.experts, layer, expert)->gpu;
    return expert_table_drop_gpu_copy(model->setup.experts, layer, expert, error) &&
           model->gpu->sync_experts(model->backend[gpu], layer, error);
}
