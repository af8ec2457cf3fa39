/* The records of a folder by key and in LRU order, in memory. Any thread may call these, and none does I/O. */
#pragma once

#include <pthread.h>
#include <stddef.h>
#include <sys/queue.h>

#include "proto/support/cache_folder.h"

TAILQ_HEAD(record_list, indexed_record);

struct record_index {
    pthread_mutex_t lock;
    void *tree;                 /* for tsearch */
    struct record_list by_use;  /* the head is evicted first */
    struct record_list changed; /* forgotten or touched, in that order, and their files not yet */
    int64_t records, bytes;
    int64_t latest_use; /* each use is later than this, even if the clock is set back */
};

void record_index_init(struct record_index *index);
void record_index_free(struct record_index *index);

bool record_index_has(struct record_index *index, const struct disk_key *key);
/* Both return false if it is absent. A forgotten record counts as absent, but its bytes count until its file is gone.
 */
bool record_index_touch(struct record_index *index, const struct disk_key *key);
bool record_index_forget(struct record_index *index, const struct disk_key *key);

/* For a file that was written just now, whatever was there before. Sets file->used. */
void record_index_add(struct record_index *index, struct record_file *file);
/* Takes note of a file as it was found, or of its absence. */
void record_index_note(struct record_index *index, const struct record_file *file);
/* Likewise for all the files of the folder, which it sorts. */
void record_index_replace(struct record_index *index, struct record_file *files, size_t count);

bool record_index_has_changes(struct record_index *index);
/* Gives a record whose file is due for removal, with `bytes` of -1, or `with_uses` for a new mtime. False for none. */
bool record_index_take_change(struct record_index *index, bool with_uses, struct record_file *file);
/* If the records take more than `max_bytes`, removes the least recently used one and gives its key. */
bool record_index_evict(struct record_index *index, int64_t max_bytes, struct disk_key *key);

/* `records` may be NULL. */
int64_t record_index_bytes(struct record_index *index, int64_t *records);
