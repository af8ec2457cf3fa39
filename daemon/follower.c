/* A rank other than 0: it offers its memory, loads the experts that it is given, and computes with them on request. */
#include <stdlib.h>

#include "daemon/cluster/handshake.h"
#include "daemon/instance.h"
#include "daemon/placement/roles.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

static struct placement_request request_of(const struct instance *instance) {
    struct placement_request request = {.description = &instance->description,
                                        .options = instance->options->placement,
                                        .neighbours = instance->launch.neighbours};
    request.options.gpus = 0;
    request.options.rules = NULL;
    return request;
}

static bool take_share(struct instance *instance, struct error *error) {
    struct description *d = &instance->description;
    struct placement_request request = request_of(instance);
    int64_t most = (int64_t)sizeof(struct rank_share) + expert_slots(d);
    struct handshake *handshake = instance->handshake = calloc(1, sizeof *handshake + most);
    if (!handshake) return fail_memory(error);
    struct rank_share *share = (struct rank_share *)(handshake + 1);
    snprintf(handshake->version, sizeof handshake->version, "%s", handshake_version);
    snprintf(handshake->path, sizeof handshake->path, "%s", instance->checkpoint->path);
    if (!handshake_digest(instance->checkpoint, d, &handshake->model, error) ||
        !placement_offer(&request, &handshake->offer, error))
        return false;
    link_send(instance->link, 0, handshake, sizeof *handshake);
    link_receive(instance->link, 0, share, most);
    int64_t size = link_wait(instance->link, 0, &instance->stopping, INFINITY);
    if (size < 0) return fail(error, "it was stopped before it had its share");
    if (share->layers == d->layers) description_drop_mtp(d);
    if (size != (int64_t)sizeof *share + expert_slots(d) || share->chunk < 1)
        return fail(error, "rank 0 has sent a share that makes no sense");
    return (instance->planned = placement_follow(&request, share->holders, instance->launch.rank, share->chunk,
                                                 &instance->plan, &instance->workers, error));
}

static bool load_share(struct instance *instance, struct error *error) {
    const struct holder_plan *own = &instance->plan.holder[HOLDER_STORE];
    log_info("rank %d takes %lld routed experts, %s, with %d threads and the %s kernels", instance->launch.rank,
             (long long)own->experts, size_format(own->weights).text, instance->workers.count, instance->kernels->name);
    return (instance->store = store_create(&instance->plan, 0, error)) && instance_fill_store(instance, error) &&
           store_protect(instance->store, error) &&
           (instance->exchange = exchange_create(instance->link, &instance->description, &instance->plan, error));
}

static bool serve(struct instance *instance, struct error *error) {
    struct backend *host =
        cpu_create(&(struct cpu_setup){&instance->description, &instance->plan, &instance->workers, instance->kernels,
                                       instance->store->base, &instance->stopping, NULL},
                   error);
    if (!host) return false;
    link_send(instance->link, 0, NULL, 0);
    bool ok = exchange_serve(instance->exchange, host, &instance->stopping, error);
    host->operations->destroy(host);
    return ok;
}

static void stop(void *instance, const char *failure) {
    (void)failure;
    ((struct instance *)instance)->stopping = true;
}

bool instance_follow(struct instance *instance, struct error *error) {
    if (!instance_meet(instance, error)) return false;
    link_watch(instance->link, stop, instance);
    bool ok = instance_choose_kernels(instance, error) && instance_describe(instance, NULL, error) &&
              take_share(instance, error) && load_share(instance, error) && serve(instance, error);
    return ok || instance->stopping;
}
