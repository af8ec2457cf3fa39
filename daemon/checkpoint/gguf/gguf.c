/* A GGUF model: finding the parts of a split one, and checking that they belong together. */
#include "daemon/checkpoint/gguf/gguf.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#include "daemon/checkpoint/faults.h"
#include "daemon/checkpoint/index.h"

static int64_t split_key(const struct metadata *metadata, const char *key, int64_t absent) {
    metadata_integer(metadata_find(metadata, key), 0, &absent);
    return absent;
}

/* Whether a file is the part that its name says. */
static bool check_place(const char *path, const struct metadata *metadata, int file, int parts, struct error *error) {
    int64_t number = split_key(metadata, "split.no", 0), count = split_key(metadata, "split.count", 1);
    if (number == file && (count == parts || (count == 0 && parts == 1))) return true; /* merging leaves a count of 0 */
    uint64_t ordinal = (uint64_t)number + 1;
    return fail(error,
                "%s is part %" PRIu64 " of %" PRId64
                " of a split model, but its name does not say so; keep all parts in "
                "one folder, with names that end as -%05" PRIu64 "-of-%05" PRId64 ".gguf",
                path, ordinal, count, ordinal, count);
}

static bool read_part(struct checkpoint *checkpoint, int file, int parts, enum checkpoint_scope scope,
                      struct error *error) {
    struct metadata later = {0}, *metadata = file == 0 ? &checkpoint->metadata : &later;
    bool ok = gguf_read_header(checkpoint, file, scope, metadata, error) &&
              ((scope == CHECKPOINT_VOCABULARY && split_key(metadata, "split.no", 0) == 0) ||
               check_place(checkpoint->files[file].path, metadata, file, parts, error));
    /* Only the first part has the settings. */
    metadata->whole = metadata->whole && split_key(metadata, "split.no", 0) == 0;
    metadata_free(&later);
    return ok;
}

bool gguf_open(struct checkpoint *checkpoint, const char *path, enum checkpoint_scope scope, struct faults *faults,
               struct error *error) {
    if (fnmatch(GGUF_PIECE_PATTERN, basename(path), 0) == 0)
        return fail(error, "%s is one piece of a GGUF file that was cut for upload; join the pieces with cat", path);
    struct part_name part = {.count = 1};
    bool split = part_name_parse(path, &part);
    int parts = split ? part.count : 1;
    for (int i = 0; i < (scope == CHECKPOINT_VOCABULARY ? 1 : parts); i++)
        if (!index_add_file(checkpoint, split ? part_name_path(path, &part, i + 1) : strdup(path), error)) return false;
    checkpoint->kind = CHECKPOINT_GGUF;
    checkpoint->path = strdup(checkpoint->files[0].path);
    if (!checkpoint->path) return fail_memory(error);

    for (int i = 0; i < checkpoint->file_count; i++) {
        int64_t first = checkpoint->tensor_count;
        if (read_part(checkpoint, i, parts, scope, error))
            index_check_overlaps(checkpoint, first, faults);
        else
            index_refuse_file(checkpoint, error, faults);
    }
    if (checkpoint->incomplete) return true;

    int64_t declared = split_key(&checkpoint->metadata, "split.tensors.count", checkpoint->tensor_count);
    if (scope != CHECKPOINT_VOCABULARY && parts > 1 && declared != checkpoint->tensor_count) {
        error_set(error,
                  "the parts of %s hold %" PRId64 " tensors, not the %" PRId64
                  " that it declares; download them all from one revision",
                  checkpoint->path, checkpoint->tensor_count, declared);
        index_refuse_file(checkpoint, error, faults);
    }
    return true;
}
