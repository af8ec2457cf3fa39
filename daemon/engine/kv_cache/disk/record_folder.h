/* The folder's files: keeps them within their limit, and the index true to them while other daemons and kmoe cache
 * change them too. Any thread may use `index` and record_folder_open_file, and one thread at a time the rest. */
#pragma once

#include <stdatomic.h>

#include "daemon/engine/kv_cache/disk/record_index.h"
#include "proto/support/error.h"

struct record_folder {
    char *path; /* --cache-dir, absolute */
    int64_t max_bytes;
    struct record_index index;
    atomic_int descriptor; /* of the subfolder; -1 while a full disk has no room for it */
    int events;            /* inotify's descriptor, or -1 */
    int64_t partial_bytes; /* of this daemon's unfinished files */
    uint64_t nonce;
    double uses_due; /* clock_seconds at which touched records get their mtimes; 0 if there are none */
};

/* Either way, call record_folder_close. */
bool record_folder_open(struct record_folder *folder, const char *path, int64_t max_bytes, struct error *error);
void record_folder_close(struct record_folder *folder);

/* Takes in what others have changed, and applies some of the index's changes to the files. True if more may be left.
 * Uses wait for `uses_due`, unless it is the `last` time. */
bool record_folder_update(struct record_folder *folder, bool last);

/* Returns a descriptor for reading. On failure, returns -1 with errno, which is EBADMSG for a file of another size. */
int record_folder_open_file(struct record_folder *folder, const struct disk_key *key, int64_t bytes);

struct partial_record {
    struct record_file file;
    struct record_name name;
    int descriptor;
};

/* These return 0 or an errno. The first evicts what it must, and creates a file for partial->file. It gives E2BIG for
 * one above the limit, and EAGAIN if unfinished files take its room. Once it has succeeded, call the second with the
 * write's result: that gives the file its name or removes it, and closes it. */
int record_folder_begin(struct record_folder *folder, struct partial_record *partial);
int record_folder_end(struct record_folder *folder, struct partial_record *partial, int cause);
