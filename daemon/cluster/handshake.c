/* A digest that tells models apart from their headers and a few samples of their weights. */
#include "daemon/cluster/handshake.h"

#include <xxhash.h>

#include "daemon/interfaces.h"

#define QUOTED(value) #value
#define TEXT_OF(macro) QUOTED(macro)

/* The digest changes with any message between ranks. */
const char handshake_version[] = KMOE_VERSION " (" TEXT_OF(RANKS_INTERFACE) "), protocol 1";

enum { SAMPLE_BYTES = 512 };

#define DIGEST(digest, ...) XXH3_64bits_withSeed((double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}), digest)

/* No type has less than a bit for a value. */
static bool add_sample(const struct checkpoint *checkpoint, const struct weight *weight, int64_t matrix,
                       uint64_t *digest, struct error *error) {
    uint8_t bytes[SAMPLE_BYTES];
    int64_t size = min64(SAMPLE_BYTES, ceil_div(weight->rows * weight->cols, 8));
    const struct source *source = &weight->sources[matrix];
    if (!checkpoint_read(checkpoint, source->file, source->offset, bytes, size, error)) return false;
    *digest = XXH3_64bits_withSeed(bytes, size, *digest);
    return true;
}

bool handshake_digest(const struct checkpoint *checkpoint, const struct description *d, struct model_digest *digest,
                      struct error *error) {
    *digest = (struct model_digest){DIGEST(0, d->routing.top_k, d->residual_scale), 0};
    for (const struct layer *l = d->layer; l < d->layer + d->layers; l++)
        digest->form = DIGEST(digest->form, l->gating.sharpness, l->gating.limit, l->gating.shift, l->gating.cubic);
    for (const struct weight *w = d->weights; w < d->weights + d->weight_count; w++) {
        digest->form =
            DIGEST(digest->form, w->role, w->layer, w->type, (double)w->count, (double)w->rows, (double)w->cols);
        /* Each expert, since a fine-tune may have changed only a few. */
        for (int64_t matrix = 0; matrix < w->count; matrix++)
            if (!add_sample(checkpoint, w, matrix, &digest->values, error)) return false;
    }
    return true;
}
