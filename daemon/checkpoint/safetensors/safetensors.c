/* The header of one safetensors file: its length, then JSON that gives each tensor's type, shape and range. */
#include "daemon/checkpoint/safetensors/safetensors.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/checkpoint/faults.h"
#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/index.h"
#include "daemon/checkpoint/safetensors/json_walk.h"
#include "kernels/arithmetic.h"
#include "kernels/formats/format.h"
#include "proto/support/size.h"

enum { LENGTH_BYTES = 8 };

static const struct safetensors_dtype dtypes[] = {
    {"F32", TYPE_F32, 4},
    {"F16", TYPE_F16, 2},
    {"BF16", TYPE_BF16, 2},
    {"F64", TENSOR_TYPE_OTHER, 8},
    {"F8_E4M3", TENSOR_TYPE_OTHER, 1},
    {"F8_E5M2", TENSOR_TYPE_OTHER, 1},
    {"F8_E8M0", TENSOR_TYPE_OTHER, 1},
    {"BOOL", TENSOR_TYPE_OTHER, 1},
    {"I8", TENSOR_TYPE_OTHER, 1},
    {"U8", TENSOR_TYPE_OTHER, 1},
    {"I16", TENSOR_TYPE_OTHER, 2},
    {"U16", TENSOR_TYPE_OTHER, 2},
    {"I32", TENSOR_TYPE_OTHER, 4},
    {"U32", TENSOR_TYPE_OTHER, 4},
    {"I64", TENSOR_TYPE_OTHER, 8},
    {"U64", TENSOR_TYPE_OTHER, 8},
};

const struct safetensors_dtype *safetensors_find_dtype(const char *name) {
    for (size_t i = 0; i < sizeof dtypes / sizeof *dtypes; i++)
        if (strcmp(dtypes[i].name, name) == 0) return &dtypes[i];
    return NULL;
}

/* The length of a list of at most `max` sizes; -1 if it is anything else. */
static int read_sizes(struct json_walk *walk, int64_t *sizes, int max) {
    if (!walk_enter(walk, '[')) return -1;
    int count = 0;
    for (; walk_item(walk); count++)
        if (count == max || !walk_size(walk, &sizes[count]) || sizes[count] >= MAX_CHECKPOINT_FILE_BYTES) return -1;
    return count;
}

/* False as soon as a part is not as it should be. */
static bool read_parts(struct json_walk *walk, struct metadata_text *type, int64_t *range, struct tensor *tensor) {
    struct metadata_text key;
    bool sound = walk_enter(walk, '{');
    while (sound && walk_member(walk, &key)) {
        if (strcmp(key.bytes, "dtype") == 0)
            sound = walk_string(walk, type);
        else if (strcmp(key.bytes, "shape") == 0)
            sound = (tensor->dimensions = read_sizes(walk, tensor->shape, MAX_DIMENSIONS)) >= 0;
        else if (strcmp(key.bytes, "data_offsets") == 0)
            sound = read_sizes(walk, range, 2) == 2;
        else
            walk_skip(walk);
    }
    return sound && !walk->failed && type->bytes && tensor->dimensions >= 0 && range[0] >= 0;
}

/* Leaves its offset counted from the start of the data. */
static bool read_entry(const char *path, struct metadata_text name, struct json_walk *walk, struct tensor *tensor,
                       struct error *error) {
    struct metadata_text type = {0};
    int64_t range[2] = {-1, -1};
    if (!read_parts(walk, &type, range, tensor))
        return fail(error,
                    "%s is damaged: the tensor \"%s\" needs a dtype, data_offsets and a shape of at most %d sizes; "
                    "download it again",
                    path, excerpt_of(name.bytes, name.length).text, MAX_DIMENSIONS);
    const struct safetensors_dtype *dtype = safetensors_find_dtype(type.bytes);
    if (!dtype)
        return fail(error, "%s: the tensor \"%s\" has the unknown type \"%s\"; use a BF16 or GGUF version of the model",
                    path, excerpt_of(name.bytes, name.length).text, excerpt_of(type.bytes, type.length).text);
    tensor->type = dtype->type;
    tensor->type_name = dtype->name;
    tensor->offset = range[0];
    if (!index_measure(tensor, 1, dtype->bytes) || tensor->bytes != range[1] - range[0])
        return fail(error,
                    "%s is damaged: the shape of the tensor \"%s\" does not match its data_offsets; download it again",
                    path, excerpt_of(name.bytes, name.length).text);
    return true;
}

static bool add_entries(struct checkpoint *checkpoint, int file, struct json_walk *walk, struct error *error) {
    int64_t end = 0;
    struct metadata_text name;
    for (walk_enter(walk, '{'); walk_member(walk, &name);) {
        if (strcmp(name.bytes, "__metadata__") == 0) {
            walk_skip(walk);
            continue;
        }
        struct tensor tensor = {.file = file, .dimensions = -1};
        if (!read_entry(checkpoint->files[file].path, name, walk, &tensor, error)) return false;
        tensor.offset += LENGTH_BYTES + walk->length;
        end = max64(end, tensor.offset + tensor.bytes);
        if (!index_add_tensor(checkpoint, &tensor, name, error)) return false;
    }
    if (walk_end(walk, "its header", error)) return index_check_length(&checkpoint->files[file], end, error);
    error_prefix(error, "%s is damaged", checkpoint->files[file].path);
    return false;
}

static bool read_length(int descriptor, const struct checkpoint_file *file, int64_t *length, struct error *error) {
    uint8_t start[LENGTH_BYTES + 1];
    if (!index_check_length(file, sizeof start, error) ||
        !file_read_at(descriptor, file->path, 0, start, sizeof start, error))
        return false;
    memcpy(length, start, LENGTH_BYTES);
    if (start[LENGTH_BYTES] != '{' || *length < 2)
        return fail(error, "%s (%s) is not a safetensors file; download it again", file->path,
                    size_format(file->size).text);
    if (*length > MAX_HEADER_BYTES)
        return fail(error, "the header of %s is over the limit of %s", file->path, size_format(MAX_HEADER_BYTES).text);
    return index_check_length(file, LENGTH_BYTES + *length, error);
}

bool safetensors_read_header(struct checkpoint *checkpoint, int file, struct error *error) {
    struct checkpoint_file *opened = &checkpoint->files[file];
    int descriptor = file_open_weights(opened, error);
    if (descriptor < 0) return false;
    struct json_walk walk = {0};
    bool ok = read_length(descriptor, opened, &walk.length, error) &&
              ((walk.text = calloc(walk.length + 1, 1)) || fail_memory(error)) &&
              file_read_at(descriptor, opened->path, LENGTH_BYTES, walk.text, walk.length, error) &&
              add_entries(checkpoint, file, &walk, error);
    free(walk.text);
    close(descriptor);
    return ok;
}
