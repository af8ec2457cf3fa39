/* One model's life in the daemon: files, description, plan, store, ready, and then passes until it is stopped. */
#pragma once

#include "daemon/backend/gpu.h"
#include "daemon/cluster/cluster.h"
#include "daemon/engine/counts_saver.h"
#include "daemon/engine/kv_cache/disk/disk_tier.h"
#include "daemon/kv_slots.h"
#include "daemon/kv_tiers.h"
#include "daemon/options.h"
#include "daemon/pinning.h"
#include "daemon/server/server.h"
#include "daemon/server/service.h"
#include "daemon/store/fd_store.h"
#include "daemon/store/ngram_rows.h"

struct instance {
    const struct daemon_options *options;
    struct cluster cluster;
    struct server *server;
    atomic_bool stopping;
    atomic_bool stepping; /* the engine is at work */
    uint64_t layers_seen; /* by the last call of instance_is_stalled */

    /* In the order in which they are created. */
    const struct cpu_kernels *kernels;
    struct disk_tier *disk_tier; /* NULL without --cache-dir */
    struct inheritance inheritance;
    struct checkpoint *checkpoint;
    struct opened_files files;
    struct description description;
    struct vocabulary vocabulary;
    struct expert_counts counts;
    struct gpu_info gpus[MAX_GPUS];
    struct rates rates;
    struct plan plan;
    struct workers workers;
    bool planned;
    struct kv_slots kv_slots;
    struct kv_tiers kv_tiers;
    struct store *store;
    struct expert_table experts;
    struct disk *disk;
    struct ngram_rows *ngram_rows;
    struct model *model;
    struct pinning *pinning;
    struct counts_saver saver;

    struct daemon_status status;
    struct load_reporter reporter;
};

/* The first call, before any thread starts. The last two are cluster_leave and instance_close. */
void instance_init(struct instance *instance, const struct daemon_options *options);
/* Connects to the other ranks, if there are any. Call it before any thread is pinned. */
bool instance_join(struct instance *instance, struct error *error);

/* On rank 0, one of these follows instance_join. */
bool instance_print_plan(struct instance *instance, struct error *error);
bool instance_profile(struct instance *instance, struct error *error);
bool instance_listen(struct instance *instance, struct error *error);

/* After instance_listen: loads the model, and serves it on this thread until instance_stop or a failure. With
 * --vocab-only, it returns once the daemon is ready. The caller then stops `saver`. */
bool instance_run(struct instance *instance, struct error *error);

/* The first steps of all that loads a model. `vocabulary` may be NULL. */
bool instance_choose_kernels(struct instance *instance, struct error *error);
bool instance_describe(struct instance *instance, struct vocabulary *vocabulary, struct error *error);

/* The whole life of a rank other than 0, until rank 0 stops or `stopping` is set. */
bool instance_follow(struct instance *instance, struct error *error);

/* loader.c, once the model is described. The second plans, and fills the memory. */
bool instance_find_gpus(struct instance *instance, struct placement_request *request, struct error *error);
bool instance_load(struct instance *instance, struct error *error);
/* Reads the weights into the store and the GPUs: one step of instance_load. */
bool instance_fill_store(struct instance *instance, struct error *error);

/* calibration.c, after instance_find_gpus: gives the request its rates. */
bool instance_calibrate(struct instance *instance, struct placement_request *request, struct error *error);

/* After instance_load: makes status.engine. */
bool instance_make_engine(struct instance *instance, struct error *error);

/* Any thread may call it, between instance_listen and instance_close. */
void instance_stop(struct instance *instance);

/* True if a pass is under way that has begun no layer since the last call. One other thread may call it, likewise. */
bool instance_is_stalled(struct instance *instance);

void instance_close(struct instance *instance);
