/* GET requests to the hub, with its token, and tried again where that may help. */
#pragma once

#include "client/cli/hub/session.h"

struct download {
    const char *url;
    const char *what; /* for messages, as in "config.json" */
    int64_t size;     /* of the whole body, or -1 if it is not known; such a body is fetched from its start each time */
    int64_t received; /* the caller sets where to begin */
    /* Takes the bytes at `received`, in order. */
    bool (*take)(struct download *download, struct span bytes, struct error *error);
    void *context;
    char *next_page; /* from a Link header, for the caller to free; or NULL */
};

bool http_get(struct hub *hub, struct download *download, struct error *error);

/* The endpoint, `middle` as it is, and `path` escaped, with or without its slashes. */
struct path http_url(const struct hub *hub, const char *middle, const char *path, bool keep_slashes);

/* Returns false if the pull gave up meanwhile. */
bool http_pause(const struct hub *hub, double seconds);

/* What to do about a repository whose terms must be accepted. It is false. */
bool http_explain_gate(const struct hub *hub, struct error *error);
