/* The longest earlier match of a sequence's end, and the latest of those. */
#include "daemon/engine/speculation/ngram.h"

#include <stdbool.h>

enum { MIN_MATCH = 2, LONG_MATCH = 16 };

struct ngram_acceptance ngram_initial_acceptance(void) {
    return (struct ngram_acceptance){{0.2F, 0.3F, 0.45F, 0.6F, 0.75F, 0.9F}};
}

static int class_of(int length) {
    return (length > 2) + (length > 3) + (length > 5) + (length > 8) + (length >= LONG_MATCH);
}

void ngram_observe(struct ngram *ngram, struct ngram_acceptance *shared, const int32_t *tokens, int count) {
    if (!ngram->length) return;
    bool hit = tokens[ngram->source++] == tokens[count - 1];
    float *own = &ngram->acceptance.rates[class_of(ngram->length)], *all = &shared->rates[class_of(ngram->length)];
    *own += ((float)hit - *own) / 12;
    *all += ((float)hit - *all) / 64;
    ngram->length = hit ? ngram->length + 1 : 0;
}

static void search(struct ngram *ngram, const int32_t *tokens, int count) {
    for (int source = count - 1; source >= MIN_MATCH && ngram->length < LONG_MATCH; source--) {
        int length = 0;
        while (length < source && length < LONG_MATCH && tokens[source - 1 - length] == tokens[count - 1 - length])
            length++;
        if (length >= MIN_MATCH && length > ngram->length) ngram->source = source, ngram->length = length;
    }
}

int ngram_propose(struct ngram *ngram, const int32_t *tokens, int count, int max_drafts, int32_t *drafts,
                  float *chances) {
    search(ngram, tokens, count);
    if (!ngram->length) return 0;
    for (int i = 0, at = ngram->source; i < max_drafts; i++, at++) {
        drafts[i] = at < count ? tokens[at] : drafts[at - count];
        chances[i] = ngram->acceptance.rates[class_of(ngram->length + i)];
    }
    return max_drafts;
}
