/* A record's file: its bytes, zeros, and a footer that ends a block of 4096. docs/kv-cache.md describes the format. */
#pragma once

#include <limits.h>
#include <xxhash.h>

#include "daemon/engine/kv_cache/disk/disk_tier.h"

/* Where each byte of a file is in memory. It starts as zeros, and serves one transfer after another. */
struct record_layout {
    /* The whole file, aligned for O_DIRECT: the caller's own parts while they are aligned, and then `rest`. */
    struct iovec vectors[IOV_MAX];
    int vector_count;
    int64_t bytes, file_bytes;
    int64_t direct_bytes; /* those before `rest` */
    uint8_t *rest;
    int64_t rest_room;
    XXH3_state_t *hash;
};

/* False for lack of memory. */
bool record_lay_out(struct record_layout *layout, const struct disk_transfer *transfer);

/* Before a write: fills `rest`. */
void record_seal(struct record_layout *layout, const struct disk_transfer *transfer);
/* After a read: hands `rest` to the caller's parts. False unless the file is what record_seal makes of them. */
bool record_unseal(struct record_layout *layout, const struct disk_transfer *transfer);

/* It may be used again. */
void record_layout_free(struct record_layout *layout);
