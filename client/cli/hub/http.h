/* GET requests to the hub, with its token, and tried again where that may help. */
#pragma once

#include "client/cli/hub/session.h"

struct download {
    const char *url;
    const char *what; /* for messages, as in "config.json" */
    int64_t size;     /* of the whole body, or -1 if it is not known; such a body is fetched from its start each time */
    int64_t received, end; /* of a body with a size, the range that is wanted */
    int retries;           /* at most, and no more than --retries */
    /* Takes the bytes at `received`, in order. */
    bool (*take)(struct download *download, struct span bytes, struct error *error);
    /* If it is set, it hears before a response's first byte whether the server obeyed the range. It may move `end`. */
    void (*begin)(struct download *download, bool ranged);
    void *context;
    const atomic_bool *abandoned; /* may be NULL; another thread sets it to end the download */
    char *next_page;              /* from a Link header, for the caller to free; or NULL */

    /* Kept from one range to the next. */
    void *curl;
    char *storage_url; /* where the hub last redirected to. Asking there directly spares the hub's rate limit */
    bool storage_url_worked, storage_url_is_useless;
    bool storage_refused; /* a URL that the hub had just given, and no byte has come since */
};

bool http_get(struct hub *hub, struct download *download, struct error *error);
void http_close(struct download *download);

/* The endpoint, `middle` as it is, and `path` escaped, with or without its slashes. */
struct path http_url(const struct hub *hub, const char *middle, const char *path, bool keep_slashes);

/* Returns false if the pull gave up meanwhile. */
bool http_pause(const struct hub *hub, double seconds);

/* What to do about a repository whose terms must be accepted. It is false. */
bool http_explain_gate(const struct hub *hub, struct error *error);
