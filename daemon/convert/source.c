/* Opening the source of a conversion. */
#include "daemon/checkpoint/preflight.h"
#include "daemon/convert/commands.h"
#include "proto/support/log.h"

bool source_is_folder(const struct checkpoint *checkpoint, struct error *error) {
    return checkpoint->folder ||
           fail(error,
                "%s is a GGUF model; give the Hugging Face folder that it was made from, or have \"kmoed --quant\" "
                "quantise it as it loads",
                checkpoint->path);
}

struct checkpoint *source_open(const char *path, struct description *description, struct error *error) {
    struct checkpoint *checkpoint = preflight_whole(path, description, error);
    if (!checkpoint) return NULL;
    if (source_is_folder(checkpoint, error)) {
        log_info("%s: %s, with %d layers, and %d for multi-token prediction", description->name, description->family,
                 description->layers, description->mtp_layers);
        return checkpoint;
    }
    description_free(description);
    checkpoint_close(checkpoint);
    return NULL;
}
