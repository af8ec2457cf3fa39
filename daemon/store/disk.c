/* What is read when: the running layer's missing experts in order, and then prefetches of the next layer's. */
#include "daemon/store/disk.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/placement/roles.h"
#include "daemon/store/expert_cache.h"
#include "daemon/store/fetcher.h"
#include "proto/support/clock.h"

/* Each expert that is read for the running layer, or ahead, evicts one that was kept. */
enum { MAX_PASSING = 24, MAX_PREFETCHES = 16 };

#define WAIT_SECONDS 0.05
/* A wrong prefetch takes the disk's time from the reads that count. */
#define MIN_ACCURACY 0.7F
#define ACCURACY_WEIGHT (1.0F / 128)

enum need { NEED_NONE, NEED_KEPT, NEED_READ };

struct disk {
    const struct description *d;
    struct expert_table *experts;
    struct expert_cache expert_cache;
    struct fetcher *fetcher;

    int layer;
    uint8_t *needs;    /* [experts] */
    int next, passing; /* the first expert whose read may not have begun; those read and not released */
    uint8_t *likely;   /* [experts], of the layer after; only those that were not in the cache */
    int next_prefetch, prefetches_left;
    float accuracy;

    bool failed;
    struct error failure;
    _Atomic uint64_t hits, misses, prefetches, good_prefetches, failures, wait_nanoseconds;
};

struct disk *disk_create(const struct checkpoint *checkpoint, struct expert_table *experts, int workers,
                         struct error *error) {
    const struct description *d = experts->d;
    struct disk *disk = calloc(1, sizeof *disk + (size_t)2 * d->routing.experts);
    if (!disk) return error_set(error, "out of memory"), NULL;
    disk->d = d;
    disk->experts = experts;
    disk->needs = (uint8_t *)(disk + 1);
    disk->likely = disk->needs + d->routing.experts;
    disk->accuracy = MIN_ACCURACY;
    if (expert_cache_init(&disk->expert_cache, experts, error))
        disk->fetcher = fetcher_create(checkpoint, experts, workers, error);
    if (disk->fetcher) return disk;
    disk_destroy(disk);
    return NULL;
}

void disk_await_checksums(const struct disk *disk, const atomic_bool *cancel) {
    verifier_await(fetcher_verifier(disk->fetcher), cancel);
}

void disk_destroy(struct disk *disk) {
    if (!disk) return;
    fetcher_destroy(disk->fetcher);
    expert_cache_free(&disk->expert_cache);
    free(disk);
}

bool disk_serves(const struct disk *disk, int layer) {
    return disk && layer < description_all_layers(disk->d) && disk->expert_cache.of_layer[layer];
}

static struct cache_slot *slot_of(const struct disk *disk, int layer, int expert) {
    return disk->expert_cache.of_expert[expert_slot(disk->d, layer, expert)];
}

static bool is_on_disk(const struct disk *disk, int layer, int expert) {
    return expert_lookup(disk->experts, layer, expert)->on_disk;
}

static struct cache_slot *fetch(struct disk *disk, int layer, int expert) {
    struct cache_slot *slot =
        fetcher_has_room(disk->fetcher) ? expert_cache_take(&disk->expert_cache, layer, expert) : NULL;
    if (!slot) return NULL;
    slot->filling = true;
    fetcher_add(disk->fetcher, layer, expert, slot->bytes, slot);
    return slot;
}

static void start_fetches(struct disk *disk) {
    int experts = disk->d->routing.experts;
    for (; disk->next < experts; disk->next++) {
        if (disk->needs[disk->next] != NEED_READ) continue;
        struct cache_slot *slot = disk->passing < MAX_PASSING ? fetch(disk, disk->layer, disk->next) : NULL;
        if (!slot) return;
        slot->wanted = true;
        disk->passing++;
    }
    for (; disk->prefetches_left && disk->next_prefetch < experts; disk->next_prefetch++) {
        if (!disk->likely[disk->next_prefetch]) continue;
        struct cache_slot *slot = fetch(disk, disk->layer + 1, disk->next_prefetch);
        if (!slot) return;
        slot->prefetched = true;
        disk->prefetches_left--;
        disk->prefetches++;
    }
}

static void judge_prefetches(struct disk *disk, int layer, const int32_t *counts) {
    for (int e = 0; e < disk->d->routing.experts; e++) {
        if (!disk->likely[e]) continue;
        struct cache_slot *slot = slot_of(disk, disk->layer + 1, e);
        bool right = layer == disk->layer + 1 && counts[e];
        disk->accuracy += ACCURACY_WEIGHT * ((float)right - disk->accuracy);
        if (slot && !right) slot->prefetched = false;
        disk->likely[e] = false;
    }
    disk->prefetches_left = 0;
}

