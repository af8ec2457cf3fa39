/* The RAM tier's slots, and taking over an earlier daemon's. */
#include "daemon/engine/kv_cache/tiers/ram_tier.h"

#include <stdlib.h>
#include <sys/sysinfo.h>

/* Raise the number when struct ram_slot or lay_out changes. */
#define LAYOUT "kmoe RAM tier 1"

enum { MAX_SLOTS = 1 << 20 }; /* of one kind */

/* The default budget differs from one start to the next, so a lasting tier is laid out for all of the host's RAM. */
static int64_t range_bytes(const struct ram_tier_setup *setup) {
    struct sysinfo host;
    if (!setup->lasting || sysinfo(&host) != 0) return setup->max_bytes;
    int64_t bytes = HUGE_PAGE_BYTES;
    while (bytes < (int64_t)host.totalram * host.mem_unit) bytes *= 2;
    return bytes;
}

static int64_t lay_out(struct ram_tier *tier) {
    char *base = tier->memory.base;
    int64_t size = 0;
    for (struct ram_range *range = tier->range; range < tier->range + RECORD_KINDS; range++) {
        int64_t slots = size + (int64_t)sizeof(int64_t);
        int64_t records = round_up(slots + range->count * (int64_t)sizeof *range->slots, HUGE_PAGE_BYTES);
        if (base) {
            range->used = (int32_t *)(base + size);
            range->slots = (struct ram_slot *)(base + slots);
            range->records = base + records;
        }
        size = records + range->count * range->bytes;
    }
    return size;
}

static struct ram_slot **bucket_of(const struct ram_tier *tier, const struct kv_identity *key) {
    return &tier->buckets[identity_hash(key, tier->seed) % tier->bucket_count];
}

static void add_key(struct ram_tier *tier, struct ram_slot *slot) {
    struct ram_slot **bucket = bucket_of(tier, &slot->key);
    slot->next = *bucket;
    *bucket = slot;
    tier->record_bytes += tier->range[slot->kind].bytes;
}

static void remove_key(struct ram_tier *tier, struct ram_slot *slot) {
    struct ram_slot **link = bucket_of(tier, &slot->key);
    while (*link != slot) link = &(*link)->next;
    *link = slot->next;
    slot->stamp = 0;
    tier->record_bytes -= tier->range[slot->kind].bytes;
    TAILQ_INSERT_HEAD(&tier->range[slot->kind].empty, slot, link);
}

static struct ram_slot *take_first(struct ram_slots *list) {
    struct ram_slot *slot = TAILQ_FIRST(list);
    if (slot) TAILQ_REMOVE(list, slot, link);
    return slot;
}

static void discard(struct ram_tier *tier, struct ram_slot *slot) {
    struct ram_range *range = &tier->range[slot->kind];
    kept_memory_discard(&tier->memory, ram_tier_bytes(tier, slot), range->bytes);
    tier->resident_bytes -= range->bytes;
    TAILQ_INSERT_HEAD(&range->discarded, slot, link);
}

bool ram_tier_shrink(struct ram_tier *tier) {
    struct ram_slot *slot = NULL;
    for (int kind = 0; kind < RECORD_KINDS && !slot; kind++) slot = take_first(&tier->range[kind].empty);
    if (slot)
        discard(tier, slot);
    else if ((slot = take_first(&tier->idle)))
        remove_key(tier, slot);
    return slot;
}

static int by_stamp(const void *a, const void *b) {
    uint64_t first = (*(struct ram_slot *const *)a)->stamp, second = (*(struct ram_slot *const *)b)->stamp;
    return (first > second) - (first < second);
}

static bool adopt_records(struct ram_tier *tier) {
    size_t count = 0;
    for (struct ram_range *range = tier->range; range < tier->range + RECORD_KINDS; range++)
        count += *range->used = (int32_t)max64(min64(*range->used, range->count), 0);
    struct ram_slot **slots = calloc(count + 1, sizeof(struct ram_slot *)), **next = slots;
    if (!slots) return false;
    for (enum record_kind kind = 0; kind < RECORD_KINDS; kind++) {
        const struct ram_range *range = &tier->range[kind];
        for (struct ram_slot *slot = range->slots; slot < range->slots + *range->used; *next++ = slot++)
            slot->kind = kind, slot->pins = 0, slot->untouched = false;
        tier->resident_bytes += *range->used * range->bytes;
    }
    qsort(slots, count, sizeof(struct ram_slot *), by_stamp);
    for (next = slots; next < slots + count; next++) {
        if (!(tier->clock = (*next)->stamp)) {
            discard(tier, *next);
            continue;
        }
        add_key(tier, *next);
        TAILQ_INSERT_TAIL(&tier->idle, *next, link);
    }
    free(slots);
    while (tier->resident_bytes > tier->max_bytes) ram_tier_shrink(tier);
    return true;
}

