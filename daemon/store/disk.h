/* The disk tier: experts that stay in the model's files, and come into a cache as passes want them. The model's thread
 * calls all of this, but where it says otherwise. */
#pragma once

#include <stdatomic.h>

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/store/expert_table.h"

struct disk;

/* Since the start. An expert counts once in each pass that wants it. */
struct disk_statistics {
    uint64_t hits, misses;                /* one that was read ahead is a miss */
    uint64_t prefetches, good_prefetches; /* those that were read ahead, and of them those that were then wanted */
    uint64_t read_bytes, failures;
    double wait_seconds; /* with nothing to compute */
};

/* What these point to outlives it. */
struct disk *disk_create(const struct checkpoint *checkpoint, struct expert_table *experts, int workers,
                         struct error *error);
/* Gives the experts' checksums some seconds to be taken, unless `cancel` is set. */
void disk_await_checksums(const struct disk *disk, const atomic_bool *cancel);
void disk_destroy(struct disk *disk);

/* Whether a layer has experts on disk. `disk` may be NULL. */
bool disk_serves(const struct disk *disk, int layer);

/* Begins a layer, whose `tokens` have chosen each expert counts [experts] times. Experts arrive in the order of their
 * numbers, and stay until they are released in that order; later ones may have to wait for that. The expert
 * table has a RAM copy of each that has arrived. */
void disk_want(struct disk *disk, int layer, const int32_t *counts, int tokens);
void disk_release(struct disk *disk, int expert);

/* From so many tokens on, a pass wants nearly every expert. */
static inline int64_t disk_tokens_for_all(const struct routing *routing) {
    return ceil_div((int64_t)4 * routing->experts, routing->top_k);
}

/* The next layer will probably want the experts that `likely` [experts] marks. They are read once this layer's have
 * been, if prefetches have lately been good. */
void disk_prefetch(struct disk *disk, const uint8_t *likely);

/* Returns how many parts of experts have come in; with `wait`, it gives a first one a moment. Each needs disk_unpack,
 * on any worker, and then all need disk_settle. */
int disk_collect(struct disk *disk, bool wait);
void disk_unpack(struct disk *disk, int part, int worker);
void disk_settle(struct disk *disk);
bool disk_is_reading(const struct disk *disk);

/* Once a wanted expert cannot be read, nothing is wanted any more, until disk_check has told why. Collect the
 * reads that are under way before the next layer. */
bool disk_has_failed(const struct disk *disk);
bool disk_check(struct disk *disk, struct error *error);

/* Any thread may call these. The first is false while a file has changed or cannot be read. */
bool disk_is_well(const struct disk *disk, struct error *fault);
struct disk_statistics disk_statistics(const struct disk *disk);
