/* This daemon's part in a run on several hosts. Rank 0 runs the model, and each other rank, a follower, computes a
 * share of the routed experts. With one rank, the functions for rank 0 do nothing. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/cluster/exchange.h"
#include "daemon/placement/placement.h"

struct cluster {
    /* Set by the caller; the rest starts as zero. */
    struct launch launch;
    const atomic_bool *stopping;           /* ends any wait */
    void (*on_waiting)(const char *cause); /* called every few seconds while rank 0 waits for a follower */

    struct link *link;         /* NULL with one rank, and after cluster_leave */
    struct exchange *exchange; /* once the shares are given out */
    struct peer_name host_names[MAX_HOSTS];
    void *message; /* of the handshake; the link may still refer to it */
};

/* Call it before any thread is pinned. A rank that is silent for `timeout` seconds is lost. */
bool cluster_join(struct cluster *cluster, double timeout, struct error *error);
/* Takes this rank's outcome and returns the run's: another rank's failure replaces it. */
bool cluster_leave(struct cluster *cluster, bool ok, struct error *error);
/* After cluster_leave. */
void cluster_free(struct cluster *cluster);

/* The handshake on rank 0, in order. The first checks each follower's version and model, and adds the memory that it
 * offers to `request`. */
bool cluster_take_offers(struct cluster *cluster, const struct checkpoint *checkpoint,
                         struct placement_request *request, struct error *error);
bool cluster_give_shares(struct cluster *cluster, const struct expert_table *experts, struct error *error);
bool cluster_await_followers(struct cluster *cluster, struct error *error);

/* On a follower: offers its memory, and plans for the experts that it is given. Drops the description's MTP layer if
 * rank 0 has. After success, the caller calls plan_free and workers_free. */
bool cluster_take_share(struct cluster *cluster, const struct checkpoint *checkpoint, struct description *description,
                        struct placement_options options, struct plan *plan, struct workers *workers,
                        struct error *error);
/* Once the share is loaded: reports ready, and computes on request until rank 0 stops or `stopping` is set. */
bool cluster_serve(struct cluster *cluster, const struct cpu_setup *setup, struct error *error);
