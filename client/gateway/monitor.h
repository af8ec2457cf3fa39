/* The routes that report the daemon's status: /health, /status, /metrics and /v1/models. */
#pragma once

#include "client/gateway/exchange.h"

void monitor_answer(struct daemon_exchange *exchange);
/* query.c. For ACTION_TOKENIZE, ACTION_DETOKENIZE and ACTION_PROPERTIES. */
void query_answer(struct daemon_exchange *exchange);
