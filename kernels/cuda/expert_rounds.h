/* Divides a GPU's own experts into rounds whose (token, expert) pairs fit the scratch, with no trip to the host. */
#pragma once

#include "kernels/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `table` becomes the choices' table, with the experts of their round spread in order over rounds from 0, of at most
 * `max_pairs` each. That is at least the number of tokens. */
void gpu_assign_rounds(struct gpu_queue *queue, const struct gpu_choices *choices, int max_pairs,
                       struct gpu_expert *table);

/* The most rounds that this makes of so many pairs, whatever the routing. Two neighbours never fit in one. */
static inline int gpu_max_rounds(int64_t pairs, int64_t max_pairs) {
    return (int)(2 * (pairs / (max_pairs + 1)) + 1);
}

#ifdef __cplusplus
}
#endif
