/* What the gateway has only so much of, and each API key's share of it. Any thread may use it.
 *
 * A quarter of --max-memory is for bodies on their way in, and a 32nd for the token cache. The rest is for JSON trees,
 * prompts, tokenizing, grammars and unread replies. Each connection has half a MiB beside it, so that small requests
 * never wait for memory. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "client/gateway/fault.h"

enum resource {
    RESOURCE_CONNECTIONS, /* whose requests are for the model, from their headers on */
    RESOURCE_REQUESTS,    /* the same, once their bodies are whole */
    RESOURCE_GENERATIONS, /* the same, while they have a thread and a connection to the daemon */
    RESOURCE_MONITORS,    /* such threads that ask for the daemon's status */
    RESOURCE_BODY_BYTES,  /* until they have been parsed */
    RESOURCE_WORK_BYTES,  /* all else that a request holds */
    RESOURCE_COUNT,
};

struct quotas;

/* `keys` is 0 for a gateway that asks for none. NULL if memory is short. */
struct quotas *quotas_create(const int64_t limits[RESOURCE_COUNT], size_t keys);
void quotas_free(struct quotas *quotas);

/* What one request holds. One thread at a time may use it. */
struct claim {
    struct quotas *quotas;
    size_t key; /* as struct identity numbers it */
    int64_t held[RESOURCE_COUNT];
};

/* The most that one request could get from an idle gateway. */
int64_t claim_ceiling(const struct claim *claim, enum resource resource);

/* Whether there are several keys, and this one's requests would all fit if no share were kept for the others. */
bool claim_key_fits(const struct claim *claim);

/* What all requests with the claim's key hold. */
int64_t claim_key_total(const struct claim *claim, enum resource resource);

/* Makes the claim hold `amount`. More than it has is granted only if the key could then still take `headroom`. */
bool claim_set(struct claim *claim, enum resource resource, int64_t amount, int64_t headroom);
void claim_release(struct claim *claim);

/* Says why `amount` was not granted: for now, or for ever. It is false. */
bool claim_refuse(const struct claim *claim, enum resource resource, int64_t amount, struct fault *fault);
