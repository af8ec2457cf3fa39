/* The model families: from a checkpoint's configuration and tensors to one description. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/checkpoint/description.h"

/* Fills `description`, for description_free, or records by name what kmoe cannot run; it is of use only if there are no
 * faults. Reads no weights. The description does not point into the checkpoint, but its sources number the checkpoint's
 * files. `rope_scaling` may be NULL. */
void family_describe(const struct checkpoint *checkpoint, struct json_object *rope_scaling,
                     struct description *description, struct faults *faults);

/* Whether the checkpoint is of a kind that can only draft for another model. */
bool family_is_drafter(const struct checkpoint *checkpoint);

/* As family_describe, for such a one or for a whole model that is to draft for `target`. The weights of its taps have
 * the numbers of the target's layers. */
void family_describe_drafter(const struct checkpoint *checkpoint, const struct description *target,
                             struct description *description, struct faults *faults);

/* The family's template for files that have none, or NULL. The checkpoint may have the scope CHECKPOINT_VOCABULARY. */
const char *family_chat_template(const struct checkpoint *checkpoint);
