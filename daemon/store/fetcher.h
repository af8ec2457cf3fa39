/* Brings experts from the model's files to slots in memory: band by band through a ring of buffers, as a load does.
 * The CPU's workers repack the bands, and one thread calls all the rest. */
#pragma once

#include "daemon/store/expert_table.h"
#include "daemon/store/verifier.h"

enum { MAX_FETCHES = 64 };

struct fetcher;

struct fetched {
    void *tag;
    const struct error *failure; /* NULL, or valid until the next call */
};

struct fetcher *fetcher_create(const struct checkpoint *checkpoint, const struct expert_table *experts, int workers,
                               struct error *error);
void fetcher_destroy(struct fetcher *fetcher);

struct verifier *fetcher_verifier(const struct fetcher *fetcher);

/* Whether all earlier reads have begun, and another could. */
bool fetcher_has_room(const struct fetcher *fetcher);
/* Starts reading an expert. Call it only if fetcher_has_room. */
void fetcher_add(struct fetcher *fetcher, int layer, int expert, uint8_t *slot, void *tag);

/* Waits up to `seconds` for a first read to end, and returns how many bands are in. Each needs fetcher_repack, on any
 * worker, and then all need fetcher_settle. */
int fetcher_collect(struct fetcher *fetcher, double seconds);
void fetcher_repack(struct fetcher *fetcher, int band, int worker);
void fetcher_settle(struct fetcher *fetcher);

bool fetcher_is_busy(const struct fetcher *fetcher);

/* False if no more experts have ended. */
bool fetcher_take_ended(struct fetcher *fetcher, struct fetched *fetched);

/* Since the start. Any thread may call it. */
uint64_t fetcher_read_bytes(const struct fetcher *fetcher);
