/* The KV cache's RAM tier, --cache-ram: records under keys, with LRU eviction. The caller locks. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "daemon/engine/kv_cache/tiers/kept_memory.h"
#include "daemon/model/kv_records.h"

/* The place of one record. It lies in the tier's memory. */
struct ram_slot {
    struct kv_identity key;
    /* When it was last used. It is 0 before the key or any byte changes, and set after the last, so the next daemon
     * takes no record that a crash has left half written. */
    _Atomic uint64_t stamp;

    /* Each daemon makes these anew. */
    enum record_kind kind;
    int pins;
    bool untouched;        /* its bytes have never been written */
    struct ram_slot *next; /* in its bucket */
    TAILQ_ENTRY(ram_slot) link;
};

TAILQ_HEAD(ram_slots, ram_slot);

/* Each kind of record has a range of the sparse memory in which it could take the whole budget. */
struct ram_tier {
    struct kept_memory memory;
    int64_t max_bytes, resident_bytes, record_bytes;
    struct ram_range {
        int64_t bytes; /* of a record */
        int32_t count;
        int32_t *used; /* in the memory: no slot from here on has been taken */
        struct ram_slot *slots;
        char *records;
        struct ram_slots empty, discarded; /* slots without a record, whose memory is resident or not */
    } range[RECORD_KINDS];
    struct ram_slots idle; /* whole and not pinned; the head is evicted first */
    struct ram_slot **buckets;
    uint64_t bucket_count, seed, clock;
};

struct ram_tier_setup {
    int64_t max_bytes;
    int64_t record_bytes[RECORD_KINDS]; /* whole pages of memory; 0 for a kind that the model lacks */
    struct kv_identity model;
    bool lasting;  /* see kept_memory_create */
    int inherited; /* an earlier daemon's descriptor, or -1. It stays the caller's */
};

/* After a failure the tier takes no record, as with a `max_bytes` of 0. Either way, call ram_tier_close. */
bool ram_tier_open(struct ram_tier *tier, const struct ram_tier_setup *setup, struct error *error);
void ram_tier_close(struct ram_tier *tier);

/* The slot with this key, which may still be waiting for its bytes; or NULL. */
struct ram_slot *ram_tier_find(const struct ram_tier *tier, const struct kv_identity *key);
/* A pinned slot for a new key. NULL if pinned ones leave no room. */
struct ram_slot *ram_tier_reserve(struct ram_tier *tier, enum record_kind kind, const struct kv_identity *key);
/* Before its bytes are written. It needs no lock. */
void ram_tier_populate(const struct ram_tier *tier, struct ram_slot *slot);
/* Once they are. */
void ram_tier_publish(struct ram_tier *tier, struct ram_slot *slot);

/* A pinned record is not evicted. After its last pin it is the most recently used, or gone if it is not whole. */
void ram_tier_pin(struct ram_tier *tier, struct ram_slot *slot);
void ram_tier_unpin(struct ram_tier *tier, struct ram_slot *slot);
/* Does nothing to a pinned one. */
void ram_tier_drop(struct ram_tier *tier, struct ram_slot *slot);
/* Gives back an empty slot's memory, or else empties the least recently used. False if all that is left is pinned. */
bool ram_tier_shrink(struct ram_tier *tier);

static inline char *ram_tier_bytes(const struct ram_tier *tier, const struct ram_slot *slot) {
    const struct ram_range *range = &tier->range[slot->kind];
    return range->records + (slot - range->slots) * range->bytes;
}
