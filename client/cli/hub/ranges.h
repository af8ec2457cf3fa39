/* Part of a file of the hub's, fetched as bounded ranges over several connections, and handed over in order. */
#pragma once

#include "client/cli/hub/session.h"

struct range_request {
    struct hub *hub;
    const struct hub_file *file;
    int64_t start, end;
    int retries;
    atomic_int *spare_jobs; /* it borrows from these for each connection but its first */
    /* Gets each byte once and in order, from any thread, but from one at a time. */
    bool (*take)(void *context, int64_t offset, struct span bytes, struct error *error);
    void *context;
};

bool ranges_fetch(const struct range_request *request, struct error *error);
