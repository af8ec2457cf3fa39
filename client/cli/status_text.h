/* The daemon's status, for people. */
#pragma once

#include "proto/kmoe.pb-c.h"

/* The daemon, its model, the queue and the KV cache. */
void status_print_summary(const Kmoe__Status *status);
/* Rates and drafts since the start. */
void status_print_totals(const Kmoe__Status *status);
/* By NUMA node and by device. */
void status_print_memory(const Kmoe__Status *status);

/* The KV cache on disk, the experts on disk and on other hosts, and their work since `before`, or with NULL since the
 * start. */
void status_print_elsewhere(const Kmoe__Status *now, const Kmoe__Status *before);

/* The part of status_print_elsewhere that is about --cache-dir. */
void status_print_cache_folder(const Kmoe__CacheFolder *now, const Kmoe__CacheFolder *before);
