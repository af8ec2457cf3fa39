/* What the gateway has only so much of, and each API key's share of it. */
#include "client/gateway/quota.h"

#include <pthread.h>

#include "proto/support/size.h"

/* Among several keys, each may hold this many times what is left free. So one alone gets three quarters, the next
 * always finds room, and busy ones tend to equal shares: Choudhury and Hahne's dynamic threshold. */
enum { HELD_PER_FREE = 3 };

struct quotas {
    pthread_mutex_t lock;
    bool shared; /* among several keys */
    int64_t limits[RESOURCE_COUNT], used[RESOURCE_COUNT];
    int64_t held[][RESOURCE_COUNT]; /* [keys + 1] */
};

struct quotas *quotas_create(const int64_t limits[RESOURCE_COUNT], size_t keys) {
    struct quotas *quotas = calloc(1, sizeof *quotas + (keys + 1) * sizeof *quotas->held);
    if (!quotas) return NULL;
    pthread_mutex_init(&quotas->lock, NULL);
    quotas->shared = keys > 1;
    memcpy(quotas->limits, limits, sizeof quotas->limits);
    return quotas;
}

void quotas_free(struct quotas *quotas) {
    if (quotas) pthread_mutex_destroy(&quotas->lock);
    free(quotas);
}

int64_t claim_ceiling(const struct claim *claim, enum resource resource) {
    int64_t limit = claim->quotas->limits[resource];
    return claim->quotas->shared ? (HELD_PER_FREE * limit + 1) / (HELD_PER_FREE + 1) : limit;
}

int64_t claim_key_total(const struct claim *claim, enum resource resource) {
    pthread_mutex_lock(&claim->quotas->lock);
    int64_t total = claim->quotas->held[claim->key][resource];
    pthread_mutex_unlock(&claim->quotas->lock);
    return total;
}

bool claim_key_fits(const struct claim *claim) {
    return claim->quotas->shared &&
           claim_key_total(claim, RESOURCE_CONNECTIONS) <= claim->quotas->limits[RESOURCE_REQUESTS];
}

bool claim_set(struct claim *claim, enum resource resource, int64_t amount, int64_t headroom) {
    struct quotas *quotas = claim->quotas;
    int64_t more = amount - claim->held[resource], *held = &quotas->held[claim->key][resource];
    if (!more) return true;
    pthread_mutex_lock(&quotas->lock);
    int64_t left = quotas->limits[resource] - quotas->used[resource] - more - headroom;
    /* The 1 lets a key that holds nothing take the last one. */
    bool granted = more < 0 || (left >= 0 && (!quotas->shared || *held + more + headroom - 1 <= HELD_PER_FREE * left));
    if (granted) {
        quotas->used[resource] += more;
        *held += more;
        claim->held[resource] = amount;
    }
    pthread_mutex_unlock(&quotas->lock);
    return granted;
}

void claim_release(struct claim *claim) {
    for (enum resource resource = 0; resource < RESOURCE_COUNT; resource++) claim_set(claim, resource, 0, 0);
}

bool claim_refuse(const struct claim *claim, enum resource resource, int64_t amount, struct fault *fault) {
    static const char *const remedies[RESOURCE_COUNT][2] = {
        [RESOURCE_CONNECTIONS] = {"connections", "a larger --max-connections"},
        [RESOURCE_REQUESTS] = {"connections", "a larger --max-connections"},
        [RESOURCE_GENERATIONS] = {"connections to the daemon", "a larger \"ulimit -n\""},
        [RESOURCE_BODY_BYTES] = {"memory for bodies", "a larger --max-memory"},
        [RESOURCE_WORK_BYTES] = {"memory", "a larger --max-memory"},
    };
    *fault->parameter = 0;
    if (resource == RESOURCE_MONITORS)
        return refuse(fault, 503, "overloaded", "too many requests wait for the daemon's status; try again later");
    if (amount > claim_ceiling(claim, resource))
        return refuse(fault, 413, "request_too_large",
                      "the request needs over %s of the gateway's memory; send less, stream a large reply, or start "
                      "the gateway with a larger --max-memory",
                      size_format(claim_ceiling(claim, resource)).text);
    return refuse(fault, 429, "rate_limit_exceeded",
                  "other requests hold %s the gateway's %s; try again later, or start it with %s",
                  claim->quotas->shared ? "this key's share of" : "all of", remedies[resource][0],
                  remedies[resource][1]);
}
