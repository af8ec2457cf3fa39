/* N-gram drafts for speculative decoding (prompt lookup): proposes what followed an earlier match of a sequence's end.
 */
#pragma once

#include <stdint.h>

enum { NGRAM_LENGTH_CLASSES = 6 };

/* The acceptance rate of drafts, by the length of the match that they came from. */
struct ngram_acceptance {
    float rates[NGRAM_LENGTH_CLASSES];
};

struct ngram_acceptance ngram_initial_acceptance(void);

struct ngram {
    int source; /* the position of the token that is expected next */
    int length; /* of the match before it; 0 if there is none */
    struct ngram_acceptance acceptance;
};

/* Call it with each new token, at tokens[count - 1]. Drafts are scored whether or not a pass has verified them, so the
 * rates stay current while speculation is off. `shared` holds the rates of all sequences. */
void ngram_observe(struct ngram *ngram, struct ngram_acceptance *shared, const int32_t *tokens, int count);

/* Writes `max_drafts` drafts, each with its chance of acceptance if those before it are accepted. Returns `max_drafts`,
 * or 0 if there is no match. */
int ngram_propose(struct ngram *ngram, const int32_t *tokens, int count, int max_drafts, int32_t *drafts,
                  float *chances);
