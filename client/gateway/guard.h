/* Who may use the gateway: API keys, and the names in Host and Origin. */
#pragma once

#include "client/gateway/fault.h"
#include "proto/support/option.h"

/* A request's line and the headers that matter. Those that are absent are NULL. */
struct request_head {
    const char *method, *path;
    const char *host, *origin, *authorization, *api_key;
    const char *content_length, *content_encoding, *anthropic_version;
};

enum { DIGEST_BYTES = 32 };

struct digest {
    uint8_t bytes[DIGEST_BYTES];
};

/* Whose request it is. All zero without a valid key. */
struct client_identity {
    size_t key; /* counts from 1 */
    struct digest digest;
};

struct guard {
    struct array keys;                 /* their SHA-256 digests. With none, no key is asked for */
    struct option_list hosts, origins; /* borrowed */
    const char *own_names[2];          /* likewise: more hosts, or NULL */
    int64_t max_body_bytes;
};

/* The SHA-256 digest of the parts, each after its length, so that no two lists of parts are alike. */
struct digest digest_of(const struct span *parts, size_t count);

/* No message shows a key. */
bool guard_add_key(struct guard *guard, struct span key, struct error *error);
/* A key on each line. Empty lines, and those that start with #, are passed over. */
bool guard_add_keys(struct guard *guard, struct span text, struct error *error);
bool guard_check_lists(const struct guard *guard, struct error *error);
void guard_free(struct guard *guard);

bool guard_host(const struct guard *guard, const struct request_head *head, struct fault *fault);
/* `*foreign` says whether the request comes from another site that is allowed, and so needs CORS headers. */
bool guard_origin(const struct guard *guard, const struct request_head *head, bool *foreign, struct fault *fault);
/* Of two valid keys, the one in Authorization counts. */
bool guard_key(const struct guard *guard, const struct request_head *head, struct client_identity *identity,
               struct fault *fault);
bool guard_body(const struct guard *guard, uint64_t bytes, struct fault *fault);
