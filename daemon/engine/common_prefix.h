/* Requests with a common start compute it once: a follower waits until its leader has put that in the prefix cache. */
#pragma once

#include "daemon/engine/kv_cache/prefix_cache.h"

/* Chooses a job's leader among those before it in the list, if any has its first page. */
void common_prefix_find_leader(const struct kv_cache *cache, struct job_list *jobs, struct job *job);
/* For a job that has been taken off the list. */
void common_prefix_replace_leader(const struct kv_cache *cache, struct job_list *jobs, const struct job *gone);

/* Sets each job's `follows`. */
void common_prefix_update(const struct kv_cache *cache, const struct capacity *capacity, struct job_list *jobs);
