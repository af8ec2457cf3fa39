/* The thread that moves records between the KV pool, the RAM tier and the disk tier. The engine's thread calls these.
 */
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
    bool cancelled;
};

struct record_move {
    struct kv_record record;
    bool succeeded; /* of a load, once its group is done. It has then set record.drafter_end */

    /* The mover's own. */
    bool loads, to_disk, urgent;
    struct move_group *group;
    struct ram_slot *slot; /* pinned */
    char *buffer;          /* in place of a slot, for the disk */
    struct iovec part;
    struct disk_transfer transfer;
    TAILQ_ENTRY(record_move) link;
};

/* The KV pool's memory. */
struct pool_access {
    int64_t record_bytes[RECORD_KINDS];
    int places[RECORD_KINDS];
    void *context;
    bool (*copy)(void *context, struct record_copy copy); /* as model_copy_record, on the mover's thread */
};

struct mover_counters {
    int64_t ram_bytes, max_ram_bytes;
    int64_t pages_from_ram, pages_from_disk;
};

struct mover;

/* What a record takes in a tier: its bytes in the pool, padding, and its drafter_end. */
int64_t mover_stored_bytes(int64_t record_bytes);

/* Both tiers outlive it, and `disk` may be NULL. The thread gets the caller's CPU affinity. */
struct mover *mover_create(const struct pool_access *pool, struct ram_tier *ram, struct disk_tier *disk,
                           struct error *error);
/* Finishes all moves first. */
void mover_destroy(struct mover *mover);
/* `wake` is called when a group is done, under a lock. */
void mover_set_wake(struct mover *mover, void (*wake)(void *context), void *context);

/* Whether a tier has the record, or is about to. */
bool mover_has(struct mover *mover, enum record_kind kind, const struct kv_identity *identity);

/* Where a record is to be, beside the pool. */
enum save_targets { SAVE_TO_RAM = 1, SAVE_TO_DISK = 2, DROP_FROM_RAM = 4 };

/* Makes it the most recently used in those tiers, and copies it to any that lacks it and has room. Its place must not
 * change until mover_settle, or until the optional `group` is done. */
void mover_save(struct mover *mover, const struct kv_record *record, int targets, struct move_group *group);
/* Waits until no save has yet to read this place. */
void mover_settle(struct mover *mover, enum record_kind kind, int32_t place);

/* The first keeps a record in RAM, so that saves do not evict it. The second must follow, with record.place set; it
 * writes there after all earlier saves to RAM have read. `move` lasts until its group is done. */
void mover_claim(struct mover *mover, struct record_move *move);
void mover_load(struct mover *mover, struct record_move *move, struct move_group *group);

bool mover_is_done(struct mover *mover, const struct move_group *group);
/* Waits for the group. With `cancel`, its loads fail unless they have begun. */
void mover_await(struct mover *mover, struct move_group *group, bool cancel);

/* Waits for all moves. */
void mover_flush(struct mover *mover);

/* Any thread may call it. */
struct mover_counters mover_count(struct mover *mover);
