/* Gives each distinct list of words a number, from 0 up. */
#include "client/text/grammar/interner.h"

#include <xxhash.h>

static uint32_t *find_slot(const struct interner *interner, const uint32_t *words, size_t count) {
    for (size_t at = XXH3_64bits(words, count * sizeof *words), known_count;; at++) {
        uint32_t *slot = &interner->slots[at & (interner->slot_count - 1)];
        if (!*slot) return slot;
        const uint32_t *known = interner_get(interner, (int32_t)*slot - 1, &known_count);
        if (known_count == count && (!count || !memcmp(known, words, count * sizeof *words))) return slot;
    }
}

static bool grow(struct interner *interner) {
    size_t slot_count = interner->slot_count ? 2 * interner->slot_count : 64, count;
    uint32_t *slots = memory_take(slot_count * sizeof *slots) ? calloc(slot_count, sizeof *slots) : NULL;
    if (!slots) return false;
    memory_give(interner->slot_count * sizeof *slots);
    free(interner->slots);
    interner->slots = slots;
    interner->slot_count = slot_count;
    for (int32_t number = 0; (size_t)number < interner->ends.count; number++) {
        const uint32_t *words = interner_get(interner, number, &count);
        *find_slot(interner, words, count) = (uint32_t)number + 1;
    }
    return true;
}

int32_t interner_add(struct interner *interner, const uint32_t *words, size_t count) {
    if (2 * interner->ends.count >= interner->slot_count && !grow(interner)) return -1;
    uint32_t *slot = find_slot(interner, words, count);
    if (*slot) return (int32_t)*slot - 1;
    struct error error;
    uint32_t end = (uint32_t)(interner->words.count + count);
    if (!array_reserve(&interner->ends, 1, sizeof end, &error) ||
        !array_append(&interner->words, words, count, sizeof *words, &error) ||
        !array_append(&interner->ends, &end, 1, sizeof end, &error))
        return -1;
    *slot = (uint32_t)interner->ends.count;
    return (int32_t)*slot - 1;
}

void interner_free(struct interner *interner) {
    array_free(&interner->words);
    array_free(&interner->ends);
    memory_give(interner->slot_count * sizeof *interner->slots);
    free(interner->slots);
    *interner = (struct interner){0};
}
