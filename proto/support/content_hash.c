/* A cheap hash of a file's content. */
#include "proto/support/content_hash.h"

#include <unistd.h>
#include <xxhash.h>

/* A configuration or a tokenizer is hashed whole. Of weights, blocks at even steps show another model or fine-tune. */
enum { BLOCK_BYTES = 16 << 10, MAX_WHOLE_BYTES = 32 << 20, STEPS = 16 };

uint64_t content_hash(int descriptor, int64_t size) {
    int64_t blocks = size > MAX_WHOLE_BYTES ? STEPS + 1 : (size + BLOCK_BYTES - 1) / BLOCK_BYTES;
    uint64_t hash = 0;
    for (int64_t i = 0; i < blocks; i++) {
        char block[BLOCK_BYTES];
        int64_t at = size <= MAX_WHOLE_BYTES ? i * BLOCK_BYTES : i < STEPS ? size / STEPS * i : size - BLOCK_BYTES;
        ssize_t got = pread(descriptor, block, sizeof block, at);
        if (got <= 0) return 0;
        hash = XXH3_64bits_withSeed(block, (size_t)got, hash);
    }
    return hash | 1;
}
