/* Chained SHA-256 digests. */
#include "daemon/engine/kv_cache/identity.h"

#include <nettle/sha2.h>
#include <nettle/version.h>
#include <xxhash.h>

struct kv_identity identity_extend(const struct kv_identity *before, const void *bytes, size_t size) {
    struct kv_identity identity;
    struct sha256_ctx state;
    sha256_init(&state);
    sha256_update(&state, sizeof before->bytes, before->bytes);
    if (size) sha256_update(&state, size, bytes);
#if NETTLE_VERSION_MAJOR >= 4
    sha256_digest(&state, identity.bytes);
#else
    sha256_digest(&state, sizeof identity.bytes, identity.bytes);
#endif
    return identity;
}

uint64_t identity_hash(const struct kv_identity *identity, uint64_t seed) {
    return XXH3_64bits_withSeed(identity, sizeof *identity, seed);
}
