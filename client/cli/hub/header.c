/* Where the header of a GGUF or safetensors file ends. What it means is left to kmoed. */
#include <sys/param.h>
#include <unistd.h>

#include "client/cli/hub/session.h"
#include "proto/support/size.h"

#define MAX_HEADER_BYTES (256 * MIB)
enum { GGUF_STRING = 8, GGUF_ARRAY = 9, GGUF_TYPES = 13, MAX_ARRAY_DEPTH = 8 };

/* Once `at` is past the bytes, numbers read as 0, which ends every loop. */
struct header_scan {
    struct span bytes;
    uint64_t at;
    bool invalid;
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

static void scan_gguf(struct header_scan *scan) {
    uint64_t magic = take_number(scan, 4), version = take_number(scan, 4);
    if (goes_on(scan) && (memcmp(&magic, "GGUF", 4) != 0 || version < 2 || version > 3)) scan->invalid = true;
    uint64_t tensors = take_number(scan, 8), keys = take_number(scan, 8);
    for (; keys && goes_on(scan); keys--) {
        skip_values(scan, GGUF_STRING, 1, 0);
        skip_values(scan, take_number(scan, 4), 1, 0);
    }
    for (; tensors && goes_on(scan); tensors--) {
        skip_values(scan, GGUF_STRING, 1, 0);
        skip(scan, take_number(scan, 4), 8); /* the shape */
        skip(scan, 1, 4 + 8);                /* the type and the offset */
    }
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
