/* Guesses a sequence's next tokens from the last time that it went as it has just gone. */
#pragma once

#include <stdint.h>

enum { NGRAM_KINDS = 6 };

/* How often a guess has come true, by the length of the match that it came from. */
struct ngram_record {
    float hits[NGRAM_KINDS];
};

struct ngram_record ngram_first_record(void);

struct ngram {
    int source; /* the position of the token that is expected next */
    int length; /* of the match before it; 0 if there is none */
    struct ngram_record record;
};

/* Call it with each new token, at tokens[count - 1]. Guesses are scored whether or not a pass has tried them, so those
 * that fail cost nothing. `shared` is the record of all sequences. */
void ngram_observe(struct ngram *ngram, struct ngram_record *shared, const int32_t *tokens, int count);

/* Writes `most` guesses, each with its chance if those before it came true. Returns `most`, or 0 if there is no match.
 */
int ngram_propose(struct ngram *ngram, const int32_t *tokens, int count, int most, int32_t *guesses, float *chances);
