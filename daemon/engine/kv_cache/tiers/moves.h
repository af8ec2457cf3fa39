/* What the mover's files share. A save goes from the pool to a slot of the RAM tier, and from there to the disk. A load
 * goes from a slot to the pool. Where only the disk has the record, or is to get it, a buffer stands in for the slot.
 * All of these functions need the mover's lock. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "daemon/engine/kv_cache/tiers/mover.h"

enum move_kind { MOVE_SAVE, MOVE_LOAD, MOVE_FETCH };

TAILQ_HEAD(move_list, record_move);

struct record_move {
    enum move_kind kind;
    struct kv_record record;
    struct kv_identity key;
    bool urgent;
    bool to_disk, unread, listed; /* of a save: it has yet to read its place; it is in the mover's `saves` */
    struct record_load *load;     /* of the others; NULL once nobody waits for it */
    struct move_group *group;
    struct ram_slot *slot; /* pinned */
    char *buffer;
    struct iovec part;
    struct disk_transfer transfer;
    struct move_list *queue; /* NULL while it copies */
    TAILQ_ENTRY(record_move) link, save_link;
};

/* The moves to the disk, or those from it. */
struct disk_lane {
    struct move_list waiting; /* for a buffer */
    struct move_list on_disk;
    int buffers;
    int64_t buffer_bytes;
    bool stalled;
};

struct mover {
    struct mover_setup setup;
    pthread_t thread;
    sem_t work; /* the disk's thread posts it under that tier's lock, so it cannot be a condition of this one */

    pthread_mutex_t lock; /* guards what follows, the RAM tier, and the groups */
    pthread_cond_t progress;
    struct move_list copies;   /* to or from the pool, in order */
    struct move_list saves;    /* those that have yet to read their place, or whose record is only in a buffer */
    int *unread[RECORD_KINDS]; /* [places]: the saves that have yet to read each */
    int moves;
    struct disk_lane writes, reads;
    double disk_progress; /* clock_seconds when a transfer last ended, or an idle lane got one */
    struct spare_buffers {
        void *first; /* each starts with the next one's address */
        int count;
    } spares[RECORD_KINDS];
    int32_t populated_pages, pages_to_populate;
    bool stopping;
    void (*wake)(void *context);
    void *wake_context;
    struct mover_counters counters;
};

static inline int64_t stored_bytes(const struct mover *mover, enum record_kind kind) {
    return mover_stored_bytes(mover->setup.pool.record_bytes[kind]);
}

/* moves.c */
struct kv_identity move_key(enum record_kind kind, const struct kv_identity *identity);
/* NULL for lack of memory. */
struct record_move *move_create(struct mover *mover, enum move_kind kind, const struct kv_record *record);
char *move_bytes(const struct mover *mover, const struct record_move *move);
/* Takes it out of its queue, and puts it in this one, if any: first if it is urgent. */
void move_requeue(struct record_move *move, struct move_list *queue);
void move_join(struct record_move *move, struct move_group *group);
void move_leave_group(struct mover *mover, struct record_move *move);
/* Nobody need wait for it any longer: it will not touch its place in the pool or its `load`. */
void move_leave_pool(struct mover *mover, struct record_move *move);
/* Frees it, whether or not it has done its work. The disk must not have it. */
void move_end(struct mover *mover, struct record_move *move);
/* Among `saves`, or NULL. */
struct record_move *move_find_save(const struct mover *mover, const struct kv_identity *key);

/* disk_lanes.c */
struct disk_key disk_key_of(const struct kv_identity *key);
/* For a move that has a slot or a buffer. */
void lanes_send(struct mover *mover, struct record_move *move);
void lanes_return_buffer(struct mover *mover, struct record_move *move);
/* Takes in the transfers that have ended, looks for a stall, and gives out buffers. */
void lanes_advance(struct mover *mover);
/* The clock_seconds at which the disk will have stalled, or 0. */
double lanes_deadline(const struct mover *mover);
/* With no move under way: leaves the buffers for a restore of pages, or none. */
void lanes_keep_spares(struct mover *mover, bool for_restore);
