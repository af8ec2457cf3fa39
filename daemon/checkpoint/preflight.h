/* Everything that can be known to be wrong with a model before a weight is read. */
#pragma once

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/checkpoint/description.h"
#include "daemon/checkpoint/vocabulary/vocabulary.h"

/* Checks the files, the settings, the tensors and the tokenizer, which is kept unless `vocabulary` is NULL. Each check
 * goes as far as the faults before it allow, so that one start names them all. `rope_scaling` may be NULL; its keys
 * replace those of the model's rope. After a failure, there is nothing to free. */
struct checkpoint *preflight(const char *path, struct json_object *rope_scaling, struct description *description,
                             struct vocabulary *vocabulary, struct error *error);

/* Likewise, with the MTP layer if the model has a sound one, or a drafter from beside it. With a `draft_path`, that is
 * from there, and a fault in it is a failure. */
struct checkpoint *preflight_with_mtp(const char *path, const char *draft_path, struct json_object *rope_scaling,
                                      struct description *description, struct vocabulary *vocabulary,
                                      struct error *error);

/* Likewise for a conversion, with the scope CHECKPOINT_WHOLE and no tokenizer. */
struct checkpoint *preflight_whole(const char *path, struct description *description, struct error *error);
