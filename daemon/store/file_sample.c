/* Tells files apart where their times cannot. */
#include "daemon/store/file_sample.h"

#include <stdlib.h>
#include <xxhash.h>

#include "kernels/arithmetic.h"

enum { SAMPLE_BYTES = 512 };

/* A sample of each tensor. One that cannot be read gives a digest that matches no other. */
uint64_t file_sample_if_needed(const struct checkpoint *checkpoint, int file, uint64_t digest) {
    if (checkpoint->files[file].changed % 1000000000) return digest;
    for (const struct tensor *t = checkpoint->tensors; t < checkpoint->tensors + checkpoint->tensor_count; t++) {
        if (t->file != file) continue;
        uint8_t bytes[SAMPLE_BYTES];
        int64_t size = min64(t->bytes, SAMPLE_BYTES);
        if (!checkpoint_read(checkpoint, file, t->offset + (t->bytes - size) / 2, bytes, size, &(struct error){""}))
            arc4random_buf(bytes, size);
        digest = XXH3_64bits_withSeed(bytes, size, digest);
    }
    return digest;
}
