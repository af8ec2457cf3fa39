/* Borrowed text, and the growing arrays that tokenizing fills. */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "client/text/memory.h"
#include "proto/support/error.h"

struct span {
    const char *bytes;
    size_t length;
};

static inline struct span span_of(const char *string) {
    return (struct span){string, strlen(string)};
}

static inline struct span span_slice(struct span text, size_t start, size_t end) {
    return (struct span){text.bytes + start, end - start};
}

/* Of a character of valid UTF-8. */
static inline size_t character_length(char lead) {
    uint8_t byte = (uint8_t)lead;
    return byte < 0x80 ? 1 : byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
}

/* Owns `items`. */
struct array {
    void *items;
    size_t count, room;
    size_t bytes; /* of `items`, as memory_take has counted them */
};

/* Makes room for `more` items of `size` bytes after the last. */
static inline bool array_reserve(struct array *array, size_t more, size_t size, struct error *error) {
    if (array->items && array->count + more <= array->room) return true;
    size_t room = array->count + more + array->room / 2 + 16;
    void *items = memory_take(room * size - array->bytes) ? reallocarray(array->items, room, size) : NULL;
    if (!items) return fail_memory(error);
    *array = (struct array){items, array->count, room, room * size};
    return true;
}

/* Leaves it empty. */
static inline void array_free(struct array *array) {
    memory_give(array->bytes);
    free(array->items);
    *array = (struct array){0};
}

static inline bool array_append(struct array *array, const void *items, size_t count, size_t size,
                                struct error *error) {
    if (!array_reserve(array, count, size, error)) return false;
    if (count) memcpy((char *)array->items + array->count * size, items, count * size);
    array->count += count;
    return true;
}
