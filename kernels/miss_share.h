/* In decode, a GPU may read some of a layer's uncached experts over its link, while the CPU computes the others. Both
 * follow this rule without a message: of the distinct misses, in the order of the pairs, the GPU takes the first. */
#pragma once

#include "kernels/portable.h"

enum { MISS_SHARE_PARTS = 256, MISS_SHARE_MAX_SHARDS = 64 };

struct miss_share {
    int parts;     /* the link's share of the two rates, in MISS_SHARE_PARTS and less than all; 0 for none */
    int max_count; /* that the GPU has room for */
};

/* The k-th goes to the link if it ends there sooner than the CPU would end with it. */
PORTABLE int miss_share_count(struct miss_share share, int misses) {
    int count = (misses + 1) * share.parts / MISS_SHARE_PARTS;
    return count < share.max_count ? count : share.max_count;
}
