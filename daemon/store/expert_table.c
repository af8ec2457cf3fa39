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

static void note_change(struct expert_table *table, int64_t slot) {
    if (!table->copies[slot].changed) table->changed[table->changed_count++] = (int32_t)slot;
    table->copies[slot].changed = true;
}

static void count_expert(struct expert_table *table, int64_t slot, int step) {
    const struct expert_copies *copies = &table->copies[slot];
    table->on_device[slot / table->d->routing.experts][copies->gpu] += step;
    if (copies->gpu != DEVICE_HOST || expert_is_in_store(copies)) table->statistics.on_device[copies->gpu] += step;
    if (copies->gpu != DEVICE_HOST && expert_is_in_store(copies)) table->statistics.cached += step;
}

bool expert_table_init(struct expert_table *table, const struct description *d, const struct plan *plan,
                       const void *store, struct error *error) {
    *table = (struct expert_table){.d = d,
                                   .plan = plan,
                                   .store = store,
                                   .copies = calloc(expert_slots(d) + 1, sizeof *table->copies),
                                   .devices = calloc(description_all_layers(d), sizeof *table->devices),
                                   .on_device = calloc(description_all_layers(d), sizeof *table->on_device),
                                   .changed = calloc(expert_slots(d) + 1, sizeof *table->changed)};
    if (!table->copies || !table->devices || !table->on_device || !table->changed) return fail_memory(error);
    for (int layer = 0; layer < description_all_layers(d); layer++)
        for (int e = 0; e < layer_experts(d, layer); e++) {
            struct expert_copies *copies = &table->copies[expert_slot(d, layer, e)];
            *copies = planned_copies(table, layer, e);
            count_expert(table, expert_slot(d, layer, e), 1);
            note_change(table, expert_slot(d, layer, e));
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
    free(table->on_device);
    free(table->changed);
}

void expert_table_add_gpu_copy(struct expert_table *table, int64_t slot, int gpu, int64_t offset, bool upload_due) {
    struct expert_copies *copies = &table->copies[slot];
    count_expert(table, slot, -1);
    copies->gpu = (uint8_t)gpu;
    copies->gpu_offset = offset;
    copies->upload_due = upload_due;
    count_expert(table, slot, 1);
    note_change(table, slot);
}

void expert_table_drop_gpu_copy(struct expert_table *table, int64_t slot) {
    expert_table_add_gpu_copy(table, slot, DEVICE_HOST, 0, false);
}

void expert_table_open_store(struct expert_table *table) {
    table->gpus_read_store = true;
    for (int64_t slot = 0; slot < expert_slots(table->d); slot++)
        if (expert_runs_from_store(&table->copies[slot])) note_change(table, slot);
}

void expert_table_forget_changes(struct expert_table *table) {
    for (const int32_t *slot = table->changed; slot < table->changed + table->changed_count; slot++)
        table->copies[*slot].changed = table->copies[*slot].upload_due = false;
    table->changed_count = 0;
}

void expert_table_set_ram_copy(struct expert_table *table, int64_t slot, const void *ram) {
    table->copies[slot].ram = ram;
}
