/* What start-up calls: from a model's description, the options and the GPUs that were found, to a plan and workers. */
#pragma once

#include <stdio.h>

#include "daemon/placement/plan.h"
#include "daemon/placement/workers.h"
#include "proto/support/error.h"

enum { GPUS_ALL = -1, CACHE_RAM_NONE = -1 };

enum ngram_place { NGRAM_AUTO, NGRAM_DISK, NGRAM_RAM };

/* The options that bear on placement. Zero or NULL asks for the default, but for `gpus`. */
struct placement_options {
    int threads, shards;
    int context, chunk, sequences;
    int64_t cache_tokens;
    int64_t cache_ram; /* CACHE_RAM_NONE for a --cache-ram of 0 */
    enum cache_type cache_type;
    int gpus;       /* GPUS_ALL where --gpus was not given */
    int vram_count; /* one size is for every GPU */
    int64_t vram[MAX_GPUS];
    int64_t ram;
    const char *rules; /* a file's path */
    int states;
    bool offload_disk;
    enum ngram_place ngram_table;
    bool moves_experts; /* the GPUs' expert caches follow the routing */
    bool shares_misses; /* in decode, a GPU may read uncached experts over its link */
    int64_t max_pinned; /* no flag: bytes for KV pages in RAM and a long pass, once the driver has refused more */
};

/* What another host has to give. It is sent as it is, between daemons of one version. */
struct host_offer {
    int64_t memory; /* that it may take in all */
    int64_t ram;    /* its --ram, or 0 */
    int32_t threads, shards;
};

/* A GPU that is in this machine. */
struct gpu_offer {
    const char *name;
    int64_t free_bytes; /* with this process's context already made */
    bool shared;        /* with a display or another program */
};

/* What the planner asks of the backends. */
struct backend_sizing {
    int64_t (*host_workspace_bytes)(const struct description *d, const struct capacity *capacity, int shards,
                                    int threads);
    int64_t (*gpu_workspace_bytes)(const struct description *d, const struct capacity *capacity);
    /* False, with the reason, for a model with a shape that the GPU kernels do not take. */
    bool (*gpu_supports)(const struct description *d, struct error *error);
};

struct placement_request {
    const struct description *description;
    const struct backend_sizing *backends;
    struct placement_options options;
    int gpu_count; /* may be more than options.gpus */
    struct gpu_offer gpu_offers[MAX_GPUS];
    const uint64_t *expert_counts; /* [layers][experts], or NULL */
    const struct rates *rates;     /* NULL for those that are assumed */
    int64_t held_bytes;            /* of the host's memory, by weights that the plan may adopt */
    int64_t held_cache_bytes;      /* likewise, by an earlier daemon's KV cache */
    int64_t sizing_memory;         /* that of the plan whose KV pool may be adopted, or 0 */
    /* Optional: the same as `description`. Its MTP layer is dropped if the model fits only without. */
    struct description *optional_mtp;
    int neighbours; /* other daemons that start on this machine with this one, and share its free memory */
    int followers;
    struct host_offer offers[MAX_HOSTS]; /* by rank, from 1 */
};

/* Plans for this machine, and logs the outcome. Fails if the model does not fit, or the options ask for GPUs that are
 * not there. The plan may use fewer GPUs than it was offered: see plan.devices. Call it before any thread is pinned.
 * After success, the caller calls plan_free and workers_free. */
bool placement_decide(const struct placement_request *request, struct plan *plan, struct workers *workers,
                      struct error *error);

/* For --plan: plans, and prints a table or JSON. Here --gpus, --vram and --ram may describe hardware that is not there.
 * Fails if the model does not fit, after printing the nearest plan. */
bool placement_print(const struct placement_request *request, bool json, FILE *out, struct error *error);

/* For a host that follows another: what it has to give, and then the plan for the experts of its rank, in passes of
 * `chunk` tokens. `holders` are the leader's. */
bool placement_offer(const struct placement_request *request, struct host_offer *offer, struct error *error);
bool placement_follow(const struct placement_request *request, const uint8_t *holders, int rank, int chunk,
                      struct plan *plan, struct workers *workers, struct error *error);

/* The host as a plan would use it. */
struct host_threads {
    struct workers workers;
    int shards;
    int64_t memory;      /* that is available */
    char processor[128]; /* its model's name */
};

/* After success, the caller calls workers_free. */
bool placement_threads(const struct placement_request *request, struct host_threads *host, struct error *error);

struct memory_need {
    int context;
    int64_t weights, cache, total;
};

/* What the model takes with no GPU, a KV cache for the default context and any n-gram table on disk, however little
 * memory this machine has. */
bool placement_need(const struct description *description, const struct backend_sizing *backends,
                    struct memory_need *need, struct error *error);

/* How many routed experts, over all layers, are in a device's memory. */
int64_t plan_expert_count(const struct plan *plan, const struct description *description, int device);
