/* The header of one safetensors file: its length, then JSON that gives each tensor's type, shape and range. */
#include "daemon/checkpoint/safetensors.h"

#include <json-c/json.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/checkpoint/faults.h"
#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/index.h"
#include "kernels/arithmetic.h"
#include "kernels/formats/format.h"
#include "proto/support/size.h"

enum { LENGTH_BYTES = 8 };

static const struct dtype {
    const char *name;
    uint32_t type;
    int bytes;
} dtypes[] = {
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

static const struct dtype *find_dtype(const char *name) {
    for (size_t i = 0; i < sizeof dtypes / sizeof *dtypes; i++)
        if (strcmp(dtypes[i].name, name) == 0) return &dtypes[i];
    return NULL;
}

/* The length of a list of at most `most` sizes; -1 if it is anything else. */
static int read_sizes(struct json_object *entry, const char *key, int64_t *sizes, size_t most) {
    struct json_object *list = json_object_object_get(entry, key);
    if (!json_object_is_type(list, json_type_array) || json_object_array_length(list) > most) return -1;
    int count = (int)json_object_array_length(list);
    for (int i = 0; i < count; i++) {
        struct json_object *size = json_object_array_get_idx(list, i);
        sizes[i] = json_object_get_int64(size);
        if (!json_object_is_type(size, json_type_int) || sizes[i] < 0 || sizes[i] >= LIMIT_FILE_BYTES) return -1;
    }
    return count;
}

/* Leaves its offset counted from the start of the data. */
static bool read_entry(const char *path, const char *name, struct json_object *entry, struct tensor *tensor,
                       struct error *error) {
    struct excerpt shown = excerpt_of(name, (int64_t)strlen(name));
    const char *type_name = json_object_get_string(json_object_object_get(entry, "dtype"));
    int64_t range[2];
    tensor->dimensions = read_sizes(entry, "shape", tensor->shape, LIMIT_DIMENSIONS);
    if (!type_name || tensor->dimensions < 0 || read_sizes(entry, "data_offsets", range, 2) != 2)
        return fail(error,
                    "%s is damaged: the tensor \"%s\" needs a dtype, data_offsets and a shape of at most %d sizes",
                    path, shown.text, LIMIT_DIMENSIONS);
    const struct dtype *dtype = find_dtype(type_name);
    if (!dtype)
        return fail(error, "%s: the tensor \"%s\" has the unknown type \"%s\"; use a BF16 or GGUF version of the model",
                    path, shown.text, excerpt_of(type_name, (int64_t)strlen(type_name)).text);
    tensor->type = dtype->type;
    tensor->type_name = dtype->name;
    tensor->offset = range[0];
    if (!index_measure(tensor, 1, dtype->bytes) || tensor->bytes != range[1] - range[0])
        return fail(error, "%s is damaged: the shape of the tensor \"%s\" does not match its data_offsets", path,
                    shown.text);
    return true;
}

static bool add_entries(struct checkpoint *checkpoint, int file, struct json_object *header, int64_t data_start,
                        struct error *error) {
    int64_t end = 0;
    json_object_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") == 0) continue;
        struct tensor tensor = {.file = file};
        if (!read_entry(checkpoint->files[file].path, name, entry, &tensor, error)) return false;
        tensor.offset += data_start;
        end = max64(end, tensor.offset + tensor.bytes);
        if (!index_add_tensor(checkpoint, &tensor, (struct metadata_text){name, (int64_t)strlen(name)}, error))
            return false;
    }
    return index_check_length(&checkpoint->files[file], end, error);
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
    if (*length > LIMIT_HEADER_BYTES)
        return fail(error, "the header of %s is over the limit of %s", file->path,
                    size_format(LIMIT_HEADER_BYTES).text);
    return index_check_length(file, LENGTH_BYTES + *length, error);
}

bool safetensors_read_header(struct checkpoint *checkpoint, int file, struct error *error) {
    struct checkpoint_file *opened = &checkpoint->files[file];
    int descriptor = file_open_weights(opened, error);
    if (descriptor < 0) return false;
    int64_t length = 0;
    char *text = NULL;
    struct json_object *header = NULL;
    if (read_length(descriptor, opened, &length, error)) {
        text = malloc(length);
        if ((text || fail_memory(error)) && file_read_at(descriptor, opened->path, LENGTH_BYTES, text, length, error)) {
            header = json_parse_object(text, length, "its header", error);
            if (!header) error_prefix(error, "%s is damaged", opened->path);
        }
    }
    bool ok = header && add_entries(checkpoint, file, header, LENGTH_BYTES + length, error);
    json_object_put(header);
    free(text);
    close(descriptor);
    return ok;
}
