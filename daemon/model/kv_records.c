/* A record has its parts layer by layer, with no padding. Where layers share their compressed entries, each device has
 * a copy and the record has one. */
#include "daemon/model/kv_records.h"

#include <string.h>

#include "daemon/model/state.h"
#include "daemon/store/store.h"

enum { MAX_STAGED_RUNS = 64 };

/* Where a layer's parts are in a record. */
struct record_walk {
    const struct description *d;
    const struct plan *plan;
    enum record_kind kind;
    int64_t size;           /* of the layers so far */
    int64_t shared_entries; /* the offset of the entries that later layers may share */
    int count;              /* of the last layer's parts */
    struct record_part {
        char *array; /* [places][bytes], or the part in frame 0 */
        int64_t bytes, offset;
        bool repeated; /* an earlier layer's part has the same offset */
    } part[4];
};

static void add_part(struct record_walk *walk, void *array, int64_t bytes, int64_t *offset) {
    if (bytes) walk->part[walk->count++] = (struct record_part){array, bytes, *offset, offset != &walk->size};
    *offset += bytes;
}

static void walk_layer(struct record_walk *walk, int layer, const struct layer_cache *cache) {
    const struct description *d = walk->d;
    const struct layer *set = &d->layer[layer];
    enum record_kind keys = !cache->in_window_pool ? RECORD_PAGE
                            : layer < d->layers    ? RECORD_WINDOW
                                                   : RECORD_DRAFTER_WINDOW;
    walk->count = 0;
    if (walk->kind == RECORD_STATE) add_part(walk, cache->states, 4 * cache->state_floats, &walk->size);
    if (walk->kind == keys) add_part(walk, cache->keys, cache->page.page, &walk->size);
    if (walk->kind != RECORD_PAGE) return;
    add_part(walk, cache->index_inputs, 4L * PAGE_TOKENS * set->needs.index_inputs, &walk->size);
    if (!set->mixer.ratio || entries_layer(d, walk->plan->layer, layer) != layer) return;
    bool repeated = set->mixer.shares_entries && set->mixer.kv_source != layer;
    if (set->mixer.shares_entries && !repeated) walk->shared_entries = walk->size;
    int64_t entries = entries_in_page(set->mixer.ratio), again = walk->shared_entries;
    int64_t *offset = repeated ? &again : &walk->size;
    add_part(walk, cache->entries, entries * cache_row_bytes(cache->type, set->needs.entry_dim), offset);
    add_part(walk, cache->index, entries * cache_row_bytes(CACHE_F16, set->needs.index_dim), offset);
}

int64_t record_bytes(const struct description *d, const struct plan *plan, enum record_kind kind) {
    struct record_walk walk = {d, plan, kind, .size = 0};
    for (int layer = 0; layer < description_all_layers(d); layer++) {
        struct layer_cache shapes = workspace_take_cache(&(struct arena){0}, d, plan, layer);
        walk_layer(&walk, layer, &shapes);
    }
    return walk.size;
}

/* Leaves the walk with no parts if the layer is on another device. */
static void walk_layer_on(struct record_walk *walk, const struct model *model, int layer, int device) {
    int own = model->plan->layer[layer].attention;
    walk_layer(walk, layer, model->backend[own]->operations->layer_cache(model->backend[own], layer));
    if (own != device) walk->count = 0;
}

/* Neighbouring parts of a frame take one copy. */
struct copy_run {
    char *pool, *record;
    int64_t bytes;
};

/* The tiers are not pinned, and a GPU would take each copy from there by itself, through the driver's own staging. */
struct staged_copies {
    const struct model *model;
    int device;
    bool to_pool, failed;
    int count;
    int64_t bytes;
    struct copy_run run[MAX_STAGED_RUNS];
};

static void flush(struct staged_copies *staged) {
    const struct model *model = staged->model;
    const struct copy_run *run, *end = staged->run + staged->count;
    char *at = model->record_staging;
    for (run = staged->run; run < end; at += run++->bytes) {
        if (staged->to_pool) memcpy(at, run->record, run->bytes);
        staged->failed |= !model->gpu->copy_aside(model->backend[staged->device], staged->to_pool ? at : run->pool,
                                                  staged->to_pool ? run->pool : at, run->bytes, run + 1 == end);
    }
    at = model->record_staging;
    for (run = staged->run; !staged->to_pool && run < end; at += run++->bytes) memcpy(run->record, at, run->bytes);
    staged->bytes = staged->count = 0;
}

static void copy_run(struct staged_copies *staged, struct copy_run run) {
    if (staged->device == DEVICE_HOST && run.bytes)
        memcpy(staged->to_pool ? run.pool : run.record, staged->to_pool ? run.record : run.pool, run.bytes);
    while (staged->device != DEVICE_HOST && run.bytes) {
        int64_t bytes = min64(run.bytes, RECORD_STAGING_BYTES - staged->bytes);
        staged->run[staged->count++] = (struct copy_run){run.pool, run.record, bytes};
        staged->bytes += bytes;
        run = (struct copy_run){run.pool + bytes, run.record + bytes, run.bytes - bytes};
        if (staged->bytes == RECORD_STAGING_BYTES || staged->count == MAX_STAGED_RUNS) flush(staged);
    }
}

static bool copy_device(const struct model *model, int device, struct record_copy copy) {
    struct backend *backend = model->backend[device];
    struct record_walk walk = {model->d, model->plan, copy.kind, .size = 0};
    struct staged_copies staged = {model, device, copy.to_pool, .count = 0};
    struct copy_run run = {0};
    bool framed = copy.kind == RECORD_PAGE && model->plan->device[device].frame_bytes;
    char *frame = framed ? model->gpu->kv->lock_page(backend, copy.place) : NULL;
    for (int layer = 0; layer < description_all_layers(model->d); layer++) {
        walk_layer_on(&walk, model, layer, device);
        for (const struct record_part *part = walk.part; part < walk.part + walk.count; part++) {
            if (part->repeated && !copy.to_pool) continue;
            char *pool = framed ? frame + (part->array - model->gpu->pool_memory(backend))
                                : part->array + copy.place * part->bytes;
            if (!run.bytes || pool != run.pool + run.bytes || copy.bytes + part->offset != run.record + run.bytes) {
                copy_run(&staged, run);
                run = (struct copy_run){pool, copy.bytes + part->offset, 0};
            }
            run.bytes += part->bytes;
        }
    }
    copy_run(&staged, run);
    flush(&staged);
    if (framed) model->gpu->kv->unlock_page(backend);
    return !staged.failed;
}

bool model_copy_record(struct model *model, struct record_copy copy) {
    bool ok = true;
    for (int device = 0; ok && device < model->plan->devices; device++)
        ok = !model->backend[device] || copy_device(model, device, copy);
    return ok;
}

void model_populate_page(struct model *model, int32_t page) {
    struct record_walk walk = {model->d, model->plan, RECORD_PAGE, .size = 0};
    for (int layer = 0; layer < description_all_layers(model->d); layer++) {
        walk_layer_on(&walk, model, layer, DEVICE_HOST);
        for (const struct record_part *part = walk.part; part < walk.part + walk.count; part++)
            store_prefault(part->array + page * part->bytes, part->bytes, model->setup.host_cache, page == 0);
    }
}
