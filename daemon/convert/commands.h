/* kmoe-convert's commands. */
#pragma once

#include "daemon/convert/options.h"

/* What is done with a conversion: it is written, or compared with what was written. `description` may be NULL. */
typedef bool conversion_user(const struct conversion *conversion, const struct description *description,
                             const struct convert_options *options, struct error *error);

/* Each checks the source, and hands its conversion to `use`. */
typedef bool converter(const struct convert_options *options, conversion_user *use, struct error *error);
converter convert_to_gguf, convert_to_bf16, convert_to_megatron;

/* Each refuses options that are wrong for any source. */
bool quantize_check_options(const struct convert_options *options, struct error *error);
bool megatron_check_options(const struct convert_options *options, struct error *error);

bool inspect(const struct convert_options *options, struct error *error);
bool verify(const struct convert_options *options, struct error *error);

#define MEGATRON_MARKER "latest_checkpointed_iteration.txt"

/* A Hugging Face folder, with all its tensors in the description. NULL on failure, with nothing to free. */
struct checkpoint *source_open(const char *path, struct description *description, struct error *error);
bool source_is_folder(const struct checkpoint *checkpoint, struct error *error);
