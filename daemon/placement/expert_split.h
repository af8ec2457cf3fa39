/* How many of a layer's experts in RAM are streamed to a GPU in a pass, while the CPU computes the others. It follows
 * from the plan's rates and the pass's size alone, so the same pass is always split alike. */
#pragma once

#include "daemon/placement/plan.h"

/* With fewer tokens, a pass streams nothing. */
enum { MIN_STREAMING_TOKENS = 64 };

struct split_problem {
    const struct description *d;
    const struct plan *plan;
    int layer, gpu;
    int tokens, chunks;
    double depth;   /* the tokens' mean position */
    int candidates; /* experts that would otherwise run from the store */
    int resident;   /* experts that the GPU has already */
    int slots;      /* experts that the staging memory holds */
    int turn;       /* the GPU streams one layer in so many */
    bool uses_host; /* the host gets the rows even if all candidates are streamed */
};

struct expert_split {
    int count;      /* of the candidates, that are streamed */
    int early;      /* of those, that are chosen before the router, and copied during attention */
    double seconds; /* that the layer is expected to take */
};

/* For split_problem.turn, of a GPU that streams any layer. */
int expert_split_turn(const struct description *d, const struct plan *plan, int gpu);

/* Before the router, for tokens that spread evenly over the experts. In a pass of several chunks all are early. */
struct expert_split expert_split_plan(const struct split_problem *problem);

/* After the router of a pass of one chunk. `pairs` [candidates] has each one's tokens: first the early ones, and then
 * the others in falling order. */
struct expert_split expert_split_settle(const struct split_problem *problem, const float *pairs, int early);
