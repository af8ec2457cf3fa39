/* A model given as a folder. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"

/* Indexes the Hugging Face checkpoint, or the one GGUF model, that a folder holds. A faulty file is a fault, and no
 * failure. */
bool folder_open(struct checkpoint *checkpoint, const char *folder, enum checkpoint_scope scope, struct faults *faults,
                 struct error *error);
