/* How a checkpoint stores a tensor: under which name, in which type, and with which scales beside it. */
#pragma once

#include "daemon/checkpoint/families/search.h"

struct stored {
    const struct tensor *tensor;
    enum weight_type type;
    int dimensions;
    int64_t shape[MAX_DIMENSIONS]; /* in weights, however they are packed */
    struct scale_grid scales;      /* of the first matrix, where there are three dimensions */
    int64_t grid_bytes;            /* of each such matrix */
};

/* The tensor of this name, or its packed form; NULL if there is neither. */
const struct tensor *stored_find(const struct checkpoint *checkpoint, const char *name);

/* Takes that tensor and its scales. If it is absent or faulty, this records the fault once, and is false. It
 * must be of `integers`, or else of weights. */
bool stored_take(struct search *search, const char *name, bool integers, struct stored *stored);

/* A fault of one tensor, unless it has had one: "FILE: the tensor NAME ...". Always false. */
bool stored_refuse(struct search *search, const struct tensor *tensor, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

struct excerpt show_shape(const int64_t *shape, int dimensions);
