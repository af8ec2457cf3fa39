/* torch.save's archive has a member for each storage, and a pickle whose calls of _rebuild_tensor_v2 take a storage, an
 * offset, a shape and strides. */
#include "daemon/checkpoint/pytorch/pytorch.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/index.h"
#include "daemon/checkpoint/pytorch/archive.h"
#include "daemon/checkpoint/pytorch/pickle.h"
#include "daemon/checkpoint/safetensors/safetensors.h"

enum { MAX_PICKLE_BYTES = 1 << 20 };

static const struct safetensors_dtype *dtype_of(const struct pickle_value *storage_class) {
    static const char *const classes[][2] = {{"FloatStorage", "F32"},     {"HalfStorage", "F16"},
                                             {"BFloat16Storage", "BF16"}, {"LongStorage", "I64"},
                                             {"IntStorage", "I32"},       {"BoolStorage", "BOOL"}};
    for (size_t i = 0; i < sizeof classes / sizeof *classes; i++)
        if (pickle_is(storage_class, PICKLE_GLOBAL, classes[i][0])) return safetensors_find_dtype(classes[i][1]);
    return NULL;
}

/* NULL unless the value is a call of this function. */
static const struct pickle_value *arguments_of(const struct pickle_value *value, const char *function) {
    return pickle_is(pickle_item(value, PICKLE_CALL, 0), PICKLE_GLOBAL, function) ? value->items[1] : NULL;
}

/* -1 for anything but a size. */
static int64_t size_at(const struct pickle_value *tuple, int index) {
    const struct pickle_value *item = pickle_item(tuple, PICKLE_TUPLE, index);
    bool sound = item && item->kind == PICKLE_INTEGER && item->integer >= 0;
    return sound && item->integer < MAX_CHECKPOINT_FILE_BYTES ? item->integer : -1;
}

/* False unless the tensor is contiguous. */
static bool read_shape(const struct pickle_value *arguments, int value_bytes, struct tensor *tensor) {
    const struct pickle_value *shape = pickle_item(arguments, PICKLE_TUPLE, 2),
                              *strides = pickle_item(arguments, PICKLE_TUPLE, 3);
    if (!shape || shape->kind != PICKLE_TUPLE || shape->count > MAX_DIMENSIONS) return false;
    tensor->dimensions = shape->count;
    for (int i = 0; i < shape->count; i++) tensor->shape[i] = size_at(shape, i);
    if (!index_measure(tensor, 1, value_bytes)) return false;
    for (int64_t i = shape->count, stride = 1; tensor->bytes && i--; stride *= tensor->shape[i])
        if (tensor->shape[i] > 1 && size_at(strides, (int)i) != stride) return false;
    return true;
}

static bool read_tensor(const struct zip_reader *zip, const struct pickle_value *value, struct tensor *tensor,
                        struct error *error) {
    const struct pickle_value *parameter = arguments_of(value, "_rebuild_parameter");
    const struct pickle_value *arguments =
        arguments_of(parameter ? pickle_item(parameter, PICKLE_TUPLE, 0) : value, "_rebuild_tensor_v2");
    /* ("storage", its class, its key, its device, its length) */
    const struct pickle_value *id = pickle_item(pickle_item(arguments, PICKLE_TUPLE, 0), PICKLE_PERSISTENT, 0);
    const struct pickle_value *key = pickle_item(id, PICKLE_TUPLE, 2);
    const struct safetensors_dtype *dtype = dtype_of(pickle_item(id, PICKLE_TUPLE, 1));
    if (!dtype || !key || key->kind != PICKLE_TEXT || !read_shape(arguments, dtype->bytes, tensor))
        return fail(error, "it is no contiguous tensor of F32, F16, BF16, I64, I32 or BOOL");
    char name[sizeof(struct excerpt) + 8];
    snprintf(name, sizeof name, "data/%s", excerpt_of(key->text.bytes, key->text.length).text);
    struct zip_member storage;
    if (!zip_find_member(zip, name, &storage, error)) return false;
    int64_t start = size_at(arguments, 1) * dtype->bytes;
    tensor->type = dtype->type;
    tensor->type_name = dtype->name;
    tensor->offset = storage.offset + start;
    return (start >= 0 && start + tensor->bytes <= storage.bytes) || fail(error, "it ends after its storage");
}

static bool add_tensor(struct checkpoint *checkpoint, int file, const struct zip_reader *zip, struct metadata_text name,
                       const struct pickle_value *value, struct error *error) {
    struct tensor tensor = {.file = file};
    if (read_tensor(zip, value, &tensor, error)) return index_add_tensor(checkpoint, &tensor, name, error);
    error_prefix(error, "\"%s\"", excerpt_of(name.bytes, name.length).text);
    return false;
}

/* Numbers and texts beside the tensors are passed over. */
static bool add_tensors(struct checkpoint *checkpoint, int file, const struct zip_reader *zip,
                        const struct pickle *pickle, struct error *error) {
    if (arguments_of(pickle->root, "_rebuild_tensor_v2") || arguments_of(pickle->root, "_rebuild_parameter"))
        return add_tensor(checkpoint, file, zip,
                          (struct metadata_text){PYTORCH_BARE_TENSOR, sizeof PYTORCH_BARE_TENSOR - 1}, pickle->root,
                          error);
    for (const struct pickle_member *m = pickle->members; m < pickle->members + pickle->member_count; m++)
        if (m->dict == pickle->root && m->key->kind == PICKLE_TEXT && m->value->kind == PICKLE_CALL &&
            !add_tensor(checkpoint, file, zip, m->key->text, m->value, error))
            return false;
    return true;
}

bool pytorch_read_header(struct checkpoint *checkpoint, int file, struct error *error) {
    struct zip_reader zip = {&checkpoint->files[file], file_open_weights(&checkpoint->files[file], error), NULL, 0};
    if (zip.descriptor < 0) return false;
    struct zip_member member;
    struct pickle pickle = {0};
    struct error cause;
    uint8_t *bytes = NULL;
    bool ok = zip_read_directory(&zip, &cause) && zip_find_member(&zip, "data.pkl", &member, &cause) &&
              (member.bytes <= MAX_PICKLE_BYTES || fail(&cause, "its pickle is over 1 MiB")) &&
              ((bytes = malloc(member.bytes + 1)) || fail_memory(&cause)) &&
              file_read_at(zip.descriptor, zip.file->path, member.offset, bytes, member.bytes, &cause) &&
              pickle_parse(&pickle, bytes, (int)member.bytes, &cause) &&
              add_tensors(checkpoint, file, &zip, &pickle, &cause);
    pickle_free(&pickle);
    free(bytes);
    free(zip.directory);
    close(zip.descriptor);
    return ok || fail(error, "cannot read %s: %s; download it again, or save it as safetensors", zip.file->path,
                      cause.message);
}
