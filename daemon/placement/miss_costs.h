/* What decode's uncached experts cost by the plan's rates: how they are shared, and when caching one pays. */
#pragma once

#include "daemon/placement/plan.h"

/* The share of a layer's misses that its own GPU should read over its link, beside the CPU. It is 0 where that gains
 * little, as when the CPU alone reads as fast as RAM allows. */
double miss_link_share(const struct description *d, const struct plan *plan, int layer);

/* The time of so many misses on average, with that share on the link, over their time on the CPU alone. */
double miss_shared_time(const struct description *d, const struct plan *plan, int layer, double misses);

/* The time that an upload of one of the layer's experts takes from the passes beside it, in misses. */
double miss_upload_cost(const struct description *d, const struct plan *plan, int layer, int gpu);