bool ram_tier_open(struct ram_tier *tier, const struct ram_tier_setup *setup, struct error *error) {
    *tier = (struct ram_tier){.max_bytes = setup->max_bytes};
    if (!tier->max_bytes) return true;
    TAILQ_INIT(&tier->idle);
    struct kv_identity layout = identity_extend(&setup->model, LAYOUT, sizeof LAYOUT);
    for (int kind = 0; kind < RECORD_KINDS; kind++) {
        struct ram_range *range = &tier->range[kind];
        range->bytes = setup->record_bytes[kind];
        range->count = range->bytes ? (int32_t)min64(range_bytes(setup) / range->bytes, MAX_SLOTS) : 0;
        TAILQ_INIT(&range->empty);
        TAILQ_INIT(&range->discarded);
        layout = identity_extend(&layout, (int64_t[]){range->bytes, range->count, sizeof *range->slots},
                                 3 * sizeof(int64_t));
        tier->bucket_count += range->count / 4 + 1;
    }
    arc4random_buf(&tier->seed, sizeof tier->seed);
    int64_t size = lay_out(tier);
    if (kept_memory_adopt(&tier->memory, size, &layout, setup->inherited) ||
        kept_memory_create(&tier->memory, size, &layout, setup->lasting, error)) {
        lay_out(tier);
        tier->buckets = calloc(tier->bucket_count, sizeof(struct ram_slot *));
        if (tier->buckets && (!tier->memory.adopted || adopt_records(tier))) return true;
        error_set(error, "out of memory");
    }
    ram_tier_close(tier);
    return false;
}

void ram_tier_close(struct ram_tier *tier) {
    kept_memory_close(&tier->memory);
    free(tier->buckets);
    *tier = (struct ram_tier){0};
}

struct ram_slot *ram_tier_find(const struct ram_tier *tier, const struct kv_identity *key) {
    struct ram_slot *slot = tier->buckets ? *bucket_of(tier, key) : NULL;
    while (slot && !identity_equals(&slot->key, key)) slot = slot->next;
    return slot;
}

/* One whose memory is not resident yet, if the budget allows. */
static struct ram_slot *grow(struct ram_tier *tier, struct ram_range *range) {
    if (tier->resident_bytes + range->bytes > tier->max_bytes) return NULL;
    struct ram_slot *slot = take_first(&range->discarded);
    if (!slot && *range->used < range->count) {
        slot = &range->slots[(*range->used)++];
        slot->untouched = true;
    }
    if (slot) tier->resident_bytes += range->bytes;
    return slot;
}

struct ram_slot *ram_tier_reserve(struct ram_tier *tier, enum record_kind kind, const struct kv_identity *key) {
    struct ram_range *range = &tier->range[kind];
    struct ram_slot *slot;
    if (!range->count || range->bytes > tier->max_bytes) return NULL;
    while (!(slot = take_first(&range->empty)) && !(slot = grow(tier, range)))
        if (!ram_tier_shrink(tier)) return NULL;
    slot->key = *key;
    slot->kind = kind;
    slot->pins = 1;
    add_key(tier, slot);
    return slot;
}

void ram_tier_populate(const struct ram_tier *tier, struct ram_slot *slot) {
    if (slot->untouched)
        store_prefault(ram_tier_bytes(tier, slot), tier->range[slot->kind].bytes, tier->memory.descriptor >= 0, false);
    slot->untouched = false;
}

void ram_tier_publish(struct ram_tier *tier, struct ram_slot *slot) {
    slot->stamp = ++tier->clock;
}

void ram_tier_pin(struct ram_tier *tier, struct ram_slot *slot) {
    if (!slot->pins++) TAILQ_REMOVE(&tier->idle, slot, link);
}

void ram_tier_unpin(struct ram_tier *tier, struct ram_slot *slot) {
    if (--slot->pins) return;
    if (!slot->stamp) {
        remove_key(tier, slot);
        return;
    }
    slot->stamp = ++tier->clock;
    TAILQ_INSERT_TAIL(&tier->idle, slot, link);
}

void ram_tier_drop(struct ram_tier *tier, struct ram_slot *slot) {
    if (slot->pins) return;
    TAILQ_REMOVE(&tier->idle, slot, link);
    remove_key(tier, slot);
}
