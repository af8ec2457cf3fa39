/* The gateway that a coding agent is pointed at: finding or starting it, and its model's limits. */
#pragma once

#include "client/cli/command.h"

struct agent_gateway {
    char url[1024]; /* without /v1 or a final slash */
    char host[256];
    char key[1024];
    char model[256]; /* only letters, digits and "._-", since agents read marks in a name, such as "[1m]" and "#" */
    int context_tokens, output_tokens;
};

/* The gateway at `url`, with $KMOE_API_KEY. */
bool agent_gateway_named(const char *url, struct agent_gateway *gateway, struct error *error);

/* Whether there is a salt or a deadline, which a gateway that already runs would not apply. */
bool needs_private_gateway(const struct invocation *call);

/* Waits for the daemon's model. Takes the gateway on `port` of this machine if it serves that daemon and needs no key.
 * Otherwise, or if `port` is 0, starts one that ends with this process. */
bool agent_gateway_local(const struct invocation *call, int port, struct agent_gateway *gateway);
