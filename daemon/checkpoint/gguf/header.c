/* The header of one GGUF file, which is untrusted: every count is checked before it sizes anything. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/checkpoint/faults.h"
#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/gguf/gguf.h"
#include "daemon/checkpoint/index.h"
#include "kernels/arithmetic.h"
#include "proto/support/size.h"

enum { READ_AHEAD_BYTES = 256 << 10, DEFAULT_ALIGNMENT = 32, MAX_ARRAY_DEPTH = 8 };

/* A header does not give its own length, so `bytes` has room for the longest, and is filled as the parser advances. */
struct header_cursor {
    const struct checkpoint_file *file;
    int descriptor;
    uint8_t *bytes;
    int64_t room, filled, at;
    int64_t strings;
    struct error *error;
};

static bool damaged(const struct header_cursor *c, const char *what) {
    return fail(c->error, "%s is damaged near byte %" PRId64 ": %s; download it again", c->file->path, c->at, what);
}

static bool within_limit(const struct header_cursor *c, uint64_t count, int64_t limit, const char *what) {
    if (count <= (uint64_t)limit) return true;
    return fail(c->error, "%s declares %" PRIu64 " %s, over the limit of %" PRId64, c->file->path, count, what, limit);
}

/* The next `size` bytes; NULL on failure. */
static const uint8_t *take(struct header_cursor *c, uint64_t size) {
    if (size > (uint64_t)(c->room - c->at)) {
        if (c->room < c->file->size)
            error_set(c->error, "the header of %s is over the limit of %s", c->file->path, size_format(c->room).text);
        else
            error_set(c->error,
                      "%s is cut short within its header, at %" PRId64 " bytes; resume or repeat its download",
                      c->file->path, c->file->size);
        return NULL;
    }
    int64_t start = c->at;
    c->at += (int64_t)size;
    if (c->at > c->filled) {
        int64_t end = min64(c->at + READ_AHEAD_BYTES, c->room);
        if (!file_read_at(c->descriptor, c->file->path, c->filled, c->bytes + c->filled, end - c->filled, c->error))
            return NULL;
        c->filled = end;
    }
    return c->bytes + start;
}

static bool take_unsigned(struct header_cursor *c, int size, uint64_t *value) {
    const uint8_t *bytes = take(c, size);
    *value = 0;
    if (bytes) memcpy(value, bytes, size);
    return bytes != NULL;
}

static bool take_text(struct header_cursor *c, struct metadata_text *text) {
    uint64_t length;
    if (!take_unsigned(c, 8, &length)) return false;
    *text = (struct metadata_text){(const char *)take(c, length), (int64_t)length};
    return text->bytes != NULL;
}

static bool take_type(struct header_cursor *c, enum metadata_type *type) {
    uint64_t id;
    if (!take_unsigned(c, 4, &id)) return false;
    if (id >= METADATA_TYPE_COUNT) return damaged(c, "a value has an unknown type");
    *type = (enum metadata_type)id;
    return true;
}

static bool take_array(struct header_cursor *c, struct metadata_value *value, int depth);

static bool take_elements(struct header_cursor *c, struct metadata_value *value, int depth) {
    if (metadata_type_bytes(value->type)) {
        value->data = take(c, value->count * metadata_type_bytes(value->type));
        return value->data != NULL;
    }
    c->strings += value->count;
    if (!within_limit(c, c->strings, MAX_METADATA_STRINGS, "strings")) return false;
    bool ok = true;
    if (value->type == METADATA_STRING) {
        value->texts = calloc(value->count + 1, sizeof *value->texts);
        if (!value->texts) return fail_memory(c->error);
        for (int64_t i = 0; ok && i < value->count; i++) ok = take_text(c, &value->texts[i]);
        return ok;
    }
    for (int64_t i = 0; ok && i < value->count; i++) {
        struct metadata_value skipped = {0};
        ok = take_array(c, &skipped, depth + 1);
        free(skipped.texts);
    }
    return ok;
}

static bool take_array(struct header_cursor *c, struct metadata_value *value, int depth) {
    uint64_t count;
    if (!within_limit(c, depth, MAX_ARRAY_DEPTH, "nested arrays") || !take_type(c, &value->type) ||
        !take_unsigned(c, 8, &count) || !within_limit(c, count, MAX_HEADER_BYTES, "elements in one array"))
        return false;
    value->array = true;
    value->count = (int64_t)count;
    return take_elements(c, value, depth);
}

