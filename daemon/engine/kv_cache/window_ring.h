/* The sliding-window layers' pages in a long pass. Each layer takes its chunks in order, so a page that the window has
 * passed can serve a later chunk, and the pass needs no more pages than a window and a chunk. */
#pragma once

#include "daemon/engine/kv_cache/prefix_cache.h"

/* Gives the job window pages for `tokens`, of which some may repeat. Returns how many other jobs can run meanwhile. If
 * that would be fewer than `others`, takes nothing and returns -1. */
int window_ring_take(struct kv_cache *cache, const struct capacity *capacity, struct job *job, int tokens, int others);

/* After the pass: a page that was written again keeps only its last place, and the others get NO_WINDOW_PAGE. */
void window_ring_close(const struct kv_cache *cache, struct job *job);
