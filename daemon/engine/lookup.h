/* Guesses a sequence's next tokens from the last time that it went as it has just gone. */
#pragma once

#include <stdint.h>

enum { LOOKUP_KINDS = 6 };

/* How often a guess has come true, by the length of the match that it came from. */
struct lookup_record {
    float hits[LOOKUP_KINDS];
};

struct lookup_record lookup_first_record(void);

struct lookup {
    int source; /* the position of the token that is expected next */
    int length; /* of the match before it; 0 if there is none */
    struct lookup_record record;
};

/* Call it with each new token, at tokens[count - 1]. Guesses are scored whether or not a pass has tried them, so those
 * that fail cost nothing. `shared` is the record of all sequences. */
void lookup_observe(struct lookup *lookup, struct lookup_record *shared, const int32_t *tokens, int count);

/* Writes `most` guesses, each with its chance if those before it came true. Returns `most`, or 0 if there is no match.
 */
int lookup_guess(struct lookup *lookup, const int32_t *tokens, int count, int most, int32_t *guesses, float *chances);
