/* The daemon's status so far. Start-up fills it in, and the server reports it to clients. */
#pragma once

#include "daemon/checkpoint/opened_files.h"
#include "daemon/checkpoint/vocabulary/vocabulary.h"
#include "daemon/cluster/exchange.h"
#include "daemon/engine/engine.h"
#include "daemon/engine/kv_cache/disk/disk_tier.h"
#include "daemon/store/expert_table.h"
#include "daemon/store/load.h"

/* Each pointer is NULL until its part is known. What they point to no longer changes, and outlives the server. */
struct daemon_status {
    bool vocab_only, ready;
    struct disk_tier *disk_tier; /* with --cache-dir */
    struct tiers *tiers;         /* of the KV cache, if it has any */
    bool stopping;               /* the server sets it in its own copy */
    const char *path;
    const struct opened_files *files;
    const struct vocabulary *vocabulary;
    const struct description *description; /* known with the vocabulary, but never with `vocab_only` */

    const struct plan *plan; /* these are known together */
    const char *kernels;
    int threads, deferred_experts;
    bool graphs, adopted;
    const char *gpu_names[MAX_GPUS];
    int64_t experts[MAX_DEVICES]; /* routed ones, on each device by the plan */
    int64_t cache_slots;          /* of those, the ones in the GPUs' expert caches */
    bool moves_experts;
    struct load_progress load;
    const struct disk *disk;       /* where the plan has them; known from the first of the load */
    struct ngram_rows *ngram_rows; /* likewise, if the model has n-gram tables */
    const struct exchange *exchange;
    const struct peer_name *host_names; /* by rank */

    struct engine *engine; /* these are known together */
    const struct expert_statistics *expert_statistics;
    bool ngram, mtp_layer;
};
