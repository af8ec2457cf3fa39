/* A plan's speed for one request, in tokens a second, as calculated from the host's rates. Drafts are not counted. */
#pragma once

#include "daemon/placement/layer_costs.h"
#include "daemon/placement/planner.h"

enum { ESTIMATED_PROMPTS = 2, MAX_ESTIMATED_DEPTHS = 4, ESTIMATED_HIT_RATES = 3 };

/* What an expert cache that follows the routing hits depends on the model and the text, so decode is given for these.
 */
static const double HIT_RATES[ESTIMATED_HIT_RATES] = {0.5, 0.7, 0.9};

struct estimates {
    int prompt_tokens[ESTIMATED_PROMPTS]; /* a short turn, and a long one */
    int count;
    struct estimate {
        int depth;                                 /* the tokens that the KV cache has already */
        double prefill[ESTIMATED_PROMPTS], decode; /* with the plan's experts in VRAM */
        double hit_rate;                           /* of those, by the expert counts; 0 if none is cached */
        double decode_at[ESTIMATED_HIT_RATES];     /* 0 if the experts do not move, or cannot hit so often */
    } at[MAX_ESTIMATED_DEPTHS];
};

/* In seconds, without the head. */
struct pass_times {
    double seconds, slowest_layer;
};

/* Of one pass, under even routing. */
struct pass_times estimate_pass(const struct description *d, const struct plan *plan, struct layer_span span);

/* Of a cold prompt of MAX_LONG_PASS_TOKENS, or of the whole context if that is shorter. */
double estimate_long_prompt(const struct problem *problem, const struct plan *plan);

/* From depth 0 to the deepest at which the long turn fits the context. */
struct estimates estimates_of(const struct problem *problem, const struct plan *plan);