void disk_want(struct disk *disk, int layer, const int32_t *counts, int tokens) {
    int experts = disk->d->routing.experts, kept = 0;
    bool lacks = false;
    judge_prefetches(disk, layer, counts);
    expert_cache_note_use(&disk->expert_cache, layer, counts, tokens);
    disk->layer = layer;
    disk->next = 0;
    for (int e = 0; e < experts; e++) {
        struct cache_slot *slot = slot_of(disk, layer, e);
        disk->needs[e] = !counts[e] || !is_on_disk(disk, layer, e) ? NEED_NONE : slot ? NEED_KEPT : NEED_READ;
        lacks |= disk->needs[e] == NEED_READ;
        kept += disk->needs[e] == NEED_KEPT;
    }
    /* The first missing expert needs a slot, however many later ones are here. */
    for (int e = experts - 1; e >= 0 && lacks && kept == disk->expert_cache.of_layer[layer]->count; e--) {
        if (disk->needs[e] != NEED_KEPT || slot_of(disk, layer, e)->filling) continue;
        expert_cache_vacate(&disk->expert_cache, slot_of(disk, layer, e));
        disk->needs[e] = NEED_READ;
        kept--;
    }
    for (int e = 0; e < experts; e++) {
        struct cache_slot *slot = slot_of(disk, layer, e);
        disk->misses += disk->needs[e] == NEED_READ;
        if (disk->needs[e] != NEED_KEPT) continue;
        (*(slot->prefetched ? &disk->misses : &disk->hits))++;
        disk->good_prefetches += slot->prefetched;
        slot->wanted = true;
        slot->prefetched = false;
    }
    start_fetches(disk);
}

void disk_release(struct disk *disk, int expert) {
    struct cache_slot *slot = slot_of(disk, disk->layer, expert);
    disk->passing -= disk->needs[expert] == NEED_READ && expert < disk->next;
    disk->needs[expert] = NEED_NONE;
    if (slot) slot->wanted = false;
}

/* A small cache needs all its slots for the running layer. */
void disk_prefetch(struct disk *disk, const uint8_t *likely) {
    int layer = disk->layer + 1;
    for (int e = 0; e < disk->d->routing.experts; e++)
        disk->likely[e] = likely[e] && is_on_disk(disk, layer, e) && !slot_of(disk, layer, e);
    bool pays = disk->accuracy >= MIN_ACCURACY && disk->expert_cache.of_layer[layer]->count > MAX_FETCHES;
    disk->next_prefetch = 0;
    disk->prefetches_left = pays ? MAX_PREFETCHES : 0;
    start_fetches(disk);
}

int disk_collect(struct disk *disk, bool wait) {
    start_fetches(disk);
    double began = wait ? clock_seconds() : 0;
    int parts = fetcher_collect(disk->fetcher, wait ? WAIT_SECONDS : 0);
    if (wait) disk->wait_nanoseconds += (uint64_t)((clock_seconds() - began) * 1e9);
    return parts;
}

void disk_unpack(struct disk *disk, int part, int worker) {
    fetcher_repack(disk->fetcher, part, worker);
}

static void give_up(struct disk *disk, int expert, const struct error *cause) {
    disk->failed = true;
    disk->failures++;
    error_set(&disk->failure, "expert %d of layer %d could not be read: %s", expert, disk->layer, cause->message);
    for (int e = 0; e < disk->d->routing.experts; e++) disk_release(disk, e);
    disk->prefetches_left = 0;
}

void disk_settle(struct disk *disk) {
    fetcher_settle(disk->fetcher);
    for (struct fetched ended; fetcher_take_ended(disk->fetcher, &ended);) {
        struct cache_slot *slot = ended.tag;
        slot->filling = false;
        if (!ended.failure) {
            expert_table_set_ram_copy(disk->experts, slot->expert, slot->bytes);
            continue;
        }
        if (slot->wanted) give_up(disk, slot->expert % disk->d->routing.experts, ended.failure);
        expert_cache_vacate(&disk->expert_cache, slot);
    }
    start_fetches(disk);
}

bool disk_is_reading(const struct disk *disk) {
    return fetcher_is_busy(disk->fetcher);
}

bool disk_has_failed(const struct disk *disk) {
    return disk->failed;
}

bool disk_check(struct disk *disk, struct error *error) {
    if (!disk->failed) return true;
    disk->failed = false;
    *error = disk->failure;
    return false;
}

bool disk_is_well(const struct disk *disk, struct error *fault) {
    return verifier_is_well(fetcher_verifier(disk->fetcher), fault);
}

struct disk_statistics disk_statistics(const struct disk *disk) {
    return (struct disk_statistics){disk->hits,
                                    disk->misses,
                                    disk->prefetches,
                                    disk->good_prefetches,
                                    fetcher_read_bytes(disk->fetcher),
                                    disk->failures,
                                    (double)disk->wait_nanoseconds / 1e9};
}
