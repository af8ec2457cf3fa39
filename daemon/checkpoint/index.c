/* Building the index of a checkpoint. */
#include "daemon/checkpoint/index.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/faults.h"

/* Makes room for one more element. The capacity is the next power of two. */
static void *grow(void *array, int64_t count, size_t element_bytes) {
    if (count & (count - 1)) return array;
    return reallocarray(array, count ? 2 * count : 1, element_bytes);
}

bool index_add_file(struct checkpoint *checkpoint, char *path, struct error *error) {
    if (checkpoint->file_count == MAX_FILES) {
        free(path);
        return fail(error, "the model has more files than the limit of %d", MAX_FILES);
    }
    struct checkpoint_file *files = path ? grow(checkpoint->files, checkpoint->file_count, sizeof *files) : NULL;
    if (!files) {
        free(path);
        return fail_memory(error);
    }
    checkpoint->files = files;
    files[checkpoint->file_count++] = (struct checkpoint_file){.path = path};
    return true;
}

bool index_copy_file(struct checkpoint *checkpoint, const struct checkpoint_file *file, struct error *error) {
    if (!index_add_file(checkpoint, strdup(file->path), error)) return false;
    struct checkpoint_file *copy = &checkpoint->files[checkpoint->file_count - 1];
    char *path = copy->path;
    *copy = *file;
    copy->path = path;
    return true;
}

bool index_add_tensor(struct checkpoint *checkpoint, const struct tensor *tensor, struct metadata_text name,
                      struct error *error) {
    const char *path = checkpoint->files[tensor->file].path;
    if (checkpoint->tensor_count == MAX_TENSORS)
        return fail(error, "%s takes the model past the limit of %d tensors", path, MAX_TENSORS);
    bool plain = name.length <= MAX_NAME_BYTES;
    for (int64_t i = 0; plain && i < name.length; i++) plain = !iscntrl((uint8_t)name.bytes[i]);
    if (!plain)
        return fail(error, "%s is damaged: the tensor name \"%s\" has control characters, or over %d bytes", path,
                    excerpt_of(name.bytes, name.length).text, MAX_NAME_BYTES);

    struct tensor *tensors = grow(checkpoint->tensors, checkpoint->tensor_count, sizeof *tensors);
    if (!tensors) return fail_memory(error);
    checkpoint->tensors = tensors;
    struct tensor *added = &tensors[checkpoint->tensor_count];
    *added = *tensor;
    added->name = strndup(name.bytes, name.length);
    if (!added->name) return fail_memory(error);
    checkpoint->tensor_count++;
    return true;
}

bool index_measure(struct tensor *tensor, int64_t block_values, int64_t block_bytes) {
    int64_t values = 1;
    for (int i = 0; i < tensor->dimensions; i++) {
        if (tensor->shape[i] < 0 || __builtin_mul_overflow(values, tensor->shape[i], &values)) return false;
        if (values >= MAX_CHECKPOINT_FILE_BYTES) return false;
    }
    if ((tensor->dimensions ? tensor->shape[tensor->dimensions - 1] : 1) % block_values) return false;
    tensor->bytes = values / block_values * block_bytes;
    return true;
}

bool index_check_length(const struct checkpoint_file *file, int64_t needed, struct error *error) {
    if (file->size >= needed) return true;
    return fail(error, "%s is cut short: it has %" PRId64 " of %" PRId64 " bytes; resume or repeat its download",
                file->path, file->size, needed);
}

static int compare_tensors(const void *a, const void *b) {
    return strcmp(((const struct tensor *)a)->name, ((const struct tensor *)b)->name);
}

static int compare_places(const void *left, const void *right) {
    const struct tensor *a = left, *b = right;
    return a->file != b->file ? a->file - b->file : (a->offset > b->offset) - (a->offset < b->offset);
}

void index_check_overlaps(struct checkpoint *checkpoint, int64_t first, struct faults *faults) {
    if (checkpoint->tensor_count == first) return;
    qsort(checkpoint->tensors + first, checkpoint->tensor_count - first, sizeof *checkpoint->tensors, compare_places);
    const struct tensor *before = NULL;
    for (const struct tensor *tensor = checkpoint->tensors + first;
         tensor < checkpoint->tensors + checkpoint->tensor_count; tensor++) {
        if (!tensor->bytes) continue;
        if (before && tensor->offset < before->offset + before->bytes) {
            faults_add(faults, "%s is damaged: the tensors %s and %s overlap; download or convert it again",
                       checkpoint->files[tensor->file].path, before->name, tensor->name);
            return;
        }
        before = tensor;
    }
}

void index_refuse_file(struct checkpoint *checkpoint, const struct error *error, struct faults *faults) {
    checkpoint->incomplete = true;
    faults_add(faults, "%s", error->message);
}

void index_finish(struct checkpoint *checkpoint, struct faults *faults) {
    struct tensor *tensors = checkpoint->tensors;
    if (checkpoint->tensor_count) qsort(tensors, checkpoint->tensor_count, sizeof *tensors, compare_tensors);
    for (int64_t i = 1; i < checkpoint->tensor_count; i++) {
        if (compare_tensors(&tensors[i - 1], &tensors[i]) != 0) continue;
        checkpoint->incomplete = true;
        faults_add(faults, "the tensor %s is in %s and again in %s; keep the files of one download only",
                   tensors[i].name, checkpoint->files[tensors[i - 1].file].path,
                   checkpoint->files[tensors[i].file].path);
        return;
    }
}

const struct tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name) {
    if (!checkpoint->tensor_count) return NULL;
    struct tensor wanted = {.name = (char *)name};
    return bsearch(&wanted, checkpoint->tensors, checkpoint->tensor_count, sizeof wanted, compare_tensors);
}

/* Steps back over up to nine digits. */
static const char *digits_before(const char *start, const char *end) {
    const char *at = end;
    while (at > start && end - at < 9 && isdigit((uint8_t)at[-1])) at--;
    return at;
}

bool part_name_parse(const char *path, struct part_name *part) {
    const char *extension = strrchr(path, '.');
    if (!extension || strchr(extension, '/')) return false;
    const char *count = digits_before(path, extension);
    if (count - path < 4 || strncmp(count - 4, "-of-", 4) != 0) return false;
    const char *tail = count - 4, *number = digits_before(path, tail);
    *part = (struct part_name){.stem_length = (int)(number - path),
                               .number = (int)strtol(number, NULL, 10),
                               .count = (int)strtol(count, NULL, 10),
                               .number_digits = (int)(tail - number),
                               .tail = tail};
    return number < tail && part->number >= 1 && part->number <= part->count;
}

char *part_name_path(const char *path, const struct part_name *part, int number) {
    char *other;
    int length = asprintf(&other, "%.*s%0*d%s", part->stem_length, path, part->number_digits, number, part->tail);
    return length < 0 ? NULL : other;
}

const struct tensor *checkpoint_find_sibling(const struct checkpoint *checkpoint, const char *name, const char *last) {
    const char *dot = strrchr(name, '.');
    char sibling[2 * MAX_NAME_BYTES];
    snprintf(sibling, sizeof sibling, "%.*s%s", dot ? (int)(dot + 1 - name) : 0, name, last);
    return checkpoint_find(checkpoint, sibling);
}
