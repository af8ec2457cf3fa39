/* Which of a job's records the tiers are to keep. */
#pragma once

#include "daemon/engine/kv_cache/entries.h"

/* After a commit that has added its cached pages from `first` on. */
void write_through_new_pages(struct kv_cache *cache, struct job *job, int first);
/* Once no pass will write to its pages, which it may have released. */
void write_through_conversation(struct kv_cache *cache, const struct job *job);
