/* The thread that moves records between the KV pool, the RAM tier and the disk tier. The engine's thread calls these.
 * Only mover_flush and mover_destroy wait for the disk. */
#pragma once

#include "daemon/engine/kv_cache/disk/disk_tier.h"
#include "daemon/engine/kv_cache/tiers/ram_tier.h"

/* One record, and its place in the KV pool. */
struct kv_record {
    enum record_kind kind;
    int32_t place;               /* the number of its page, window page or state slot */
    struct kv_identity identity; /* of the tokens up to its end */
    int32_t drafter_end;         /* of its page; see struct kv_cache */
    bool is_tail;                /* see prefix_cache.c */
};

/* Moves that someone waits for. Start with zeros. */
struct move_group {
    int pending;
    bool urgent; /* they go before others */
};

/* A record that is wanted in the pool. Start with zeros but for `record`. */
struct record_load {
    struct kv_record record;
    bool claimed;
    bool succeeded; /* once its group is done. It has then set record.drafter_end */

    /* The mover's own. */
    struct ram_slot *slot; /* pinned */
    char *fetched;
};

/* The KV pool's memory. The mover's thread calls the functions. */
struct pool_access {
    int64_t record_bytes[RECORD_KINDS];
    int places[RECORD_KINDS];
    void *context;
    bool (*copy)(void *context, struct record_copy copy); /* as model_copy_record */
    void (*populate)(void *context, int32_t page);        /* optional, as model_populate_page */
};

struct mover_setup {
    struct pool_access pool;
    struct ram_tier *ram;
    struct disk_tier *disk; /* or NULL */
    /* A disk that ends no transfer for so long has stalled. Jobs then do without it, until it ends one. */
    double disk_timeout_seconds;
};

struct mover_counters {
    int64_t ram_bytes, max_ram_bytes;
    int64_t pages_from_ram, pages_from_disk;
    bool clearing;
};

struct mover;

/* What a record takes in a tier: its bytes in the pool, padding, and its drafter_end. */
int64_t mover_stored_bytes(int64_t record_bytes);

/* Both tiers outlive it. The thread gets the caller's CPU affinity. */
struct mover *mover_create(const struct mover_setup *setup, struct error *error);
/* Finishes all moves first. */
void mover_destroy(struct mover *mover);
/* `wake` is called when a group is done, under a lock. */
void mover_set_wake(struct mover *mover, void (*wake)(void *context), void *context);

/* Has the pool's first pages populated, when there is nothing to copy. */
void mover_populate(struct mover *mover, int32_t pages);

/* Whether a tier has the record, or is about to. */
bool mover_has(struct mover *mover, enum record_kind kind, const struct kv_identity *identity);

/* Where a record is to be, beside the pool. */
enum save_targets { SAVE_TO_RAM = 1, SAVE_TO_DISK = 2, DROP_FROM_RAM = 4 };

/* Makes it the most recently used in those tiers, and copies it to any that lacks it and has room. Its place must not
 * change before mover_vacate. */
void mover_save(struct mover *mover, const struct kv_record *record, int targets);
/* Before a place is written. Saves that have yet to read it join the optional `group`, and the result says whether any
 * did. It waits for others to copy; one that would first have to wait for the disk is given up. */
bool mover_vacate(struct mover *mover, enum record_kind kind, int32_t place, struct move_group *group);

/* Keeps a record in RAM, if it is there, so that saves do not evict it. mover_unclaim must follow. */
void mover_claim(struct mover *mover, struct record_load *load);
/* Optional: reads a claimed record into memory if only the disk has it, so that its load needs no disk. */
void mover_fetch(struct mover *mover, struct record_load *load, struct move_group *group);
/* Copies a claimed record to record.place, after any save has read that. `load` lasts until the group is done. */
void mover_load(struct mover *mover, struct record_load *load, struct move_group *group);
void mover_unclaim(struct mover *mover, struct record_load *load);

static inline bool record_load_is_in_memory(const struct record_load *load) {
    return load->slot || load->fetched;
}

bool mover_is_done(struct mover *mover, const struct move_group *group);
/* For a group of loads that are in memory. */
void mover_await(struct mover *mover, struct move_group *group);
/* The group is then done. Its loads fail unless they have begun to copy, and its saves go on by themselves. */
void mover_cancel(struct mover *mover, struct move_group *group);

/* Waits for all moves. */
void mover_flush(struct mover *mover);
/* Starts to empty the RAM tier. No record is saved or found until that and all writes to the disk have ended. */
void mover_clear(struct mover *mover);

/* Any thread may call it. */
struct mover_counters mover_count(struct mover *mover);
