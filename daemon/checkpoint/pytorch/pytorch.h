/* pytorch_model.bin, in which the first EAGLE-3 drafters are published. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"

/* The name of a tensor that was saved by itself, in no dict. */
#define PYTORCH_BARE_TENSOR "tensor"

/* Adds the tensors of checkpoint->files[file]. They may overlap, as tied weights do. */
bool pytorch_read_header(struct checkpoint *checkpoint, int file, struct error *error);
