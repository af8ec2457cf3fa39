/* ZIP's records, by the offsets of their fields in PKWARE's APPNOTE. */
#include "daemon/checkpoint/pytorch/archive.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/files.h"

enum { END_BYTES = 22, LOCATOR_BYTES = 20, END64_BYTES = 56, ENTRY_BYTES = 46, LOCAL_BYTES = 30 };
enum { MAX_DIRECTORY_BYTES = 1 << 20, ZIP64_FIELD = 1 };

static uint64_t number_at(const uint8_t *record, int offset, int size) {
    uint64_t number = 0;
    memcpy(&number, record + offset, size);
    return number;
}

static bool is_within(const struct zip_reader *zip, uint64_t offset, uint64_t size) {
    return offset <= (uint64_t)zip->file->size && size <= zip->file->size - offset;
}

/* False unless a record with these two bytes after "PK" is there. */
static bool read_record(const struct zip_reader *zip, uint64_t offset, const char *signature, uint8_t *record,
                        int size) {
    struct error ignored;
    return is_within(zip, offset, size) &&
           file_read_at(zip->descriptor, zip->file->path, (int64_t)offset, record, size, &ignored) &&
           !memcmp(record, "PK", 2) && !memcmp(record + 2, signature, 2);
}

bool zip_read_directory(struct zip_reader *zip, struct error *error) {
    uint8_t record[END64_BYTES];
    uint64_t end = zip->file->size - END_BYTES;
    if (!read_record(zip, 0, "\3\4", record, LOCAL_BYTES))
        return fail(error, "it is no archive of PyTorch 1.6 or later");
    if (!read_record(zip, end, "\5\6", record, END_BYTES)) return fail(error, "it is cut short");
    uint64_t size = number_at(record, 12, 4), offset = number_at(record, 16, 4);
    if (read_record(zip, end - LOCATOR_BYTES, "\6\7", record, LOCATOR_BYTES) &&
        read_record(zip, number_at(record, 8, 8), "\6\6", record, END64_BYTES))
        size = number_at(record, 40, 8), offset = number_at(record, 48, 8);
    if (size > MAX_DIRECTORY_BYTES || !is_within(zip, offset, size))
        return fail(error, "its directory is damaged, or over 1 MiB");
    zip->directory_bytes = (int64_t)size;
    return ((zip->directory = malloc(size + 1)) || fail_memory(error)) &&
           file_read_at(zip->descriptor, zip->file->path, (int64_t)offset, zip->directory, (int64_t)size, error);
}

/* An entry's size, its compressed size and its offset. Those that need over 32 bits are in an extra field, in order. */
static void read_places(const uint8_t *entry, uint64_t places[3]) {
    static const int offsets[] = {24, 20, 42};
    for (int i = 0; i < 3; i++) places[i] = number_at(entry, offsets[i], 4);
    int at = ENTRY_BYTES + (int)number_at(entry, 28, 2), end = at + (int)number_at(entry, 30, 2);
    while (at + 4 <= end && number_at(entry, at, 2) != ZIP64_FIELD) at += 4 + (int)number_at(entry, at + 2, 2);
    at += 4;
    for (int i = 0; i < 3 && at + 8 <= end; i++)
        if (places[i] == UINT32_MAX) places[i] = number_at(entry, at, 8), at += 8;
}

static bool locate(const struct zip_reader *zip, const uint8_t *entry, struct zip_member *member) {
    uint8_t local[LOCAL_BYTES];
    uint64_t places[3];
    read_places(entry, places);
    if (number_at(entry, 10, 2) || !read_record(zip, places[2], "\3\4", local, LOCAL_BYTES)) return false;
    member->offset = (int64_t)(places[2] + LOCAL_BYTES + number_at(local, 26, 2) + number_at(local, 28, 2));
    member->bytes = (int64_t)places[0];
    return is_within(zip, member->offset, places[0]);
}

bool zip_find_member(const struct zip_reader *zip, const char *name, struct zip_member *member, struct error *error) {
    for (int64_t at = 0; at + ENTRY_BYTES <= zip->directory_bytes;) {
        const uint8_t *entry = zip->directory + at, *path = entry + ENTRY_BYTES;
        size_t length = number_at(entry, 28, 2);
        at += (int64_t)(ENTRY_BYTES + length + number_at(entry, 30, 2) + number_at(entry, 32, 2));
        const uint8_t *slash = at <= zip->directory_bytes ? memchr(path, '/', length) : NULL;
        if (slash && slash + 1 + strlen(name) == path + length && !memcmp(slash + 1, name, strlen(name)))
            return locate(zip, entry, member) || fail(error, "its member %s is damaged or compressed", name);
    }
    return fail(error, "it has no member %s", name);
}
