/* Safetensors files. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"

/* Adds the tensors of checkpoint->files[file]. */
bool safetensors_read_header(struct checkpoint *checkpoint, int file, struct error *error);
