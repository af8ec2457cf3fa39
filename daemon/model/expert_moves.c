/* Tells the GPUs of the expert table's changes, and moves the experts of a fixed plan in and out of their slots. CUDA
 * graphs read a GPU's copy of the table as they run, so none is captured again. */
#include "daemon/model/state.h"
#include "daemon/placement/roles.h"

void experts_drop_before(struct model *model, int gpu, int64_t offset) {
    struct expert_table *table = model->setup.experts;
    for (int layer = 0; layer < description_all_layers(model->d); layer++)
        for (int e = 0; e < layer_experts(model->d, layer); e++) {
            const struct expert_copies *copies = expert_lookup(table, layer, e);
            if (copies->gpu == gpu && expert_is_in_store(copies) && copies->gpu_offset < offset)
                expert_table_drop_gpu_copy(table, expert_slot(model->d, layer, e));
        }
}

void experts_fill_as_planned(struct model *model, int gpu, int64_t first_slot) {
    const struct description *d = model->d;
    for (int layer = 0; layer < description_all_layers(d); layer++)
        for (int e = 0; e < layer_experts(d, layer); e++) {
            struct cached_expert slot = plan_cached_expert(model->plan, d, layer, e);
            if (slot.gpu == gpu && slot.offset >= first_slot &&
                expert_runs_from_store(expert_lookup(model->setup.experts, layer, e)))
                expert_table_add_gpu_copy(model->setup.experts, expert_slot(d, layer, e), gpu,
                                          pool_offset(&model->plan->device[gpu]) + slot.offset, true);
        }
}

/* Returns a bit for each GPU that has any. */
static unsigned queue_due_uploads(struct model *model) {
    struct expert_table *table = model->setup.experts;
    int experts = model->d->routing.experts;
    unsigned gpus = 0;
    for (const int32_t *slot = table->changed; slot < table->changed + table->changed_count; slot++) {
        const struct expert_copies *copies = &table->copies[*slot];
        if (!copies->upload_due) continue;
        model->gpu->slots->upload(model->backend[copies->gpu], *slot / experts, *slot % experts, copies->gpu_offset);
        table->statistics.uploads++;
        gpus |= 1U << copies->gpu;
    }
    return gpus;
}

/* All links copy at once. */
void experts_sync(struct model *model) {
    if (!model->gpu || !model->setup.experts->changed_count) return;
    unsigned uploading = queue_due_uploads(model);
    for (int gpu = 1; gpu < model->plan->devices; gpu++) {
        if (!model->backend[gpu]) continue;
        if (uploading >> gpu & 1) {
            model->gpu->slots->end_uploads(model->backend[gpu]);
            model->gpu->slots->await_uploads(model->backend[gpu]);
        }
        model->gpu->slots->update_table(model->backend[gpu]);
    }
    expert_table_forget_changes(model->setup.experts);
}
