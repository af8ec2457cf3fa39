/* A plan's speed for one request, in tokens a second, as calculated from the host's rates. Drafts are not counted. */
#pragma once

#include "daemon/placement/planner.h"

enum { ESTIMATED_PROMPTS = 2, MAX_ESTIMATED_DEPTHS = 4 };

struct estimates {
    int prompt_tokens[ESTIMATED_PROMPTS]; /* a short turn, and a long one */
    int count;
    struct estimate {
        int depth; /* the tokens that the KV cache has already */
        double prefill[ESTIMATED_PROMPTS], decode;
    } at[MAX_ESTIMATED_DEPTHS];
};

/* From depth 0 to the deepest at which the long turn fits the context. */
struct estimates estimates_of(const struct problem *problem, const struct plan *plan);