static bool take_metadata(struct header_cursor *c, int64_t count, struct metadata *metadata) {
    metadata->values = calloc(count + 1, sizeof *metadata->values);
    if (!metadata->values) return fail_memory(c->error);
    while (metadata->count < count) {
        struct metadata_value *value = &metadata->values[metadata->count++];
        value->count = 1;
        if (!take_text(c, &value->key) || !take_type(c, &value->type)) return false;
        if (!(value->type == METADATA_ARRAY ? take_array(c, value, 1) : take_elements(c, value, 0))) return false;
    }
    metadata_sort(metadata);
    for (int64_t i = 1; i < count; i++) {
        struct metadata_text a = metadata->values[i - 1].key, b = metadata->values[i].key;
        if (a.length == b.length && memcmp(a.bytes, b.bytes, a.length) == 0)
            return fail(c->error, "%s is damaged: it has the key \"%s\" twice", c->file->path,
                        excerpt_of(a.bytes, a.length).text);
    }
    metadata->whole = true;
    return true;
}

/* Leaves its offset counted from the start of the data. */
static bool take_tensor(struct header_cursor *c, struct checkpoint *checkpoint, int file) {
    struct metadata_text name;
    uint64_t dimensions, id, offset;
    if (!take_text(c, &name) || !take_unsigned(c, 4, &dimensions) ||
        !within_limit(c, dimensions, MAX_DIMENSIONS, "dimensions for one tensor"))
        return false;
    struct tensor tensor = {.file = file, .dimensions = (int)dimensions};
    for (int i = tensor.dimensions - 1; i >= 0; i--)
        if (!take_unsigned(c, 8, (uint64_t *)&tensor.shape[i])) return false;
    if (!take_unsigned(c, 4, &id) || !take_unsigned(c, 8, &offset)) return false;

    struct gguf_type type = gguf_type_of(id);
    tensor.type = (uint32_t)id;
    tensor.type_name = type.name ? type.name : "unknown";
    tensor.offset = (int64_t)offset;
    bool sized = type.block_values;
    if (offset >= MAX_CHECKPOINT_FILE_BYTES ||
        !index_measure(&tensor, sized ? type.block_values : 1, sized ? type.block_bytes : 0))
        return fail(c->error, "%s is damaged: the tensor \"%s\" has an impossible shape or offset for type %s",
                    c->file->path, excerpt_of(name.bytes, name.length).text, tensor.type_name);
    return index_add_tensor(checkpoint, &tensor, name, c->error);
}

static bool take_tensors(struct header_cursor *c, int64_t count, const struct metadata *metadata,
                         struct checkpoint *checkpoint, int file) {
    int64_t first = checkpoint->tensor_count, alignment = DEFAULT_ALIGNMENT, end = 0;
    for (int64_t i = 0; i < count; i++)
        if (!take_tensor(c, checkpoint, file)) return false;
    metadata_integer(metadata_find(metadata, "general.alignment"), 0, &alignment);
    if (alignment < 1 || alignment > GIB || (alignment & (alignment - 1)))
        return damaged(c, "general.alignment is not a power of two");
    for (int64_t i = first; i < checkpoint->tensor_count; i++) {
        struct tensor *tensor = &checkpoint->tensors[i];
        tensor->offset += round_up(c->at, alignment);
        end = max64(end, tensor->offset + tensor->bytes);
    }
    return index_check_length(c->file, end, c->error);
}

static bool take_signature(struct header_cursor *c) {
    const char *path = c->file->path;
    const uint8_t *magic = take(c, min64(4, c->room));
    if (!magic) return false;
    if (c->room < 4 || memcmp(magic, "GGUF", 4) != 0)
        return fail(c->error, "%s is not a GGUF file; give a GGUF file or a Hugging Face folder", path);
    uint64_t version;
    if (!take_unsigned(c, 4, &version)) return false;
    if (version && !(version & 0xFFFF))
        return fail(c->error, "%s is a big-endian GGUF file; download the little-endian one", path);
    if (version != 2 && version != 3)
        return fail(c->error, "%s has GGUF version %" PRIu64 ", and kmoe reads versions 2 and 3", path, version);
    return true;
}

bool gguf_read_header(struct checkpoint *checkpoint, int file, enum checkpoint_scope scope, struct metadata *metadata,
                      struct error *error) {
    struct header_cursor c = {.file = &checkpoint->files[file], .error = error};
    c.descriptor = file_open_weights(&checkpoint->files[file], error);
    if (c.descriptor < 0) return false;
    c.room = min64(c.file->size, MAX_HEADER_BYTES);
    c.bytes = metadata->header = malloc(c.room);
    uint64_t tensors, keys;
    bool ok = (c.bytes || fail_memory(error)) && take_signature(&c) && take_unsigned(&c, 8, &tensors) &&
              take_unsigned(&c, 8, &keys) && within_limit(&c, tensors, MAX_TENSORS, "tensors") &&
              within_limit(&c, keys, MAX_METADATA_KEYS, "keys") && take_metadata(&c, (int64_t)keys, metadata) &&
              (scope == CHECKPOINT_VOCABULARY || take_tensors(&c, (int64_t)tensors, metadata, checkpoint, file));
    close(c.descriptor);
    return ok;
}
