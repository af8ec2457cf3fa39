/* The model's identity, and the memory of the pool and of the RAM tier. Where that cannot be had, the daemon serves
 * without it. */
#include "daemon/kv_tiers.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/backend/cpu/cpu.h"
#include "proto/support/log.h"

/* Raise the number when a page's or a state's bytes change their meaning, as by a fix to a model's mathematics. */
#define RECORD_LAYOUT "kmoe KV records 1"
/* Raise the number when struct catalogue_cell changes, or the order of the host's arrays. */
#define POOL_LAYOUT "kmoe KV pool 1"

/* Longer than a disk takes to spin up. */
#define DISK_TIMEOUT_SECONDS 10.0

#define EXTEND(identity, ...)                                                                                          \
    ((identity) = identity_extend(&(identity), (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__})))

/* A state's layout is its kernel's own. So it matters whether the CPU or a GPU has each layer, and with states on the
 * CPU, how wide its vectors are: that goes by the instruction set's name, without its extensions. */
static struct kv_identity model_identity(const struct kv_tiers_setup *setup) {
    const struct description *d = setup->description;
    struct kv_identity identity = identity_extend(&(struct kv_identity){0}, RECORD_LAYOUT, sizeof RECORD_LAYOUT);
    EXTEND(identity, (int64_t)setup->files_digest, setup->files->count, d->weight_count, d->rope_count,
           description_all_layers(d), setup->plan->capacity.cache_type, PAGE_TOKENS);
    for (const struct opened_file *file = setup->files->files; file < setup->files->files + setup->files->count; file++)
        EXTEND(identity, file->file.size, file->file.modified, (int64_t)file->content_hash);
    for (const struct weight *weight = d->weights; weight < d->weights + d->weight_count; weight++)
        EXTEND(identity, weight->type);
    for (const struct rope *rope = d->ropes; rope < d->ropes + d->rope_count; rope++) {
        identity = identity_extend(&identity, rope->frequencies, rope->dims / 2 * sizeof *rope->frequencies);
        identity = identity_extend(&identity, &rope->amplitude, sizeof rope->amplitude);
    }
    for (int layer = 0; layer < description_all_layers(d); layer++) {
        const struct mixer_config *mixer = layer_mixer(d, layer);
        identity = identity_extend(&identity, &mixer->scale, sizeof mixer->scale);
        bool on_host = setup->plan->layer[layer].attention == DEVICE_HOST;
        EXTEND(identity, mixer->window, on_host);
        if (on_host && d->layer[layer].needs.state_floats)
            identity = identity_extend(&identity, setup->isa, strcspn(setup->isa, "+"));
    }
    for (enum record_kind kind = 0; kind < RECORD_KINDS; kind++) EXTEND(identity, record_bytes(d, setup->plan, kind));
    return identity;
}

int64_t kv_tiers_inherited_bytes(const struct kv_tiers *kv) {
    int64_t bytes = 0;
    struct stat status;
    for (int file = 0; file < KEPT_FILES; file++)
        if (kv->inherited[file] >= 0 && fstat(kv->inherited[file], &status) == 0) bytes += status.st_blocks * S_BLKSIZE;
    return bytes;
}

static const struct kept_memory *memory_of(const struct kv_tiers *kv, enum kept_file file) {
    return file == KEPT_KV_POOL ? &kv->pool : &kv->ram.memory;
}

static const char *name_of(enum kept_file file) {
    return file == KEPT_KV_POOL ? "the KV pool" : "the KV cache's RAM tier";
}

void kv_tiers_release_inherited(struct kv_tiers *kv) {
    for (enum kept_file file = KEPT_KV_POOL; file < KEPT_FILES; file++) {
        if (kv->inherited[file] < 0) continue;
        if (memory_of(kv, file)->adopted) {
            log_info("adopted %s that systemd kept", name_of(file));
        } else {
            log_info("%s that systemd kept is released, as the model or its cache has changed", name_of(file));
            fd_store_remove(file);
        }
        close(kv->inherited[file]);
        kv->inherited[file] = -1;
    }
}

static bool copy_record(void *context, struct record_copy copy) {
    return model_copy_record(*((struct kv_tiers *)context)->model, copy);
}

static void populate_page(void *context, int32_t page) {
    model_populate_page(*((struct kv_tiers *)context)->model, page);
}

