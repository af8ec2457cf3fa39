/* Names for the KV cache's contents that are the same in every process. They are SHA-256 digests, since a collision
 * would give one client another's pages. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

struct kv_identity {
    uint8_t bytes[32];
};

/* The digest of `before` and then these bytes. */
struct kv_identity identity_extend(const struct kv_identity *before, const void *bytes, size_t size);

/* For a hash table with a random `seed`, so that no client can aim at one bucket. */
uint64_t identity_hash(const struct kv_identity *identity, uint64_t seed);

static inline bool identity_equals(const struct kv_identity *a, const struct kv_identity *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

/* That of a job's full page, once it has been worked out. */
struct page_identity {
    struct kv_identity identity;
    bool known;
};
