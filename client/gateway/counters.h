/* What the gateway counts, for /metrics. Any thread may use it. */
#pragma once

#include <stdatomic.h>

#include "client/gateway/exchange.h"

enum { MIN_STATUS = 200, MAX_STATUS = 504 };

struct counters {
    struct acceptor *acceptor; /* which counts the connections */
    atomic_int in_flight;
    atomic_ullong answers[ROUTE_COUNT][MAX_STATUS - MIN_STATUS + 1];
    atomic_ullong prompt_tokens, cached_tokens, completion_tokens;
    atomic_ullong first_tokens, first_token_microseconds;
};

/* For an exchange that began at `start` and has ended. */
void counters_add(struct counters *counters, const struct daemon_exchange *exchange, int status, double start);
void counters_print(const struct counters *counters, bool daemon_up, FILE *out);
