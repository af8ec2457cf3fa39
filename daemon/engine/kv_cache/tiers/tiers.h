/* What keeps KV pages and states beyond the pool and beyond this process. The prefix cache says which of its records
 * are worth keeping, and when their places are taken for others. The engine's thread calls all of this.
 *
 * A GPU's records are written through to the RAM tier. A pool in RAM needs no copy there: its records move to that tier
 * as they are evicted, and back out when they are restored. Either way they are written through to the disk. */
#pragma once

#include "daemon/engine/kv_cache/tiers/mover.h"

/* What a place in the pool holds. It lies beside the pool's memory, so that the next daemon can adopt both. */
struct catalogue_cell {
    struct kv_identity identity;
    int32_t drafter_end;
    uint64_t note; /* this daemon's: the number of the last note about it */
    /* When it was last used. It is 0 before the place is written, and set afterwards, as in struct ram_slot. */
    _Atomic uint64_t stamp;
};

struct tiers_setup {
    struct mover_setup mover;
    bool pool_is_in_ram;
    /* Optional: tiers_catalogue_bytes of zeros, or an earlier daemon's catalogue of the pool as it is. */
    void *catalogue;
};

struct tiers {
    struct tiers_setup setup;
    struct mover *mover;
    struct catalogue_cell *cells[RECORD_KINDS]; /* [places][2]: a full page's record, and a tail's */
    void *own_catalogue;
    uint64_t clock;
    struct record_note {
        struct kv_record record;
        const int32_t *drafter_end;
    } * notes;
    size_t note_count, note_room;
    uint64_t notes_taken;         /* before those */
    struct move_group *evictions; /* if set, a page that is evicted is read later, as a part of this group */
    bool discards;                /* nothing is saved */
};

int64_t tiers_catalogue_bytes(const int places[RECORD_KINDS]);

/* All that the setup points to outlives it. NULL on failure. */
struct tiers *tiers_create(const struct tiers_setup *setup, struct error *error);
/* Finishes the moves that have begun. Takes NULL. */
void tiers_destroy(struct tiers *tiers);

/* The records of the catalogue, the least recently used first, which the caller frees. NULL for lack of memory. The
 * catalogue is then empty. */
struct kv_record *tiers_take_catalogue(struct tiers *tiers, size_t *count);

/* Notes that a record is worth keeping, and has just been used. A drafter may yet add its rows, so it and
 * `*drafter_end` are read only from tiers_write_notes on. */
void tiers_keep(struct tiers *tiers, struct kv_record record, const int32_t *drafter_end);
void tiers_write_notes(struct tiers *tiers);

/* Before a place is written, or once the prefix cache has forgotten it. Returns whether it is yet to be read, as a part
 * of `evictions`. Takes NULL. */
bool tiers_evict(struct tiers *tiers, enum record_kind kind, int32_t place);

/* For a page that is taken. The pool's memory up to a little past it is faulted in by the mover's thread, so that the
 * workers do not wait for that in a pass. Takes NULL. */
void tiers_populate_ahead(struct tiers *tiers, int32_t page);
