/* Fills the expert table from a plan, and checks and records changes to it. */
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
                                   .devices = calloc(description_all_layers(d), sizeof *table->devices)};
    if (!table->copies || !table->devices) return fail_memory(error);
    unsigned caching = 0; /* the GPUs that any expert in the store may be copied to */
    for (int gpu = 1; gpu < plan->devices; gpu++)
        if (plan->device[gpu].expert_cache) caching |= 1U << gpu;
    for (int layer = 0; layer < description_all_layers(d); layer++)
        for (int e = 0; e < layer_experts(d, layer); e++) {
            struct expert_copies *copies = &table->copies[expert_slot(d, layer, e)];
            *copies = planned_copies(table, layer, e);
            table->devices[layer] |= 1U << copies->gpu | (expert_is_in_store(copies) ? caching : 0);
        }
    return true;
}

void expert_table_free(struct expert_table *table) {
    free(table->copies);
    free(table->devices);
}

static bool slot_is_free(const struct expert_table *table, int gpu, int64_t offset, int64_t bytes) {
    for (int layer = 0; layer < description_all_layers(table->d); layer++) {
        int64_t taken = expert_gpu_bytes(table->d, layer, EXPERT_WEIGHTS);
        for (int e = 0; e < layer_experts(table->d, layer); e++) {
            const struct expert_copies *other = expert_lookup(table, layer, e);
            if (other->gpu == gpu && other->gpu_offset < offset + bytes && offset < other->gpu_offset + taken)
                return false;
        }
    }
    return true;
}

bool expert_table_check_slot(const struct expert_table *table, int layer, int expert, int gpu, int64_t offset,
                             struct error *error) {
    const struct device_plan *device = &table->plan->device[gpu];
    int64_t bytes = expert_gpu_bytes(table->d, layer, EXPERT_WEIGHTS);
    const char *fault = NULL;
    if (!expert_runs_from_store(expert_lookup(table, layer, expert)))
        fault = "it is on a GPU already, or not resident in RAM";
    else if (offset < device->weights || offset + bytes > device->weights + device->expert_cache ||
             offset % PANEL_ALIGNMENT)
        fault = "that is no slot of the expert cache";
    else if (!slot_is_free(table, gpu, offset, bytes))
        fault = "another expert is there";
    return !fault || fail(error, "cannot copy expert %d of layer %d to offset %lld on GPU %d: %s", expert, layer,
                          (long long)offset, gpu - 1, fault);
}

void expert_table_add_gpu_copy(struct expert_table *table, int layer, int expert, int gpu, int64_t offset) {
    struct expert_copies *copies = &table->copies[expert_slot(table->d, layer, expert)];
    copies->gpu = (uint8_t)gpu;
    copies->gpu_offset = offset;
}

bool expert_table_drop_gpu_copy(struct expert_table *table, int layer, int expert, struct error *error) {
    struct expert_copies *copies = &table->copies[expert_slot(table->d, layer, expert)];
    if (copies->gpu == DEVICE_HOST || !expert_is_in_store(copies))
        return fail(error, "cannot evict expert %d of layer %d from a GPU: it is not both there and in RAM", expert,
                    layer);
    copies->gpu = DEVICE_HOST;
    return true;
}

void expert_table_set_ram_copy(struct expert_table *table, int64_t slot, const void *ram) {
    table->copies[slot].ram = ram;
}
