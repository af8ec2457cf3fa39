/* The longest earlier match of a sequence's end, and the latest of those. */
#include "daemon/engine/lookup.h"

#include <stdbool.h>

enum { SHORTEST_MATCH = 2, LONG_MATCH = 16 };

struct lookup_record lookup_first_record(void) {
    return (struct lookup_record){{0.2F, 0.3F, 0.45F, 0.6F, 0.75F, 0.9F}};
}

static int kind_of(int length) {
    return (length > 2) + (length > 3) + (length > 5) + (length > 8) + (length >= LONG_MATCH);
}

void lookup_observe(struct lookup *lookup, struct lookup_record *shared, const int32_t *tokens, int count) {
    if (!lookup->length) return;
    bool hit = tokens[lookup->source++] == tokens[count - 1];
    float *own = &lookup->record.hits[kind_of(lookup->length)], *all = &shared->hits[kind_of(lookup->length)];
    *own += ((float)hit - *own) / 12;
    *all += ((float)hit - *all) / 64;
    lookup->length = hit ? lookup->length + 1 : 0;
}

static void search(struct lookup *lookup, const int32_t *tokens, int count) {
    for (int source = count - 1; source >= SHORTEST_MATCH && lookup->length < LONG_MATCH; source--) {
        int length = 0;
        while (length < source && length < LONG_MATCH && tokens[source - 1 - length] == tokens[count - 1 - length])
            length++;
        if (length >= SHORTEST_MATCH && length > lookup->length) lookup->source = source, lookup->length = length;
    }
}

int lookup_guess(struct lookup *lookup, const int32_t *tokens, int count, int most, int32_t *guesses, float *chances) {
    search(lookup, tokens, count);
    if (!lookup->length) return 0;
    for (int i = 0, at = lookup->source; i < most; i++, at++) {
        guesses[i] = at < count ? tokens[at] : guesses[at - count];
        chances[i] = lookup->record.hits[kind_of(lookup->length + i)];
    }
    return most;
}
