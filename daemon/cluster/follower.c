/* A rank other than 0: its side of the handshake, and then the experts' work that rank 0 asks for. */
#include <stdlib.h>

#include "daemon/backend/sizing.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/handshake.h"
#include "daemon/placement/roles.h"

bool cluster_take_share(struct cluster *cluster, const struct checkpoint *checkpoint, struct description *d,
                        struct placement_options options, struct plan *plan, struct workers *workers,
                        struct error *error) {
    options.gpus = 0;
    options.rules = NULL;
    struct placement_request request = {.backends = &cpu_and_cuda_sizing,
                                        .description = d,
                                        .options = options,
                                        .neighbours = cluster->launch.neighbours};
    int64_t max_size = (int64_t)sizeof(struct rank_share) + expert_slots(d);
    struct handshake *handshake = cluster->message = calloc(1, sizeof *handshake + max_size);
    if (!handshake) return fail_memory(error);
    struct rank_share *share = (struct rank_share *)(handshake + 1);
    snprintf(handshake->version, sizeof handshake->version, "%s", handshake_version);
    snprintf(handshake->path, sizeof handshake->path, "%s", checkpoint->path);
    if (!handshake_digest(checkpoint, d, &handshake->model, error) ||
        !placement_offer(&request, &handshake->offer, error))
        return false;
    link_send(cluster->link, 0, handshake, sizeof *handshake);
    link_receive(cluster->link, 0, share, max_size);
    int64_t size = link_wait(cluster->link, 0, cluster->stopping, INFINITY);
    if (size < 0) return fail(error, "it was stopped before it had its share");
    if (share->layers == d->layers) description_drop_drafter(d);
    if (size != (int64_t)sizeof *share + expert_slots(d) || share->chunk < 1)
        return fail(error, "rank 0 has sent a share that makes no sense");
    return placement_follow(&request, share->holders, cluster->launch.rank, share->chunk, plan, workers, error);
}

bool cluster_serve(struct cluster *cluster, const struct cpu_setup *setup, struct error *error) {
    if (!(cluster->exchange = exchange_create(cluster->link, setup->experts, error))) return false;
    struct backend *host = cpu_create(setup, error);
    if (!host) return false;
    link_send(cluster->link, 0, NULL, 0);
    bool ok = exchange_serve(cluster->exchange, host, cluster->stopping, error);
    host->operations->destroy(host);
    return ok;
}
