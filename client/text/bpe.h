/* Byte-pair encoding of one word, in O(n log n). */
#pragma once

#include "client/text/pieces.h"

/* Starts out zero but for `pieces`. The arrays are scratch that is kept from word to word. */
struct bpe {
    const struct pieces *pieces;
    struct array symbols, candidates;
};

/* Adds the word's tokens to `ids`, an array of int32_t. The word is valid UTF-8, and under 2 GiB. */
bool bpe_encode(struct bpe *bpe, struct span word, struct array *ids, struct error *error);

void bpe_free(struct bpe *bpe);
