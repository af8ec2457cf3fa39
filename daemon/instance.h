/* One model's life in the daemon: files, description, plan, store, ready, and then passes until it is stopped. */
#pragma once

#include "daemon/backend/gpu.h"
#include "daemon/counts_saver.h"
#include "daemon/options.h"
#include "daemon/server/server.h"
#include "daemon/server/service.h"
#include "daemon/store/fd_store.h"

struct instance {
    const struct daemon_options *options;
    struct launch launch;
    struct link *link; /* with other ranks */
    struct server *server;
    atomic_bool stopping;
    atomic_bool stepping; /* the engine is at work */
    uint64_t layers_seen; /* by the last call of instance_is_stalled */

    /* In the order of their making. */
    const struct cpu_kernels *kernels;
    struct inheritance inheritance;
    struct checkpoint *checkpoint;
    struct opened_files files;
    struct description description;
    struct vocabulary vocabulary;
    struct expert_counts counts;
    struct gpu_info gpus[MAX_GPUS];
    struct plan plan;
    struct workers workers;
    bool planned;
    struct peer_name host_names[MAX_HOSTS];
    struct store *store;
    struct disk *disk;
    struct exchange *exchange;
    void *handshake; /* a message that the link may still have */
    struct model *model;
    struct counts_saver saver;

    struct facts facts;
    struct load_reporter reporter;
};

/* Each of these starts from an instance that is zero but for `options` and `launch`, and is followed by
 * instance_part and instance_close. */
bool instance_print_plan(struct instance *instance, struct error *error);
bool instance_profile(struct instance *instance, struct error *error);
bool instance_listen(struct instance *instance, struct error *error);

/* After instance_listen: loads the model, and serves it on this thread until instance_stop or a failure. With
 * --vocab-only, it returns once the daemon is ready. The caller then stops `saver`. */
bool instance_run(struct instance *instance, struct error *error);

/* The first steps of all that loads a model. `vocabulary` may be NULL. */
bool instance_choose_kernels(struct instance *instance, struct error *error);
bool instance_describe(struct instance *instance, struct vocabulary *vocabulary, struct error *error);

/* ranks.c. Without other ranks, these do nothing. First, before any thread is pinned: */
bool instance_meet(struct instance *instance, struct error *error);
/* On rank 0: compares versions and models and takes the others' offers; gives them their shares; and waits for them to
 * load those. */
bool instance_take_offers(struct instance *instance, struct placement_request *request, struct error *error);
bool instance_give_shares(struct instance *instance, struct error *error);
bool instance_await_followers(struct instance *instance, struct error *error);
/* Last, with the outcome so far, which another rank's failure replaces. */
bool instance_part(struct instance *instance, bool ok, struct error *error);

/* follower.c: the whole life of any other rank, until rank 0 stops or `stopping` is set. */
bool instance_follow(struct instance *instance, struct error *error);

/* residence.c, once the model is described. The second plans, and fills the memory. */
bool instance_find_gpus(struct instance *instance, struct placement_request *request, struct error *error);
bool instance_load(struct instance *instance, struct error *error);
/* One step of that. */
bool instance_fill_store(struct instance *instance, struct error *error);

/* Any thread may call it, between instance_listen and instance_close. */
void instance_stop(struct instance *instance);

/* True if a pass is under way that has begun no layer since the last call. One other thread may call it, likewise. */
bool instance_is_stalled(struct instance *instance);

void instance_close(struct instance *instance);
