/* Made-up routing, for a dry run. Each layer's choices depend only on the seed and on how many tokens it has routed. */
#pragma once

#include <stdint.h>

#include "kernels/routing.h"

#ifdef __cplusplus
extern "C" {
#endif

/* KMOE_EMULATE_LOCALITY is the hit rate wanted of an LRU cache with an eighth of the experts; 0 is even routing. */
void made_up_routing_start(const struct routing *routing, int layers);
/* Writes the next tokens' choices, `stride` words apart, and adds them to counts [experts]. */
void made_up_routing_choose(int layer, int tokens, int32_t *choices, int64_t stride, uint64_t *counts);
/* The layer of the calling thread's last cuda_route. */
int layer_being_routed(void);
/* That cache's hit rate on all choices so far. */
double made_up_routing_lru_hits(void);

#ifdef __cplusplus
}
#endif
