/* Who has how many requests in flight. */
#include "daemon/server/shares.h"

#include <stdlib.h>

struct fair_share *shares_join(struct fair_shares *shares, const struct peer *peer, const uint8_t *tenant,
                               size_t tenant_bytes) {
    struct fair_share wanted = {.is_tenant = tenant_bytes > 0, .name = *peer}, *share;
    if (wanted.is_tenant) memcpy(wanted.name.bytes, tenant, wanted.name.size = (uint8_t)tenant_bytes);
    LIST_FOREACH(share, &shares->list, link) {
        if (share->is_tenant == wanted.is_tenant && peer_equal(&share->name, &wanted.name)) break;
    }
    if (!share) {
        if (!(share = malloc(sizeof *share))) return NULL;
        *share = wanted;
        share->id = ++shares->last_id;
        LIST_INSERT_HEAD(&shares->list, share, link);
    }
    share->requests++;
    shares->requests++;
    return share;
}

void shares_leave(struct fair_shares *shares, struct fair_share *share) {
    shares->requests--;
    if (--share->requests) return;
    LIST_REMOVE(share, link);
    free(share);
}

struct fair_share *shares_largest(const struct fair_shares *shares) {
    struct fair_share *share, *largest = NULL;
    LIST_FOREACH(share, &shares->list, link) {
        if (!largest || share->requests > largest->requests) largest = share;
    }
    return largest;
}
