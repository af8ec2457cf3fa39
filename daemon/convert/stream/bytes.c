/* A buffer that grows. */
#include "daemon/convert/stream/bytes.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/arithmetic.h"

static bool reserve(struct bytes *bytes, int64_t size) {
    if (bytes->failed || (bytes->data && size <= bytes->capacity)) return !bytes->failed;
    int64_t capacity = max64(size, bytes->size + bytes->size / 2 + 256);
    uint8_t *data = realloc(bytes->data, capacity);
    bytes->failed = !data;
    if (data) bytes->data = data, bytes->capacity = capacity;
    return data;
}

void *bytes_scratch(struct bytes *bytes, int64_t size) {
    if (size > bytes->capacity) bytes_free(bytes);
    return reserve(bytes, size) ? bytes->data : NULL;
}

void bytes_add(struct bytes *bytes, const void *data, int64_t size) {
    if (!reserve(bytes, bytes->size + size)) return;
    if (data)
        memcpy(bytes->data + bytes->size, data, size);
    else
        memset(bytes->data + bytes->size, 0, size);
    bytes->size += size;
}

void bytes_add_number(struct bytes *bytes, int64_t number, int size) {
    bytes_add(bytes, &number, size);
}

void bytes_print(struct bytes *bytes, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (!reserve(bytes, bytes->size + length + 1)) return;
    va_start(arguments, format);
    bytes->size += vsnprintf((char *)bytes->data + bytes->size, length + 1, format, arguments);
    va_end(arguments);
}

void bytes_take(struct bytes *bytes, struct bytes *other) {
    bytes_add(bytes, other->data, other->size);
    bytes->failed |= other->failed;
    bytes_free(other);
}

void bytes_free(struct bytes *bytes) {
    free(bytes->data);
    *bytes = (struct bytes){0};
}
