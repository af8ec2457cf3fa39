/* Moves experts between RAM and a GPU's pool, between passes. CUDA graphs read the GPU's copy of the expert table as
 * they run, so none is captured again. */
#include "daemon/model/state.h"
#include "daemon/placement/roles.h"

void experts_drop_before(struct model *model, int gpu, int64_t offset) {
    struct expert_table *table = model->setup.experts;
    for (int layer = 0; layer < description_all_layers(model->d); layer++)
        for (int e = 0; e < layer_experts(model->d, layer); e++) {
            const struct expert_copies *copies = expert_lookup(table, layer, e);
            if (copies->gpu == gpu && expert_is_in_store(copies) && copies->gpu_offset < offset)
                expert_table_drop_gpu_copy(table, layer, e);
        }
}

void experts_upload(struct model *model, int gpu) {
    struct expert_table *table = model->setup.experts;
    for (int layer = 0; layer < description_all_layers(model->d); layer++)
        for (int e = 0; table->changed[layer] >> gpu & 1 && e < layer_experts(model->d, layer); e++)
            if (expert_table_take_upload(table, layer, e, gpu))
                model->gpu->fetch_expert(model->backend[gpu], layer, e, expert_lookup(table, layer, e)->gpu_offset);
}

bool experts_sync(struct model *model, int gpu, struct error *error) {
    experts_upload(model, gpu);
    for (int layer = 0; layer < description_all_layers(model->d); layer++)
        if (expert_table_take_change(model->setup.experts, layer, gpu) &&
            !model->gpu->sync_experts(model->backend[gpu], layer, error))
            return false;
    return true;
}
