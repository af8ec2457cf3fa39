/* Cascade attention: sequences that begin with the same KV pages attend to those together, and so read them once. */
#pragma once

#include "daemon/backend/cpu/state.h"

/* Neighbouring query blocks with a common prefix. */
struct cascade {
    int first_block, blocks;
    struct query_block queries; /* all of their tokens */
    int keys;                   /* in the prefix: whole pages that all of the tokens see; 0 for a block on its own */
    int longest;                /* the most keys that a block's first token sees */
};

/* Gives each block its cascade, of at most `max_tokens`. */
void cascades_find(const struct step *step, const struct query_block *blocks, int count, int max_tokens,
                   struct cascade *cascades);
