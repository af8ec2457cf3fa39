/* An instance among other ranks: meeting and parting, and rank 0's side of the start. */
#include <stdlib.h>
#include <string.h>

#include "daemon/cluster/handshake.h"
#include "daemon/instance.h"
#include "daemon/placement/roles.h"
#include "proto/support/log.h"

#define NOTICE_SECONDS 5.0

bool instance_meet(struct instance *instance, struct error *error) {
    if (instance->launch.ranks < 2) return true;
    if (instance->options->vocab_only)
        return fail(error, "--vocab-only has no work for other hosts; run it without mpirun");
    return (instance->link = link_open(instance->launch, instance->options->link_seconds, error));
}

bool instance_part(struct instance *instance, bool ok, struct error *error) {
    struct link *link = instance->link;
    if (!link) return ok;
    instance->link = NULL;
    ok = link_check(link, error) && ok;
    return link_close(link, ok ? NULL : error->message, error) && ok;
}

/* Returns the message's size, or -1. systemd waits as long as the rank is alive. */
static int64_t await(struct instance *instance, int rank, const char *what, struct error *error) {
    for (;;) {
        int64_t size = link_wait(instance->link, rank, &instance->stopping, NOTICE_SECONDS);
        if (size >= 0) return size;
        if (!link_check(instance->link, error)) return -1;
        error_set(error, "waiting for %s to %s", link_title(instance->link, rank).text, what);
        if (instance->stopping) return -1;
        service_starting(error->message);
        log_debug("%s", error->message);
    }
}

static bool compare(const struct instance *instance, int rank, struct handshake *theirs, int64_t size,
                    const struct model_digest *own, struct error *error) {
    struct peer_name name = link_title(instance->link, rank);
    theirs->version[sizeof theirs->version - 1] = theirs->path[sizeof theirs->path - 1] = '\0';
    if (strcmp(theirs->version, handshake_version) != 0 || size != sizeof *theirs)
        return fail(error, "%s runs kmoed %s, and rank 0 %s; install the same version on every host", name.text,
                    theirs->version, handshake_version);
    const char *difference = theirs->model.form != own->form       ? "shapes, types or settings"
                             : theirs->model.values != own->values ? "weights"
                                                                   : NULL;
    return !difference || fail(error,
                               "%s has another model than rank 0: its %s and rank 0's %s differ in their %s; give "
                               "every host the same files, "
                               "and the same --quant and --speculation",
                               name.text, theirs->path, instance->checkpoint->path, difference);
}

bool instance_take_offers(struct instance *instance, struct placement_request *request, struct error *error) {
    struct model_digest own;
    if (!instance->link) return true;
    if (!instance->description.routing.experts)
        return fail(error, "other hosts take only routed experts, and this model has none; run it without mpirun");
    if (!(instance->handshake = calloc(1, MAX_HANDSHAKE_BYTES))) return fail_memory(error);
    if (!handshake_digest(instance->checkpoint, &instance->description, &own, error)) return false;
    for (int rank = 1; rank < instance->launch.ranks; rank++) {
        struct handshake *theirs = instance->handshake;
        link_receive(instance->link, rank, theirs, MAX_HANDSHAKE_BYTES);
        int64_t size = await(instance, rank, "read the model's headers", error);
        if (size < 0 || !compare(instance, rank, theirs, size, &own, error)) return false;
        request->offers[++request->followers] = theirs->offer;
    }
    return true;
}

bool instance_give_shares(struct instance *instance, struct error *error) {
    const struct description *d = &instance->description;
    int64_t size = (int64_t)sizeof(struct rank_share) + expert_slots(d);
    free(instance->handshake);
    struct rank_share *share = instance->handshake = malloc(size);
    if (!share) return fail_memory(error);
    *share = (struct rank_share){description_all_layers(d), instance->plan.capacity.chunk};
    memcpy(share->holders, instance->plan.holders, expert_slots(d));
    for (int rank = 1; rank < instance->launch.ranks; rank++) {
        link_send(instance->link, rank, share, size);
        if (await(instance, rank, "take its share", error) < 0) return false;
        instance->host_names[rank] = link_host(instance->link, rank);
    }
    return true;
}

bool instance_await_followers(struct instance *instance, struct error *error) {
    for (int rank = 1; rank < instance->launch.ranks; rank++) {
        link_receive(instance->link, rank, NULL, 0);
        if (await(instance, rank, "load its share", error) < 0) return false;
    }
    return true;
}
