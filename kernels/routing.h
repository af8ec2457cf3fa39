/* How a token's experts are chosen and weighted. */
#pragma once

#include "kernels/portable.h"

enum router_scoring { SCORING_SOFTMAX, SCORING_SIGMOID, SCORING_ROOT_OF_SOFTPLUS };
enum group_scoring { GROUP_BY_BEST, GROUP_BY_BEST_TWO };

/* Scores come from the router's logits. The choice uses score plus bias, within the `top_groups` best of `groups`
 * equal groups; a tie goes to the lower index. The mixing weights are the unbiased scores of the chosen, divided by
 * their sum if `normalize`, times `scale`. */
struct routing {
    int experts; /* 0 in a dense model */
    int top_k;
    int groups, top_groups; /* 1 and 1 without grouping */
    enum router_scoring scoring;
    enum group_scoring group_scoring;
    bool normalize;
    float scale;
};

/* For every scoring but the softmax. */
PORTABLE float routing_own_score(const struct routing *routing, float logit) {
    return routing->scoring == SCORING_SIGMOID ? logistic(logit) : sqrtf(softplus(logit));
}
