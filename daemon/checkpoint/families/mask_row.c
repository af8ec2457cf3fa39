/* The trained row that some drafters read in the place of a token that is not drafted yet. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/checkpoint/families/drafter_parts.h"
#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/index.h"
#include "daemon/checkpoint/pytorch/pytorch.h"
#include "kernels/formats/half.h"

/* One row of a tensor that must hold `rows` times `cols` plain floats, in any shape. */
static bool read_row(const struct checkpoint *checkpoint, const char *name, int64_t rows, int64_t cols, int64_t row,
                     float *values, struct error *error) {
    const struct tensor *t = checkpoint_find(checkpoint, name);
    int64_t each = t && t->type == TYPE_F32 ? 4 : 2;
    if (!t || (t->type != TYPE_F32 && t->type != TYPE_F16 && t->type != TYPE_BF16) || t->bytes != rows * cols * each)
        return fail(error,
                    "%s must have a tensor \"%s\" of %" PRId64
                    " values in F32, F16 or BF16; use the drafter's original files",
                    checkpoint->path, name, rows * cols);
    if (!checkpoint_read(checkpoint, t->file, t->offset + row * cols * each, values, cols * each, error)) return false;
    for (int64_t i = cols; each == 2 && i--;) {
        uint16_t bits;
        memcpy(&bits, (const char *)values + 2 * i, sizeof bits);
        values[i] = t->type == TYPE_F16 ? half_to_float(bits) : bfloat_to_float(bits);
    }
    return true;
}

static bool read_mask_file(const char *path, struct description *d, struct error *error) {
    struct checkpoint *file = calloc(1, sizeof *file);
    d->drafting.mask_row = calloc(d->hidden, sizeof(float));
    struct faults faults = {.quiet = true};
    bool ok = ((file && d->drafting.mask_row && (file->path = strdup(path))) || fail_memory(error)) &&
              index_add_file(file, strdup(path), error) && pytorch_read_header(file, 0, error);
    if (ok) index_finish(file, &faults);
    ok = ok && read_row(file, checkpoint_find(file, PYTORCH_BARE_TENSOR) ? PYTORCH_BARE_TENSOR : "embedding", 1,
                        d->hidden, 0, d->drafting.mask_row, error);
    checkpoint_close(file);
    return ok;
}

void read_mask_embedding(struct search *search) {
    const struct blueprint *b = search->blueprint;
    char *path = b->checkpoint->folder ? path_join(b->checkpoint->folder, "mask_embedding.pt") : NULL;
    struct error error;
    if (path && access(path, F_OK) == 0) {
        if (b->description->embedding_scale != 1)
            faults_add(search->faults, "kmoe does not read %s for a drafter that scales its embedding; use another",
                       path);
        else if (!read_mask_file(path, b->description, &error))
            faults_add(search->faults, "%s", error.message);
    }
    free(path);
}

static double dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static bool read_named_row(const struct search *search, const char *name, int64_t rows, int64_t cols, int64_t row,
                           float *values, struct error *error) {
    const struct tensor *tensor = drafter_take_tensor(search, name);
    return read_row(search->blueprint->checkpoint, tensor ? tensor->name : name, rows, cols, row, values, error);
}

/* `taps` and `row` are scratch for a value of each tap. */
static bool project_mask(const struct search *search, float *taps, float *row, struct error *error) {
    const struct description *d = search->blueprint->description;
    enum tap_norm kind = d->drafting.tap_norm;
    int64_t width = search->blueprint->target->hidden, all = width * d->drafting.tap_count;
    if (!read_named_row(search, "mask_hidden", 1, all, 0, taps, error)) return false;
    for (int64_t first = 0, span = kind == TAP_NORM_JOINT ? all : width; kind && first < all; first += span) {
        char name[32] = "input_norm.weight";
        if (kind == TAP_NORM_EACH) snprintf(name, sizeof name, "fc_norm.%d.weight", (int)(first / span));
        if (!read_named_row(search, name, 1, span, 0, row, error)) return false;
        float scale = (float)(1 / sqrt(dot(taps + first, taps + first, span) / (double)span + d->norm_epsilon));
        for (int64_t i = 0; i < span; i++) taps[first + i] *= scale * row[i];
    }
    for (int64_t i = 0; i < d->hidden; i++) {
        if (!read_named_row(search, "fc.weight", d->hidden, all, i, row, error)) return false;
        d->drafting.mask_row[i] = (float)dot(row, taps, all);
    }
    return true;
}

/* The columns of `fc` may lie on several devices, so this constant is computed here, once. */
void read_mask_features(struct search *search) {
    struct description *d = search->blueprint->description;
    if (!drafter_take_tensor(search, "mask_hidden") || search->faults->count) return;
    int64_t all = search->blueprint->target->hidden * d->drafting.tap_count;
    float *scratch = calloc(2 * all, sizeof *scratch);
    d->drafting.mask_row = calloc(d->hidden, sizeof(float));
    struct error error = {"out of memory"};
    if (!scratch || !d->drafting.mask_row || !project_mask(search, scratch, scratch + all, &error))
        faults_add(search->faults, "%s", error.message);
    free(scratch);
}
