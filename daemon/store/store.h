/* The store: the host's weights, in one memfd of sealed size, with each shard's range on its NUMA node. */
#pragma once

#include "daemon/placement/plan.h"
#include "proto/support/error.h"

enum { HUGE_PAGE_BYTES = 2 << 20 };

struct store {
    void *base; /* a multiple of HUGE_PAGE_BYTES */
    int64_t size;
    int descriptor;
    struct store_pages *pages;
};

/* Maps room for the plan's shards, in a file with `extra_bytes` after them. It takes no memory until it is filled. NULL
 * on failure. */
struct store *store_create(const struct plan *plan, int64_t extra_bytes, struct error *error);
/* Maps one that is full already, through a descriptor of its own. */
struct store *store_adopt(const struct plan *plan, int descriptor, int64_t size, bool huge, struct error *error);
void store_destroy(struct store *store);

/* Maps a file, or with -1 anonymous memory, at a multiple of HUGE_PAGE_BYTES. NULL on failure. */
void *store_map_aligned(int descriptor, int64_t size);

/* Backs a range with memory, in huge pages where the kernel grants them. Call it before the first write to the range,
 * from any thread. */
void store_populate(struct store *store, int64_t offset, int64_t size);

/* Whether nearly all of some shard got huge pages. */
bool store_is_huge(const struct store *store);

/* Keeps the mapping out of swap. */
void store_lock(struct store *store);

/* Also makes it read-only, after which a GPU's driver cannot pin it. */
bool store_protect(struct store *store, struct error *error);

/* For an element of an array that is filled from its start, in a mapping from store_map_aligned or an anonymous one.
 * Has the kernel back the pages that begin in it, and with `is_first` the one that it begins in. A memfd gets huge
 * pages, which it seldom does unasked. No byte changes, so others may be using them. */
void store_prefault(char *from, int64_t bytes, bool is_memfd, bool is_first);
