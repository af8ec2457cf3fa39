/* Who has how many requests in flight. A share is a tenant's, or else that of one connection. */
#pragma once

#include "daemon/server/transport.h"

enum { MAX_TENANT_BYTES = 64 };

struct fair_share {
    LIST_ENTRY(fair_share) link;
    uint64_t id; /* for job->client */
    int requests;
    bool is_tenant;
    struct peer name; /* the tenant, or the connection's routing id */
};

struct fair_shares {
    LIST_HEAD(, fair_share) list;
    uint64_t last_id;
    int requests; /* of all */
};

/* Counts one more request, for the tenant if `tenant_bytes` is not 0. NULL if memory is short. */
struct fair_share *shares_join(struct fair_shares *shares, const struct peer *peer, const uint8_t *tenant,
                               size_t tenant_bytes);

/* Counts one fewer. A share is freed with its last request. */
void shares_leave(struct fair_shares *shares, struct fair_share *share);

/* The one with the most requests; NULL if there is none. */
struct fair_share *shares_largest(const struct fair_shares *shares);
