/* ZIP's headers, as PKWARE's APPNOTE gives them. An entry's CRC is written into its own header once it is known, and
 * the directory echoes it from there. */
#include "daemon/convert/megatron/zip.h"

#include <string.h>

#include "kernels/arithmetic.h"

enum {
    ZIP64_VERSION = 45,
    FIRST_DAY = 0x21, /* 1 January 1980 */
    HEADER_BYTES = 30,
    HEADER_CRC = 14,
    DIRECTORY_CRC = 16,
    ALIGNMENT = 64,      /* as torch.save has it, so that a file can be mapped */
    PADDING_ID = 0x4246, /* likewise */
    ZIP64_ID = 1,
};

/* In a field of 32 bits, it says that ZIP64's has the value. */
#define WIDE ((int64_t)UINT32_MAX)

/* What an entry's own header and the directory's have alike. */
static void add_fields(struct bytes *bytes, const char *name, int64_t size, int64_t extra_bytes) {
    bytes_add_number(bytes, ZIP64_VERSION, 2);
    bytes_add(bytes, NULL, 6); /* flags, method and time */
    bytes_add_number(bytes, FIRST_DAY, 2);
    bytes_add(bytes, NULL, 4); /* CRC */
    for (int i = 0; i < 2; i++) bytes_add_number(bytes, min64(size, WIDE), 4);
    bytes_add_number(bytes, (int64_t)strlen(name), 2);
    bytes_add_number(bytes, extra_bytes, 2);
}

static int64_t wide_bytes(int64_t size, int64_t offset) {
    int64_t fields = 2 * (size >= WIDE) + (offset >= WIDE);
    return fields ? 4 + 8 * fields : 0;
}

static void add_wide(struct bytes *bytes, int64_t size, int64_t offset) {
    if (!wide_bytes(size, offset)) return;
    bytes_add_number(bytes, ZIP64_ID, 2);
    bytes_add_number(bytes, wide_bytes(size, offset) - 4, 2);
    for (int i = 0; size >= WIDE && i < 2; i++) bytes_add_number(bytes, size, 8);
    if (offset >= WIDE) bytes_add_number(bytes, offset, 8);
}

int64_t zip_add(struct zip *zip, const char *name, struct segment segment) {
    struct bytes header = {0}, *directory = &zip->directory;
    int64_t start = zip->output->size, length = (int64_t)strlen(name);
    int64_t bare = start + HEADER_BYTES + length + wide_bytes(segment.size, 0) + 4, data = round_up(bare, ALIGNMENT);
    bytes_add(&header, "PK\3\4", 4);
    add_fields(&header, name, segment.size, data - start - HEADER_BYTES - length);
    bytes_add(&header, name, length);
    add_wide(&header, segment.size, 0);
    bytes_add_number(&header, PADDING_ID, 2);
    bytes_add_number(&header, data - bare, 2);
    bytes_add(&header, NULL, data - bare);
    output_add_bytes(zip->output, &header);
    segment.crc_at = start + HEADER_CRC;
    output_add(zip->output, segment);

    bytes_add(&zip->echoes, &(struct echo){segment.crc_at, directory->size + DIRECTORY_CRC}, sizeof(struct echo));
    bytes_add(directory, "PK\1\2", 4);
    bytes_add_number(directory, ZIP64_VERSION, 2);
    add_fields(directory, name, segment.size, wide_bytes(segment.size, start));
    bytes_add(directory, NULL, 10); /* comment, disk and attributes */
    bytes_add_number(directory, min64(start, WIDE), 4);
    bytes_add(directory, name, length);
    add_wide(directory, segment.size, start);
    zip->entries++;
    return data;
}

struct segment literal_of(struct output *output, struct bytes *bytes, struct bytes *echoes) {
    struct segment segment = {SEGMENT_LITERAL, .size = bytes->size,
                              .literal = output_keep(output, bytes->data, bytes->size)};
    output->literals.failed |= bytes->failed;
    bytes_free(bytes);
    if (!echoes) return segment;
    segment.first_echo = (int)BYTES_COUNT(output->echoes, struct echo);
    segment.echo_count = (int)BYTES_COUNT(*echoes, struct echo);
    bytes_take(&output->echoes, echoes);
    return segment;
}

void zip_finish(struct zip *zip) {
    struct bytes *end = &zip->directory;
    int64_t start = zip->output->size, size = end->size;
    bytes_add(end, "PK\6\6", 4);
    bytes_add_number(end, 44, 8); /* the bytes of this record that follow */
    for (int i = 0; i < 2; i++) bytes_add_number(end, ZIP64_VERSION, 2);
    bytes_add(end, NULL, 8); /* disks */
    for (int i = 0; i < 2; i++) bytes_add_number(end, zip->entries, 8);
    bytes_add_number(end, size, 8);
    bytes_add_number(end, start, 8);

    bytes_add(end, "PK\6\7\0\0\0\0", 8);
    bytes_add_number(end, start + size, 8);
    bytes_add_number(end, 1, 4); /* disks in all */

    bytes_add(end, "PK\5\6\0\0\0\0", 8);
    for (int i = 0; i < 2; i++) bytes_add_number(end, min64(zip->entries, UINT16_MAX), 2);
    bytes_add_number(end, min64(size, WIDE), 4);
    bytes_add_number(end, min64(start, WIDE), 4);
    bytes_add(end, NULL, 2); /* comment */
    output_add(zip->output, literal_of(zip->output, end, &zip->echoes));
}
