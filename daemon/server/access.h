/* Who may reach the daemon, and how much they may ask of it. */
#pragma once

#include "proto/support/option.h"

enum { MAX_ENDPOINTS = 8 };

struct access {
    struct option_list endpoints;    /* with none, the default one */
    bool for_group;                  /* an ipc socket is its group's too, and not only its owner's */
    char *secret_key, *allowed_keys; /* paths; both or neither. With them, every TCP endpoint uses CURVE */
    int max_requests;                /* in flight, of all clients */
};
