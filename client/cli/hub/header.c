/* Where the header of a GGUF or safetensors file ends, and the tensors that a plan reads. What the header means is left
 * to kmoed. */
#include <sys/param.h>
#include <unistd.h>

#include "client/cli/hub/session.h"
#include "proto/support/size.h"

#define MAX_HEADER_BYTES (256 * MIB)
enum { GGUF_STRING = 8, GGUF_ARRAY = 9, GGUF_TYPES = 13, MAX_ARRAY_DEPTH = 8 };
enum { GGUF_UINT32 = 4, GGUF_ALIGNMENT = 32, GGML_F32 = 0, GGML_I64 = 27 };
enum { MAX_TABLES = 4, MAX_TABLE_VALUES = 1 << 20 };

/* RoPE's divisors, or the token of each row of a drafter's head. */
struct table_tensor {
    uint64_t count, type, offset;
};

/* Once `at` is past the bytes, numbers read as 0, which ends every loop. */
struct header_scan {
    struct span bytes;
    uint64_t at;
    bool invalid;
    uint64_t alignment;
    struct table_tensor tables[MAX_TABLES];
    int table_count;
};

static bool goes_on(const struct header_scan *scan) {
    return !scan->invalid && scan->at <= scan->bytes.length;
}

static void skip(struct header_scan *scan, uint64_t count, uint64_t size) {
    if (count > MAX_HEADER_BYTES) scan->invalid = true;
    if (goes_on(scan)) scan->at += count * size;
}

static uint64_t take_number(struct header_scan *scan, size_t size) {
    uint64_t number = 0;
    skip(scan, 1, size);
    if (goes_on(scan)) memcpy(&number, scan->bytes.bytes + scan->at - size, size);
    return number;
}

static void skip_values(struct header_scan *scan, uint64_t type, uint64_t count, int depth) {
    static const uint8_t sizes[GGUF_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    if (type >= GGUF_TYPES || depth > MAX_ARRAY_DEPTH) {
        scan->invalid = true;
    } else if (sizes[type]) {
        skip(scan, count, sizes[type]);
    } else {
        for (; count && goes_on(scan); count--) {
            uint64_t element = type == GGUF_ARRAY ? take_number(scan, 4) : 0; /* a string is an array of bytes */
            skip_values(scan, element, take_number(scan, 8), depth + 1);
        }
    }
}

/* Skips a string. */
static bool name_ends_with(struct header_scan *scan, const char *end) {
    uint64_t length = take_number(scan, 8), size = strlen(end);
    skip(scan, length, 1);
    return goes_on(scan) && length >= size && !memcmp(scan->bytes.bytes + scan->at - size, end, size);
}

static void scan_tensor(struct header_scan *scan) {
    struct header_scan again = *scan;
    bool is_table = name_ends_with(scan, "rope_freqs.weight") || name_ends_with(&again, "d2t");
    uint64_t dimensions = take_number(scan, 4);
    struct table_tensor table = {.count = dimensions ? take_number(scan, 8) : 0};
    if (dimensions) skip(scan, dimensions - 1, 8);
    table.type = take_number(scan, 4);
    table.offset = take_number(scan, 8);
    if (is_table && scan->table_count < MAX_TABLES) scan->tables[scan->table_count++] = table;
}

static void scan_gguf(struct header_scan *scan) {
    uint64_t magic = take_number(scan, 4), version = take_number(scan, 4);
    if (goes_on(scan) && (memcmp(&magic, "GGUF", 4) != 0 || version < 2 || version > 3)) scan->invalid = true;
    uint64_t tensors = take_number(scan, 8), keys = take_number(scan, 8);
    for (; keys && goes_on(scan); keys--) {
        bool aligns = name_ends_with(scan, "general.alignment");
        uint64_t type = take_number(scan, 4);
        if (aligns && type == GGUF_UINT32)
            scan->alignment = take_number(scan, 4);
        else
            skip_values(scan, type, 1, 0);
    }
    for (; tensors && goes_on(scan); tensors--) scan_tensor(scan);
}

static void scan_safetensors(struct header_scan *scan) {
    uint64_t length = take_number(scan, 8), brace = take_number(scan, 1);
    if (!goes_on(scan)) return;
    scan->invalid = brace != '{';
    skip(scan, length - 1, 1);
}

int64_t header_read(int descriptor, const struct hub_file *file, struct array *bytes) {
    struct error ignored;
    bytes->count = 0;
    for (size_t want = FIRST_HEADER_BYTES;;) {
        if (!array_reserve(bytes, want - bytes->count, 1, &ignored)) return -1;
        ssize_t got = pread(descriptor, (char *)bytes->items + bytes->count, want - bytes->count, (off_t)bytes->count);
        if (got < 0) return -1;
        bytes->count += (size_t)got;
        struct header_scan scan = {.bytes = {bytes->items, bytes->count}};
        (has_suffix(file->path, ".gguf") ? scan_gguf : scan_safetensors)(&scan);
        if (scan.invalid || scan.at > (uint64_t)MIN(MAX_HEADER_BYTES, file->size)) return -1;
        if (scan.at <= bytes->count || !got) return (int64_t)scan.at;
        want = MAX(scan.at, 2 * bytes->count);
    }
}

/* One that does not lie within the file is left for kmoed to refuse. */
static bool write_table(int descriptor, uint64_t start, uint64_t file_size, const struct table_tensor *table) {
    uint64_t each = table->type == GGML_I64 ? 8 : 4, bytes = each * table->count;
    if (table->count > MAX_TABLE_VALUES || table->offset > file_size || start + table->offset + bytes > file_size)
        return true;
    char *values = malloc(bytes + 1);
    for (uint64_t i = 0; values && i < table->count; i++)
        memcpy(values + i * each, table->type == GGML_F32 ? (const void *)&(float){1} : &i, each);
    bool ok = values && pwrite(descriptor, values, bytes, (off_t)(start + table->offset)) == (ssize_t)bytes;
    free(values);
    return ok;
}

bool header_write_tables(int descriptor, const struct hub_file *file, struct span header) {
    struct header_scan scan = {.bytes = header};
    if (has_suffix(file->path, ".gguf")) scan_gguf(&scan);
    uint64_t alignment = scan.alignment ? scan.alignment : GGUF_ALIGNMENT;
    for (int i = 0; i < scan.table_count; i++)
        if (!write_table(descriptor, roundup(scan.at, alignment), (uint64_t)file->size, &scan.tables[i])) return false;
    return true;
}
