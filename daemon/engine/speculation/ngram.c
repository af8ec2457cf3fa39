/* The longest earlier match of a sequence's end, and the latest of those. */
#include "daemon/engine/speculation/ngram.h"

#include <stdbool.h>

enum { SHORTEST_MATCH = 2, LONG_MATCH = 16 };

struct ngram_record ngram_first_record(void) {
    return (struct ngram_record){{0.2F, 0.3F, 0.45F, 0.6F, 0.75F, 0.9F}};
}

static int kind_of(int length) {
    return (length > 2) + (length > 3) + (length > 5) + (length > 8) + (length >= LONG_MATCH);
}

void ngram_observe(struct ngram *ngram, struct ngram_record *shared, const int32_t *tokens, int count) {
    if (!ngram->length) return;
    bool hit = tokens[ngram->source++] == tokens[count - 1];
    float *own = &ngram->record.hits[kind_of(ngram->length)], *all = &shared->hits[kind_of(ngram->length)];
    *own += ((float)hit - *own) / 12;
    *all += ((float)hit - *all) / 64;
    ngram->length = hit ? ngram->length + 1 : 0;
}

static void search(struct ngram *ngram, const int32_t *tokens, int count) {
    for (int source = count - 1; source >= SHORTEST_MATCH && ngram->length < LONG_MATCH; source--) {
        int length = 0;
        while (length < source && length < LONG_MATCH && tokens[source - 1 - length] == tokens[count - 1 - length])
            length++;
        if (length >= SHORTEST_MATCH && length > ngram->length) ngram->source = source, ngram->length = length;
    }
}

int ngram_propose(struct ngram *ngram, const int32_t *tokens, int count, int most, int32_t *guesses, float *chances) {
    search(ngram, tokens, count);
    if (!ngram->length) return 0;
    for (int i = 0, at = ngram->source; i < most; i++, at++) {
        guesses[i] = at < count ? tokens[at] : guesses[at - count];
        chances[i] = ngram->record.hits[kind_of(ngram->length + i)];
    }
    return most;
}
