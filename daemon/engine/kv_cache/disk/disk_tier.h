/* The KV cache's disk tier, --cache-dir: records under keys, which outlast the daemon. It knows nothing of pages or
 * models. Its own threads do all the I/O. Any thread may call these, and only open, flush and close wait for the disk.
 */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>
#include <sys/uio.h>

#include "proto/support/cache_folder.h"
#include "proto/support/error.h"

enum disk_state { DISK_PENDING, DISK_DONE, DISK_FAILED };

/* One record on its way. The caller keeps this, `parts` and their memory as they are while it is pending. */
struct disk_transfer {
    struct disk_key key;
    /* The record's bytes, in order. Up to the first part whose address or length is no multiple of 4096, nothing is
     * copied. */
    const struct iovec *parts;
    int part_count;
    /* A read fails if the record is absent, damaged or of another size. That record is then removed, and the parts may
     * hold anything. A write fails if there is no room. */
    _Atomic enum disk_state state;
    TAILQ_ENTRY(disk_transfer) link; /* the tier's own */
};

struct disk_tier_counters {
    const char *path; /* absolute; it lasts as long as the tier */
    int64_t records, bytes, max_bytes;
    int64_t read_bytes, written_bytes;
    int64_t damaged_records, failed_writes;
};

struct disk_tier;

/* Makes the folder if it is absent. NULL on failure. */
struct disk_tier *disk_tier_open(const char *folder, int64_t max_bytes, struct error *error);

/* The tier's threads call `wake` after a transfer has ended, under a lock: it must not call the tier. NULL for none. */
void disk_tier_set_wake(struct disk_tier *tier, void (*wake)(void *context), void *context);

/* By the index in memory; a read may still fail. A record counts from the end of its write. */
bool disk_tier_has(struct disk_tier *tier, const struct disk_key *key);
/* Makes a record the most recently used, as writing does and reading does not. False if it is absent. */
bool disk_tier_touch(struct disk_tier *tier, const struct disk_key *key);
/* For a record that will not be wanted again. */
void disk_tier_forget(struct disk_tier *tier, const struct disk_key *key);

/* Both queue the transfer, with no limit. Reads go first, and each kind starts in order. Writing a record that is
 * there already only touches it. */
void disk_tier_read(struct disk_tier *tier, struct disk_transfer *transfer);
void disk_tier_write(struct disk_tier *tier, struct disk_transfer *transfer);

struct disk_tier_counters disk_tier_count(struct disk_tier *tier);

/* Waits until no transfer is pending. */
void disk_tier_flush(struct disk_tier *tier);
/* Flushes first. Takes NULL. */
void disk_tier_close(struct disk_tier *tier);
