/* Safetensors files. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"

struct safetensors_dtype {
    const char *name;
    uint32_t type; /* as in struct tensor */
    int bytes;
};

/* NULL for a name that the format lacks. */
const struct safetensors_dtype *safetensors_find_dtype(const char *name);

/* Adds the tensors of checkpoint->files[file]. */
bool safetensors_read_header(struct checkpoint *checkpoint, int file, struct error *error);
