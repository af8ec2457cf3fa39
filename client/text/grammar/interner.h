/* Gives each distinct list of words a number, from 0 up. */
#pragma once

#include "client/text/span.h"

/* All zero is an empty one. */
struct interner {
    struct array words, ends; /* of uint32_t */
    uint32_t *slots;          /* 0, or one more than a number */
    size_t slot_count;
};

/* The list's number, which is new if it equals the count before the call. -1 if memory is short. */
int32_t interner_add(struct interner *interner, const uint32_t *words, size_t count);
void interner_free(struct interner *interner);

/* It lasts until the next list is added. */
static inline const uint32_t *interner_get(const struct interner *interner, int32_t number, size_t *count) {
    const uint32_t *ends = interner->ends.items;
    size_t start = number ? ends[number - 1] : 0;
    *count = ends[number] - start;
    return (const uint32_t *)interner->words.items + start;
}

static inline size_t interner_bytes(const struct interner *interner) {
    return (interner->words.count + interner->ends.count + interner->slot_count) * sizeof(uint32_t);
}
