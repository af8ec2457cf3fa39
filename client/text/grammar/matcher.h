/* Inside a matcher, for the files that guess. */
#pragma once

#include "client/text/grammar/automaton.h"
#include "client/text/grammar/vocabulary.h"

enum { KEPT_MASKS = 64 };

struct grammar_matcher {
    const struct grammar_vocabulary *vocabulary;
    struct automaton automaton;
    int32_t state;
    int32_t *path;                   /* [longest piece + 1]: the states along a walk */
    char *piece;                     /* [longest piece] */
    int32_t mask_states[KEPT_MASKS]; /* whose masks are kept, each in the place that its number gives */
    uint8_t *masks;
    bool stuck; /* no token may come next, and the reply may not end */
};

/* DEAD if the token may not come there. */
int32_t matcher_state_after(struct grammar_matcher *matcher, int32_t from, int32_t id);

/* Forgets all states but the present one, and any fault. */
void matcher_shrink(struct grammar_matcher *matcher);
