/* Top-k and top-p selection without sorting. */
#pragma once

#include <stdint.h>

/* Of two candidates, the better has the higher logit, or in a tie the lower id. */
struct token_candidate {
    float logit;
    float weight;
    int32_t id;
};

/* Moves to the front, in no order, the fewest best candidates whose weights reach `target`, and returns their number:
 * at least 1, and `count` if all of them fall short. With weights of 1 this is top-k. Takes linear time. */
int candidates_keep(struct token_candidate *candidates, int count, double target);

/* The best first. */
void candidates_sort(struct token_candidate *candidates, int count);
