/* Fills the expert table from a plan, and records changes to it. */
#include "daemon/store/expert_table.h"

#include <stdlib.h>

#include "daemon/placement/roles.h"

static struct expert_copies planned_copies(const struct expert_table *table, int layer, int expert) {
    const struct piece *first = plan_pieces(table->plan, table->d->layer[layer].of[W_EXPERT_GATE], expert);
    if (first->device != DEVICE_HOST)
        return (struct expert_copies){.gpu = (uint8_t)first->device, .gpu_offset = first->offset};
    int holder = expert_holder(table->plan, table->d, layer, expert);
    if (holder == HOLDER_STORE) return (struct expert_copies){.ram = table->store};
    if (holder == HOLDER_DISK) return (struct expert_copies){.on_disk = true};
    return (struct expert_copies){.rank = (uint8_t)holder};
}

bool expert_table_init(struct expert_table *table, const struct description *d, const struct plan *plan,
                       const void *store, struct error *error) {
    *table = (struct expert_table){.d = d,
                                   .plan = plan,
                                   .store = store,
                                   .copies = calloc(expert_slots(d) + 1, sizeof *table->copies),
                                   .devices = calloc(description_all_layers(d), sizeof *table->devices),
                                   .changed = calloc(description_all_layers(d), sizeof *table->changed)};
    if (!table->copies || !table->devices || !table->changed) return fail_memory(error);
    for (int layer = 0; layer < description_all_layers(d); layer++)
        for (int e = 0; e < layer_experts(d, layer); e++) {
            struct expert_copies *copies = &table->copies[expert_slot(d, layer, e)];
            *copies = planned_copies(table, layer, e);
            table->devices[layer] |= 1U << copies->gpu;
            if (!expert_is_in_store(copies)) continue;
            int own = plan->layer[layer].feed_forward;
            table->devices[layer] |= 1U << plan_cached_expert(plan, d, layer, e).gpu;
            if (plan->device[own].expert_cache) table->devices[layer] |= 1U << own;
        }
    for (int layer = d->layers; d->drafter && layer < description_all_layers(d); layer++)
        table->devices[layer] = 1U << plan->layer[layer].feed_forward;
    return true;
}

void expert_table_free(struct expert_table *table) {
    free(table->copies);
    free(table->devices);
    free(table->changed);
}

void expert_table_add_gpu_copy(struct expert_table *table, int layer, int expert, int gpu, int64_t offset) {
    struct expert_copies *copies = &table->copies[expert_slot(table->d, layer, expert)];
    copies->gpu = (uint8_t)gpu;
    copies->gpu_offset = offset;
    copies->upload_due = true;
    table->changed[layer] |= 1U << gpu;
}

void expert_table_drop_gpu_copy(struct expert_table *table, int layer, int expert) {
    struct expert_copies *copies = &table->copies[expert_slot(table->d, layer, expert)];
    table->changed[layer] |= 1U << copies->gpu;
    copies->gpu = DEVICE_HOST;
}

bool expert_table_take_change(struct expert_table *table, int layer, int gpu) {
    bool changed = table->changed[layer] >> gpu & 1;
    table->changed[layer] &= ~(1U << gpu);
    return changed;
}

bool expert_table_take_upload(struct expert_table *table, int layer, int expert, int gpu) {
    struct expert_copies *copies = &table->copies[expert_slot(table->d, layer, expert)];
    if (copies->gpu != gpu || !copies->upload_due) return false;
    copies->upload_due = false;
    return true;
}

void expert_table_set_ram_copy(struct expert_table *table, int64_t slot, const void *ram) {
    table->copies[slot].ram = ram;
}