static bool pool_is_in_ram(const struct description *d, const struct plan *plan) {
    for (int layer = 0; layer < description_all_layers(d); layer++)
        if (plan->layer[layer].attention != DEVICE_HOST) return false;
    return true;
}

static void open_pool(struct kv_tiers *kv, const struct kv_tiers_setup *setup, struct tiers_setup *tiers) {
    const int *places = tiers->mover.pool.places;
    int64_t cache_bytes = cpu_cache_bytes(setup->description, setup->plan);
    int64_t size = cache_bytes + tiers_catalogue_bytes(places);
    struct kv_identity layout = identity_extend(&kv->identity, POOL_LAYOUT, sizeof POOL_LAYOUT);
    struct error error;
    layout = identity_extend(&layout, places, sizeof tiers->mover.pool.places);
    EXTEND(layout, cache_bytes, sizeof(struct catalogue_cell));
    if (!kept_memory_adopt(&kv->pool, size, &layout, kv->inherited[KEPT_KV_POOL]) &&
        !kept_memory_create(&kv->pool, size, &layout, true, &error)) {
        log_warning("a restart will lose the KV pool: %s", error.message);
        return;
    }
    tiers->catalogue = kv->pool.base + cache_bytes;
}

static void open_ram_tier(struct kv_tiers *kv, const struct kv_tiers_setup *setup, const struct pool_access *pool) {
    struct ram_tier_setup ram = {setup->plan->cache_ram, .model = kv->identity, .lasting = setup->lasting,
                                 .inherited = kv->inherited[KEPT_KV_TIER]};
    struct error error;
    for (int kind = 0; kind < RECORD_KINDS; kind++)
        ram.record_bytes[kind] = mover_stored_bytes(pool->record_bytes[kind]);
    if (!ram_tier_open(&kv->ram, &ram, &error))
        log_warning("the KV cache has no RAM tier: %s; --cache-ram 0 silences this", error.message);
}

bool kv_tiers_open(struct kv_tiers *kv, const struct kv_tiers_setup *setup, struct error *error) {
    struct tiers_setup tiers = {{{.context = kv, .copy = copy_record}, &kv->ram, setup->disk, DISK_TIMEOUT_SECONDS},
                                .pool_is_in_ram = pool_is_in_ram(setup->description, setup->plan)};
    struct pool_access *pool = &tiers.mover.pool;
    for (enum record_kind kind = 0; kind < RECORD_KINDS; kind++) {
        pool->record_bytes[kind] = record_bytes(setup->description, setup->plan, kind);
        pool->places[kind] = capacity_places(&setup->plan->capacity, kind);
    }
    if (tiers.pool_is_in_ram) pool->populate = populate_page;
    kv->model = setup->model;
    kv->identity = model_identity(setup);
    if (setup->uses_ram && setup->lasting && tiers.pool_is_in_ram) open_pool(kv, setup, &tiers);
    open_ram_tier(kv, setup, pool);
    kv_tiers_release_inherited(kv);
    return !(kv->pool.base || kv->ram.max_bytes || setup->disk) || (kv->tiers = tiers_create(&tiers, error));
}

void kv_tiers_expect_restores(const struct kv_tiers *kv) {
    if (!kv->tiers) return;
    const struct mover_setup *mover = &kv->tiers->setup.mover;
    int64_t bytes = mover_count(kv->tiers->mover).ram_bytes + (mover->disk ? disk_tier_count(mover->disk).bytes : 0);
    int64_t pages = ceil_div(bytes, max64(mover->pool.record_bytes[RECORD_PAGE], 1));
    mover_populate(kv->tiers->mover, (int32_t)min64(pages, mover->pool.places[RECORD_PAGE]));
}

void kv_tiers_hand_over(const struct kv_tiers *kv) {
    for (enum kept_file file = KEPT_KV_POOL; file < KEPT_FILES; file++) {
        const struct kept_memory *memory = memory_of(kv, file);
        int cause =
            memory->base && memory->descriptor >= 0 && !memory->adopted ? fd_store_add(file, memory->descriptor) : 0;
        if (cause)
            log_warning("cannot hand %s to systemd (%s), so a restart will lose it", name_of(file), strerror(cause));
    }
}

void kv_tiers_close(struct kv_tiers *kv) {
    for (int file = 0; file < KEPT_FILES; file++)
        if (kv->inherited[file] >= 0) close(kv->inherited[file]);
    ram_tier_close(&kv->ram);
    kept_memory_close(&kv->pool);
}
