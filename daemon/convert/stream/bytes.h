/* A buffer that grows. Once memory has been short it stays as it is, so its user checks once, at the end. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct bytes {
    uint8_t *data;
    int64_t size, capacity;
    bool failed;
};

/* As an array of one type. */
#define BYTES_COUNT(bytes, type) ((bytes).size / (int64_t)sizeof(type))
#define BYTES_ITEMS(bytes, type) ((type *)(void *)(bytes).data)

/* Room for `size` bytes, whose contents are lost if it has to grow. NULL if memory is short. */
void *bytes_scratch(struct bytes *bytes, int64_t size);

/* With NULL, zeros. */
void bytes_add(struct bytes *bytes, const void *data, int64_t size);
/* The lowest `size` bytes, little-endian. */
void bytes_add_number(struct bytes *bytes, int64_t number, int size);
/* No NUL is counted, but one follows. */
void bytes_print(struct bytes *bytes, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Appends `other`, and frees it. */
void bytes_take(struct bytes *bytes, struct bytes *other);

void bytes_free(struct bytes *bytes);
