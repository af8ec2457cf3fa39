/* The model families: from a checkpoint's configuration and tensors to one description. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/checkpoint/description.h"

/* Fills `description`, for description_free, or says by name what kmoe cannot run. Reads no weights. The description
 * does not point into the checkpoint, but its sources number the checkpoint's files. After a failure it is empty. */
bool family_describe(const struct checkpoint *checkpoint, struct description *description, struct error *error);
