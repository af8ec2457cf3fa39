/* Bringing a job's prefix back from the tiers, while other jobs run. */
#pragma once

#include "daemon/engine/kv_cache/match.h"

/* For a job that holds nothing. If the tiers take it further than the pool, it takes all its pages and is restoring. */
bool restore_begin(struct kv_cache *cache, struct job *job);
/* Otherwise, after its match: takes its other pages. It is restoring until what they held has gone to the RAM tier. */
void restore_take_pages(struct kv_cache *cache, struct job *job);

bool restore_is_done(const struct kv_cache *cache, const struct job *job);
/* Puts what has arrived in the prefix cache, where the job can now match it. A job that has loaded anything is left
 * with no pages. */
void restore_end(struct kv_cache *cache, struct job *job);

/* At the start: enters what the tiers' catalogue lists, as an earlier daemon left it. False for lack of memory. */
bool restore_adopt_pool(struct kv_cache *cache);
