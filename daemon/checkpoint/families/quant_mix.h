/* Which type each of a model's matrices gets when it is quantised. */
#pragma once

#include "daemon/checkpoint/description.h"
#include "proto/support/error.h"

struct quant_mix {
    const char *name, *alias;
    int file_type; /* GGUF's general.file_type */
    enum weight_type usual, head;
    enum weight_type values; /* attention's, and in a model with experts its keys too */
    enum weight_type output; /* attention's */
    enum weight_type finer;  /* the down projections of these layers: */
    enum { FINER_IN_ALL, FINER_IN_FIRST, FINER_IN_SOME } finer_layers;
};

/* By either name, in any case. NULL sets an error that lists them. */
const struct quant_mix *quant_mix_find(const char *name, struct error *error);

/* A type that has an encoder, by its name in any case. */
bool quant_type_find(const char *name, enum weight_type *type, struct error *error);

/* Whether the files hold a weight as floats, and it is no norm, bias or router. */
bool quant_is_open(const struct weight *weight);

/* `type`, or where its blocks do not divide the rows, one that is no coarser. That may be a float. */
enum weight_type quant_fitting(enum weight_type type, const struct weight *weight);

/* For a weight that is open. */
enum weight_type quant_mix_type(const struct quant_mix *mix, const struct description *description,
                                const struct weight *weight);

/* Sets the types in memory of the open weights. Fails if none is then quantised. A NULL mix does nothing. */
bool quant_mix_apply(const struct quant_mix *mix, struct description *description, struct error *error);
